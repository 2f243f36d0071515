"""Moves files through Docker's archive calls, which need nothing from the image."""

import base64
import io
import os
import posixpath
import tarfile
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import IO

import aiohttp
import anyio.to_thread
import msgspec
from aiodocker.containers import DockerContainer

from termyard.engine.files import File, Snapshot, is_under
from termyard.engine.sandbox.docker.client import ignoring
from termyard.store.events import FileKind

_TYPES: dict[FileKind, bytes] = {
    "file": tarfile.REGTYPE,
    "dir": tarfile.DIRTYPE,
    "symlink": tarfile.SYMTYPE,
    "hardlink": tarfile.LNKTYPE,
    "fifo": tarfile.FIFOTYPE,
}
_KINDS = {code: kind for kind, code in _TYPES.items()}
_MODIFIED, _ADDED, _DELETED = range(3)
_IS_FOLDER = 1 << 31
_HEADER_BYTES = 16 << 10
_TRIES = 5


def pack(files: Sequence[File]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for file in files:
            member, data = tarfile.TarInfo(file.path.lstrip("/")), file.data or b""
            member.type, member.mode, member.uid, member.gid = (
                _TYPES[file.kind],
                file.mode,
                file.uid,
                file.gid,
            )
            member.mtime = file.mtime or int(time.time())
            if file.kind == "file":
                member.size = len(data)
            else:
                member.linkname = os.fsdecode(data.lstrip(b"/") if file.kind == "hardlink" else data)
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


async def fetch(
    container: DockerContainer, path: str, into: Snapshot, limit: int, *, deep: bool = True
) -> bool:
    """Add the path, and with `deep` all below it. If that is far over the limit, add nothing and return False."""
    for _ in range(_TRIES):
        # A file that changes its size while the daemon packs it leaves the archive torn.
        with suppress(tarfile.ReadError, aiohttp.ClientPayloadError):
            return await _fetch_once(container, path, into, limit, deep)
    into.gaps.append(f"{path} kept changing while it was read")
    return True


async def _fetch_once(container: DockerContainer, path: str, into: Snapshot, limit: int, deep: bool) -> bool:
    with ignoring(404), tempfile.SpooledTemporaryFile(1 << 20) as spool:
        async with container.docker._query(
            f"containers/{container.id}/archive", params={"path": path}
        ) as reply:
            about = msgspec.json.decode(base64.b64decode(reply.headers["X-Docker-Container-Path-Stat"]))
            only_header = not (deep if about["mode"] & _IS_FOLDER else into.fits(about["size"]))
            async for chunk in reply.content.iter_any():
                spool.write(chunk)
                if spool.tell() > (_HEADER_BYTES if only_header else 4 * limit + (1 << 20)):
                    reply.close()
                    if not only_header:
                        return False
                    break
        spool.seek(0)
        await anyio.to_thread.run_sync(_unpack, spool, posixpath.dirname(path.rstrip("/")), into, only_header)
    return True


async def changes(container: DockerContainer, limit: int) -> Snapshot:
    snapshot = Snapshot(limit)
    listed = await container.docker._query_json(f"containers/{container.id}/changes") or []
    fetched = None
    for change in sorted(listed, key=lambda change: change["Path"].split("/")):
        path, kind = change["Path"], change["Kind"]
        if snapshot.full or (fetched and is_under(path, fetched)):
            continue
        if kind == _DELETED:
            snapshot.add(File(path, "deleted", mode=0))
        elif "\ufffd" in path:
            snapshot.gaps.append(f"{path} has a name that Docker's API cannot pass on")
        elif kind == _ADDED and await fetch(container, path, snapshot, limit):
            fetched = path
        else:
            await fetch(container, path, snapshot, limit, deep=False)
    return snapshot


def _unpack(stream: IO[bytes], parent: str, into: Snapshot, only_first: bool) -> None:
    with tarfile.open(fileobj=stream, mode="r:") as archive:
        for member in archive if only_first else archive.getmembers():  # A torn one adds nothing.
            if (kind := _KINDS.get(member.type)) and not into.full:
                data = _content(archive, member, parent) if into.fits(member.size) else None
                about = (member.mode & 0o7777, member.uid, member.gid, int(member.mtime))
                path = posixpath.normpath(posixpath.join(parent, member.name))
                into.add(File(path, kind, data, *about, member.size if data is None else len(data)))
            if only_first:
                break


def _content(archive: tarfile.TarFile, member: tarfile.TarInfo, parent: str) -> bytes:
    if member.isreg() and (stream := archive.extractfile(member)):
        return stream.read()
    return os.fsencode(posixpath.join(parent, member.linkname) if member.islnk() else member.linkname)
