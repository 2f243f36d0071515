"""A task's files, on disk or in a log. Loading and running see no difference between the two."""

import hashlib
import os
import posixpath
import stat
from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from pathlib import Path

import msgspec

from termyard.engine.files import File, is_under
from termyard.store.errors import InputError
from termyard.store.events import FileRecord

MAX_FILE_BYTES = 512 << 20
MAX_ENTRIES = 50_000
MAX_DEPTH = 64
CACHE_BYTES = 4 << 20

_MAX_LINK_HOPS = 40


class Folder:
    def __init__(
        self, origin: Path, entries: Mapping[str, FileRecord], read: Callable[[FileRecord], bytes]
    ) -> None:
        self.origin = origin
        """Where the user keeps it. Only for messages and the default name: it may be gone."""
        self.entries = entries
        """By relative path, parents before children."""
        self.read = read
        """A file's content, or a link's target."""
        self._uploads: dict[tuple[str, str], list[File]] = {}
        self._cached_bytes = 0

    def label(self, path: str) -> str:
        """How messages name a path of the task."""
        return str(self.origin / path)

    def names(self, path: str) -> list[str]:
        """What a folder of the task holds."""
        real = self.resolve(path)
        return [] if real is None else self._children.get(real, [])

    def resolve(self, path: str) -> str | None:
        """The entry that a path leads to through any links, or None if it leads to nothing in the task."""
        current, ahead, hops = "", path.split("/")[::-1], 0
        while ahead:
            part = ahead.pop()
            if part == ".." and current:
                current = posixpath.dirname(current)
            elif part not in ("", "."):
                record = self.entries.get(posixpath.join(current, part))
                if record is None:
                    return None
                if record.kind != "symlink":
                    current = record.path
                    continue
                target, hops = _printable(self.read(record)), hops + 1
                if target.startswith("/") or hops > _MAX_LINK_HOPS:
                    return None
                ahead += target.split("/")[::-1]
        return current

    def is_dir(self, path: str) -> bool:
        real = self.resolve(path)
        return real is not None and (real == "" or self.entries[real].kind == "dir")

    def find(self, parent: str | None, name: str, *, folder: bool = False) -> str | None:
        """The path of a well-known file, or folder, in whatever letter case it has."""
        if parent is None:
            return None
        matches = [other for other in self.names(parent) if other.casefold() == name.casefold()]
        for match in sorted(matches, key=lambda match: match != name):
            path = posixpath.join(parent, match)
            if self.resolve(path) is not None and self.is_dir(path) == folder:
                return path
        return None

    def content(self, path: str) -> bytes:
        return self.read(self.entries[self.resolve(path) or path])

    def files(self, source: str, target: str) -> list[File]:
        """A file, or a folder's content, ready to be put at `target` in a sandbox."""
        from termyard.engine.tasks.upload import prepare  # It builds on this module.

        files = self._uploads.get((source, target))
        if files is None:
            files = prepare(self, source, target)
            cost = sum(file.size + 256 for file in files)
            if self._cached_bytes + cost <= CACHE_BYTES:
                self._uploads[source, target] = files
                self._cached_bytes += cost
        return list(files)

    def write_to(self, directory: Path) -> None:
        """Write the whole task into a new or empty directory, with its exact modes and links."""
        directory.mkdir(parents=True, exist_ok=True)
        folders: dict[str, int] = {}
        for record in self.entries.values():
            parent, name = posixpath.split(record.exact_path)
            # The entries may come from someone else's log.
            if name in ("", ".", "..") or (parent and parent not in folders):
                raise InputError(
                    f"{self.label(record.path)}: the stored task is damaged. Run it from its folder."
                )
            path = directory / record.exact_path
            if record.kind == "dir":
                path.mkdir()
                folders[record.exact_path] = record.mode
            elif record.kind == "symlink":
                path.symlink_to(os.fsdecode(self.read(record)))
            else:
                with path.open("xb") as file:
                    file.write(self.read(record))
                path.chmod(record.mode)
        for name, mode in reversed(folders.items()):
            (directory / name).chmod(mode)

    def digest(self, source: str = "") -> str:
        """A hash of all that lies under `source`, the same in any task. It needs `blob` to be filled in."""
        top = self.resolve(source) or source
        rows = sorted(
            (path.removeprefix(top), record.kind, record.mode, record.blob or "")
            for path, record in self.entries.items()
            if not top or (is_under(path, top) and (path != top or record.kind != "dir"))
        )
        return hashlib.sha256(msgspec.json.encode(rows)).hexdigest()

    @cached_property
    def _children(self) -> dict[str, list[str]]:
        children: dict[str, list[str]] = {}
        for path in self.entries:
            parent, name = posixpath.split(path)
            children.setdefault(parent, []).append(name)
        return children


