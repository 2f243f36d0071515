"""Reads and writes file trees that an agent may be changing at the same moment. Standard library only."""

import os
import shutil
import stat
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

from termyard.engine.files import File, Snapshot

if TYPE_CHECKING:
    from termyard.store.events import FileKind

MAX_DEPTH = 128
_NO_SURPRISES = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY


class IndirectLayer(Exception):
    """The overlay keeps renames or metadata apart from content, so its upper folder is not the whole change."""


def read(paths: Iterable[str], limit: int) -> Snapshot:
    reader = _Reader(limit, None)
    for path in paths:
        reader.visit(None, path, path, 0)
    return reader.snapshot


def read_layer(upper: str, attributes: str, limit: int) -> Snapshot:
    """An overlay's changes. `attributes` is the namespace of its extended attributes: user or trusted."""
    reader = _Reader(limit, attributes)
    top = os.open(upper, os.O_RDONLY | os.O_DIRECTORY)
    try:
        reader.visit_children(top, "", 0)
    finally:
        os.close(top)
    return reader.snapshot


class _Reader:
    """Walks by descriptors and follows no link, so a swapped folder cannot lead it out of the tree."""

    def __init__(self, limit: int, overlay: str | None) -> None:
        self.snapshot = Snapshot(limit)
        self._overlay = overlay
        self._linked: dict[tuple[int, int], str] = {}

    def visit_children(self, folder: int, path: str, depth: int) -> None:
        if depth > MAX_DEPTH:
            self.snapshot.gaps.append(f"folders nest deeper than {MAX_DEPTH} in {path[:100]}")
            return
        for name in sorted(os.listdir(folder)):
            if not self.snapshot.full:
                self.visit(folder, name, f"{path.rstrip('/')}/{name}", depth + 1)

    def visit(self, parent: int | None, name: str, path: str, depth: int) -> None:
        try:
            status = os.stat(name, dir_fd=parent, follow_symlinks=False)
            if stat.S_ISLNK(status.st_mode):
                self._add(path, "symlink", os.fsencode(os.readlink(name, dir_fd=parent)), status)
            elif stat.S_ISFIFO(status.st_mode):
                self._add(path, "fifo", b"", status)
            elif stat.S_ISCHR(status.st_mode) and status.st_rdev == 0 and self._overlay:
                self.snapshot.add(File(path, "deleted", mode=0))
            elif stat.S_ISDIR(status.st_mode) or stat.S_ISREG(status.st_mode):
                descriptor = os.open(name, _NO_SURPRISES, dir_fd=parent)
                try:
                    self._visit_open(descriptor, path, depth)
                finally:
                    os.close(descriptor)
        except (FileNotFoundError, NotADirectoryError):
            pass
        except OSError as error:
            self.snapshot.gaps.append(f"{path} could not be read: {error.strerror}")

    def _visit_open(self, descriptor: int, path: str, depth: int) -> None:
        status = os.fstat(descriptor)
        marks = os.listxattr(descriptor) if self._overlay else []
        if {f"{self._overlay}.overlay.metacopy", f"{self._overlay}.overlay.redirect"} & set(marks):
            raise IndirectLayer(path)
        if stat.S_ISDIR(status.st_mode):
            if f"{self._overlay}.overlay.opaque" in marks:
                self.snapshot.add(File(path, "deleted", mode=0))
            self._add(path, "dir", b"", status)
            self.visit_children(descriptor, path, depth)
        elif first := self._linked.get((status.st_dev, status.st_ino)):
            self._add(path, "hardlink", os.fsencode(first), status)
        elif not (stat.S_ISREG(status.st_mode) and self.snapshot.fits(status.st_size)):
            self._add(path, "file", None, status)
        else:
            with open(descriptor, "rb", closefd=False) as stream:
                self._add(path, "file", stream.read(status.st_size), status)
            if status.st_nlink > 1:
                self._linked[status.st_dev, status.st_ino] = path

    def _add(self, path: str, kind: "FileKind", data: bytes | None, status: os.stat_result) -> None:
        size = status.st_size if data is None else len(data)
        owner = (status.st_uid, status.st_gid)
        self.snapshot.add(
            File(path, kind, data, stat.S_IMODE(status.st_mode), *owner, int(status.st_mtime), size)
        )


def write(files: list[File], root: str = "") -> None:
    for file in files:
        path = root + file.path
        if not (file.kind == "dir" and _is_folder(path)):
            remove(path)
            if file.kind != "deleted":
                os.makedirs(os.path.dirname(path), exist_ok=True)
                _create(file, path)
        if file.kind not in ("deleted", "hardlink"):
            with suppress(OSError):  # An owner that this user namespace cannot express.
                os.chown(path, file.uid, file.gid, follow_symlinks=False)
            if file.kind != "symlink":
                os.chmod(path, file.mode)
    for file in reversed(files):
        if file.mtime and file.kind != "deleted":
            os.utime(root + file.path, (file.mtime, file.mtime), follow_symlinks=False)


def remove(path: str) -> None:
    while os.path.lexists(path):
        with suppress(FileNotFoundError):  # A killed engine's launcher and a sweep may both be at work.
            try:
                (shutil.rmtree if _is_folder(path) else os.unlink)(path)
            except RecursionError:
                _flatten(path)


def _flatten(top: str) -> None:
    """Move every folder of a tree directly under its top."""
    pending, moved = [top], 0
    while pending:
        for entry in list(os.scandir(pending.pop())):
            if entry.is_dir(follow_symlinks=False):
                moved += 1
                pending.append(f"{top}/.{os.getpid()}-{moved}")
                os.rename(entry.path, pending[-1])


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _create(file: File, path: str) -> None:
    data = file.data or b""
    match file.kind:
        case "dir":
            os.mkdir(path)
        case "symlink":
            os.symlink(data, path)
        case "hardlink":
            os.link(data, path, follow_symlinks=False)
        case "fifo":
            os.mkfifo(path)
        case _:
            with open(path, "xb") as stream:
                stream.write(data)
