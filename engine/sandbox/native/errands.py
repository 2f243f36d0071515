"""The jobs that need no process of their own, and the worker that does them.

The launcher does not import this: the less it holds, the cheaper each fork is.
"""

import os
import socket
import tarfile
from contextlib import suppress
from typing import NoReturn

from termyard.engine.files import File, Snapshot
from termyard.engine.sandbox import processes, trees
from termyard.engine.sandbox.native import linux, messages
from termyard.engine.sandbox.native.jobs import Link, enter, mount_overlay, perform


def serve(link: Link) -> NoReturn:
    """Do one job after another from the socket in the first handle. A fork costs more than most of them do."""
    queue, home = socket.socket(fileno=link.handles[0]), os.open("/proc/self/ns/mnt", os.O_RDONLY)
    link.reply(None)
    while (message := messages.receive(queue)).word:
        perform(message)
        linux.setns(home, linux.NEWNS)  # This also undoes a chroot.
    os._exit(0)


def probe_scratch(_: Link, folder: str) -> None:
    """Where the disk cannot hold an overlay's changes (NFS, another overlay), memory holds them."""
    try:
        mount_overlay(f"{folder}/probe", ["root"])
        os.chdir("/")
        linux.unmount(f"{folder}/probe/root")
    except OSError:
        linux.mount("tmpfs", folder, options="mode=700")


def read(link: Link, verifier: bool, paths: list[str], limit: int) -> Snapshot:
    enter(link, verifier)
    return trees.read(paths, limit)


def write(link: Link, verifier: bool, files: list[File]) -> None:
    enter(link, verifier)
    trees.write(files)


def read_under(link: Link, paths: list[str], limit: int) -> Snapshot:
    """In the tree whose root is the first handle."""
    _confine(link.handles[0])
    return trees.read(paths, limit)


def write_under(link: Link, files: list[File]) -> None:
    _confine(link.handles[0])
    trees.write(files)


def stop(link: Link, order: processes.Stop) -> list[str]:
    enter(link, verifier=False)
    root = os.open("/", os.O_RDONLY)
    try:
        return processes.stop(root, order)
    finally:
        os.close(root)


def shield(link: Link) -> None:
    """Give the verifier an empty /logs/verifier, and an empty /tests that the agent's processes can only read."""
    enter(link, verifier=False)
    if os.path.islink("/tests") or not os.path.isdir("/tests"):
        trees.write([File("/tests", "dir", mode=0o755)])
    linux.mount("tmpfs", "/tests", linux.RDONLY, "mode=755")
    enter(link, verifier=True)
    for name in os.listdir("/logs/verifier"):
        trees.remove(f"/logs/verifier/{name}")


def unshield(link: Link) -> None:
    enter(link, verifier=False)
    linux.unmount("/tests")
    with suppress(OSError):
        os.rmdir("/tests")


def changes(_: Link, folder: str, limit: int) -> Snapshot:
    return trees.read_layer(f"{folder}/upper", "user", limit)


def write_layer(_: Link, folder: str, files: list[File]) -> None:
    trees.write(files, folder)


def extract(link: Link, folder: str) -> None:
    """Unpack the archive in the first handle."""
    os.mkdir(folder)
    _confine(folder)
    with (
        open(link.handles[0], "rb", closefd=False) as stream,
        tarfile.open(fileobj=stream, mode="r:") as archive,
    ):
        archive.extraction_filter = lambda member, _: member
        members = (member for member in archive if not (member.ischr() or member.isblk()))
        archive.extractall("/", members, numeric_owner=True)


def remove(_: Link, folder: str) -> None:
    """Files of the sandbox's other users can be removed only from inside the user namespace."""
    trees.remove(folder)


def _confine(root: int | str) -> None:
    """No link can lead out of that folder from here on."""
    os.chdir(root)
    os.chroot(".")
