"""The system calls that Python 3.11 does not wrap."""

import ctypes
import errno
import fcntl
import os
import socket
import struct
from collections.abc import Iterable

NEWNS, NEWUTS, NEWIPC = 0x20000, 0x4000000, 0x8000000
NEWUSER, NEWPID, NEWNET = 0x10000000, 0x20000000, 0x40000000
RDONLY, NOSUID, NODEV, NOEXEC, REMOUNT, BIND, REC, PRIVATE = 1, 2, 4, 8, 32, 4096, 16384, 1 << 18
SET_PDEATHSIG, SET_DUMPABLE = 1, 4

CAP_MKNOD = 27
CONTAINER_CAPS = frozenset({0, 1, 3, 4, 5, 6, 7, 8, 10, 13, 18, CAP_MKNOD, 29, 31})
"""What Docker grants by default."""
SLIRP_CAPS = frozenset({12, 21})
"""What slirp4netns needs besides: to enter a network namespace, and to configure it."""

PIVOT_ROOT = {"x86_64": 155, "aarch64": 41}
# add_key, request_key, keyctl, perf_event_open, bpf, userfaultfd and io_uring_setup, by audit architecture.
# They need no capability, and what they reach is not divided by namespaces.
_DENIED_CALLS = {
    0xC000003E: (248, 249, 250, 298, 321, 323, 425),  # x86-64
    0x40000003: (286, 287, 288, 336, 357, 374, 425),  # i386
    0xC00000B7: (217, 218, 219, 241, 280, 282, 425),  # arm64
    0x40000028: (309, 310, 311, 364, 386, 388, 425),  # arm
}
_AT_FDCWD, _AT_EMPTY_PATH, _AT_RECURSIVE = -100, 0x1000, 0x8000
_FROM_DESCRIPTOR, _FOLLOW_TARGET = 0x4, 0x10

_libc = ctypes.CDLL(None, use_errno=True)
for _name in ("unshare", "setns", "prctl", "syscall", "mount", "umount2"):
    getattr(_libc, _name, None)  # Looked up once here, and not again in every fork.


def _call(name: str, *arguments: int | str | bytes | None, about: str | None = None) -> int:
    converted = [
        ctypes.c_long(value) if isinstance(value, int) else os.fsencode(value) if value is not None else None
        for value in arguments
    ]
    result: int = getattr(_libc, name)(*converted)
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{about or name}: {os.strerror(ctypes.get_errno())}")
    return result


def unshare(namespaces: int) -> None:
    _call("unshare", namespaces)


def setns(process: int, namespaces: int) -> None:
    _call("setns", process, namespaces)


def prctl(option: int, first: int, second: int = 0) -> None:
    _call("prctl", option, first, second, 0, 0)


def pidfd_open(pid: int) -> int:
    return _call("syscall", 434, pid, 0, about="pidfd_open")


def pidfd_signal(process: int, number: int) -> None:
    _call("syscall", 424, process, number, None, 0, about="pidfd_send_signal")


def mount(kind: str | None, target: str, flags: int = 0, options: str | None = None) -> None:
    """Mount a new file system of that kind; with None, change the flags of a mount or bind it to itself."""
    _call("mount", kind or target, target, kind, flags, options, about=f"mount {kind or 'flags'} on {target}")


def unmount(target: str) -> None:
    _call("umount2", target, 2, about=f"unmount {target}")


def read_only_copy(source: str) -> int:
    """A detached, read-only bind mount of a file or tree, for `attach`."""
    tree = _call("syscall", 428, _AT_FDCWD, source, 1 | os.O_CLOEXEC | _AT_RECURSIVE, about=f"bind {source}")
    attributes = struct.pack("4Q", RDONLY, 0, PRIVATE, 0)
    _call("syscall", 442, tree, "", _AT_EMPTY_PATH | _AT_RECURSIVE, attributes, 32, about="mount_setattr")
    return tree


def attach(tree: int, target: str) -> None:
    _call(
        "syscall",
        429,
        tree,
        "",
        _AT_FDCWD,
        target,
        _FROM_DESCRIPTOR | _FOLLOW_TARGET,
        about=f"mount on {target}",
    )
    os.close(tree)


def pivot_here() -> None:
    """Make the current folder the root. The old root stays mounted on top of it until `unmount(".")`."""
    _call("syscall", PIVOT_ROOT[os.uname().machine], ".", ".", about="pivot_root")


def raise_loopback() -> None:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        fcntl.ioctl(handle, 0x8914, struct.pack("16sH22x", b"lo", 0x41))


def drop_capabilities(unwanted: Iterable[int]) -> None:
    """No program started from here on can have them. This process keeps its own."""
    for capability in unwanted:
        # The error stands for one that this kernel does not have.
        if _libc.prctl(24, capability, 0, 0, 0) < 0 and ctypes.get_errno() != errno.EINVAL:
            raise OSError(ctypes.get_errno(), "cannot drop capabilities")


def set_user_keeping(uid: int, capability: int) -> None:
    """Become that user, and keep one capability for every program started from here on."""
    prctl(8, 1)
    os.setuid(uid)
    _call("capset", struct.pack("Ii", 0x20080522, 0), struct.pack("6I", *[1 << capability] * 3, 0, 0, 0))
    prctl(47, 2, capability)


def deny_shared_calls() -> None:
    """Install a seccomp filter that refuses `_DENIED_CALLS`, here and in every descendant."""
    load, mask, jump_if, give = 0x20, 0x54, 0x15, 0x06
    allow, refuse = (give, 0, 0, 0x7FFF0000), (give, 0, 0, 0x50000 | errno.EPERM)
    program: list[tuple[int, int, int, int]] = []
    for architecture, calls in _DENIED_CALLS.items():
        block = [(load, 0, 0, 0), (mask, 0, 0, 0x3FFFFFFF)]  # The mask folds x32's numbers onto x86-64's.
        for number in calls:
            block += [(jump_if, 0, 1, number), refuse]
        program += [(load, 0, 0, 4), (jump_if, 0, len(block) + 1, architecture), *block, allow]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in [*program, refuse]))
    _call("prctl", 22, 2, struct.pack("HP", len(program) + 1, ctypes.addressof(code)), 0, 0, about="seccomp")
