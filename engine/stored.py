"""Files into the log, and tasks back out of it."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

import msgspec

from termyard.engine.files import File
from termyard.engine.tasks.folder import Folder
from termyard.store.codec import content_hash
from termyard.store.events import FileRecord, TaskStored
from termyard.store.journal import Journal
from termyard.store.log import Log
from termyard.store.masking import Secrets, reveal


async def store_files(journal: Journal, files: Iterable[File]) -> tuple[FileRecord, ...]:
    records = []
    for file in files:
        has_content = file.data is not None and file.kind in ("file", "symlink", "hardlink")
        blob, masked = await journal.keep(file.data or b"") if has_content else (None, False)
        raw = os.fsencode(file.path)
        path = raw.decode(errors="backslashreplace")
        about = (file.mode, file.uid, file.gid, file.mtime, file.size)
        records.append(FileRecord(path, file.kind, *about, blob, masked, None if path == file.path else raw))
    return tuple(records)


def hashed(folder: Folder, secrets: Secrets) -> Folder:
    """The folder with the hashes that its files will have in a log, so that it has a digest."""
    entries = dict(folder.entries)
    for path, record in entries.items():
        if record.kind != "dir" and record.blob is None:
            entries[path] = msgspec.structs.replace(
                record, blob=content_hash(secrets.mask(folder.read(record)))
            )
    return Folder(folder.origin, entries, folder.read)


async def store_task(journal: Journal, name: str, category: str | None, folder: Folder) -> None:
    entries = dict(folder.entries)
    for path, record in entries.items():
        if record.kind != "dir":
            blob, masked = await journal.keep(folder.read(record))
            entries[path] = msgspec.structs.replace(record, blob=blob, masked=masked)
    digest = Folder(folder.origin, entries, folder.read).digest()
    journal.append("engine", TaskStored(name, digest, str(folder.origin), category, tuple(entries.values())))


def stored_folder(log: Log, task: TaskStored, secrets: Mapping[str, str]) -> Folder:
    """Episodes run from this copy, so editing or deleting the user's folder cannot change a run."""

    def read(record: FileRecord) -> bytes:
        data = log.blob(record.blob or "")
        return reveal(data, secrets) if record.masked else data

    return Folder(Path(task.origin), {record.path: record for record in task.files}, read)