def scan(path: Path, *, ignore: Collection[Path] = ()) -> Folder:
    """List a task folder without opening any file. Nothing in `ignore` is listed."""
    scanner = _Scanner(Path(os.path.realpath(path)), ignore)
    try:
        scanner.walk(scanner.root, "", (scanner.root,))
    except OSError as error:
        raise unreadable(error.filename or path, error) from None
    # A link to a task names it, as the user sees it.
    origin = scanner.root if path.name in ("", "..") else path.parent.resolve() / path.name
    return Folder(origin, scanner.entries, scanner.read)


def read_file(path: Path, limit: int = MAX_FILE_BYTES) -> bytes:
    try:
        # Without O_NONBLOCK, a pipe that has taken the file's place would hang us.
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            _check_file(path, os.fstat(file.fileno()), limit)
            return file.read()
    except OSError as error:
        raise unreadable(path, error) from None


def unreadable(path: Path | str, error: OSError) -> InputError:
    return InputError(
        f"{path}: cannot be read: {error.strerror}. Check that it is there and that you may read it."
    )


def _check_file(path: Path, status: os.stat_result, limit: int) -> None:
    if not stat.S_ISREG(status.st_mode):
        raise InputError(f"{path}: a task cannot hold a pipe, socket or device. Create it in the Dockerfile.")
    if status.st_size > limit:
        raise InputError(
            f"{path}: the file is larger than the limit of {limit >> 20} MiB. Put it in a prebuilt image."
        )


def _printable(name: bytes) -> str:
    return name.decode(errors="backslashreplace")


class _Scanner:
    def __init__(self, root: Path, ignore: Collection[Path]) -> None:
        self.root = root
        self.entries: dict[str, FileRecord] = {}
        self._sources: dict[str, Path | bytes] = {}  # Where a file is, or what a link says.
        self._ignored = {Path(os.path.realpath(path)) for path in ignore}

    def read(self, record: FileRecord) -> bytes:
        source = self._sources[record.path]
        return source if isinstance(source, bytes) else read_file(source)

    def walk(self, directory: Path, prefix: str, parents: tuple[Path, ...]) -> None:
        if len(parents) > MAX_DEPTH:
            raise InputError(
                f"{directory}: folders are nested deeper than the limit of {MAX_DEPTH}. Flatten them."
            )
        for name in sorted(os.listdir(directory)):
            real, relative = directory / name, prefix + name
            if relative == ".git" or name == "__pycache__" or real in self._ignored:
                continue
            if real.is_symlink():
                followed = self._link(real, relative, parents)
                if followed is None:
                    continue
                real = followed
            status = real.stat()
            if stat.S_ISDIR(status.st_mode):
                self._add(FileRecord(relative, "dir", stat.S_IMODE(status.st_mode)), real)
                self.walk(real, f"{relative}/", (*parents, real))
            else:
                _check_file(real, status, MAX_FILE_BYTES)
                self._add(
                    FileRecord(relative, "file", stat.S_IMODE(status.st_mode), size=status.st_size), real
                )

    def _link(self, link: Path, relative: str, parents: tuple[Path, ...]) -> Path | None:
        """Record a link that stays a link, or return the place outside the task that it leads to."""
        target, real = os.readlink(link), Path(os.path.realpath(link))
        here = posixpath.dirname(relative)
        first_stop = posixpath.normpath(posixpath.join(here, target))
        if not self._ignored.isdisjoint((real, *real.parents)):
            return None
        if link != self.root / relative or first_stop.startswith("/") or is_under(first_stop, ".."):
            if real.is_relative_to(self.root):
                target = os.path.relpath(real, self.root / here)
            elif any(parent.is_relative_to(real) for parent in parents):
                raise InputError(f"{link}: the link leads to a folder that contains it. Remove the link.")
            elif os.path.exists(real):
                return real
        encoded = os.fsencode(target)
        self._add(FileRecord(relative, "symlink", 0o777, size=len(encoded)), encoded)
        return None

    def _add(self, record: FileRecord, source: Path | bytes) -> None:
        if len(self.entries) >= MAX_ENTRIES:
            raise InputError(
                f"{self.root}: the task holds more than the limit of {MAX_ENTRIES} files. "
                "Pack them into an archive, or put them in a prebuilt image."
            )
        raw = os.fsencode(record.path)
        if _printable(raw) != record.path:
            record = msgspec.structs.replace(record, path=_printable(raw), raw_path=raw)
        self.entries[record.path] = record
        self._sources[record.path] = source
