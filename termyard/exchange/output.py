"""Files that appear whole or not at all, and never in a log's place."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from termyard.engine.run.lock import log_files
from termyard.store.errors import InputError
from termyard.store.journal import new_id
from termyard.store.log import Episode

_SQLITE = b"SQLite format 3\0"
# After `>> FILE`, these are links to that file, which would then be replaced.
_STREAM = re.compile(r"/dev/(?:std(?:in|out|err)|fd/\d+)|/proc/[^/]+/fd/\d+")


def target(out: str, *, folder: bool) -> Path:
    """Where an export goes. Of `out` as it was typed, since a `Path` forgets a final slash."""
    if out in ("", "-") or _STREAM.fullmatch(os.path.abspath(out)):
        raise InputError(f"--out {out!r}: an export goes to a file or a folder, never a stream. Name one.")
    if out.endswith("/") and not folder:
        raise InputError(f"{out} is a folder, and this export is one file. Name it with --out.")
    return Path(os.path.realpath(os.path.expanduser(out)))


@contextmanager
def whole_file(path: Path, db: Path) -> Iterator[BinaryIO]:
    """An earlier file of that name stays until the new one is complete."""
    partial = path.parent / f".termyard-{new_id()}"
    try:
        _check(path, db)
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("xb") as file:
            yield file
        if path.exists():
            partial.chmod(path.stat().st_mode)
        os.replace(partial, path)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}. Name another with --out.") from None
    finally:
        with suppress(OSError):
            partial.unlink()


def file_name(episode: Episode, suffix: str) -> str:
    """One plain part of a path, whatever the task is called."""
    words = re.findall(r"[A-Za-z0-9]+", episode.task)
    return "-".join([*words, ""])[:80] + re.sub(r"\W", "", episode.id) + suffix


def _check(path: Path, db: Path) -> None:
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is a folder or a device, and this export is one file. Name it with --out.")
    if path in log_files(db) or (path.exists() and (path.samefile(db) or _is_database(path))):
        raise InputError(f"{path} is a log or another database, and stays. Name another file with --out.")


def _is_database(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_SQLITE)) == _SQLITE
