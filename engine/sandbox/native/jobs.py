"""What the launcher forks for: a sandbox's first process, and each command in it."""

import fcntl
import os
import signal
import socket
import stat
import struct
import sys
import termios
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple, NoReturn

from termyard.engine.sandbox.native import linux, messages

HOSTNAME = "sandbox"
_DEVICES = [f"/dev/{name}" for name in ("null", "zero", "full", "random", "urandom", "tty")]
_DEV_LINKS = {"fd": "/proc/self/fd", "ptmx": "pts/ptmx"} | {
    name: f"/proc/self/fd/{number}" for number, name in enumerate(("stdin", "stdout", "stderr"))
}
_PROC_READ_ONLY = [f"/proc/{name}" for name in ("sys", "sysrq-trigger", "irq", "bus", "fs")]
_PROC_HIDDEN = [f"/proc/{name}" for name in ("kcore", "keys", "timer_list", "acpi", "scsi")]
_PLAIN = linux.NOSUID | linux.NODEV


class Link(NamedTuple):
    channel: socket.socket
    handles: list[int]
    """The descriptors that came with the job. For work in a sandbox, the first is its process 1."""

    def reply(self, value: object, *descriptors: int) -> None:
        messages.send(self.channel, b"reply", value, descriptors)


class Command(NamedTuple):
    argv: Sequence[str]
    user: str
    workdir: str
    env: dict[str, str]
    cgroups: list[str]
    """The files to write to in order to join them."""
    own_network: bool
    window: tuple[int, int] | None = None
    """Rows and columns, for a terminal."""
    verifier: bool = False


class Layout(NamedTuple):
    folder: str
    layers: list[str]
    """Relative to the folder."""
    binds: dict[str, str]
    """Read-only sources by target."""
    hidden: list[str]


def perform(message: messages.Message) -> None:
    """The message's last descriptor is the channel for the answer."""
    job, *arguments = message.take()
    # Unpickling has imported the job. From here on it sees a sandbox's files, and must never import one.
    sys.path.clear()
    sys.meta_path.clear()
    with socket.socket(fileno=message.descriptors.pop()) as channel, suppress(ConnectionError):
        link = Link(channel, message.descriptors)
        try:
            link.reply(job(link, *arguments))
        except Exception as error:
            link.reply(OSError(str(error) or repr(error)))
    message.close()


def boot(link: Link, layout: Layout, command: Command) -> NoReturn:
    """Build the sandbox's root and become its process 1."""
    _join(command.cgroups)
    linux.unshare(linux.NEWNS | linux.NEWUTS | linux.NEWIPC | linux.NEWNET * command.own_network)
    socket.sethostname(HOSTNAME)
    devices = {path: linux.read_only_copy(path) for path in _DEVICES}
    binds = {target: linux.read_only_copy(source) for target, source in layout.binds.items()}
    mount_overlay(layout.folder, layout.layers)
    os.chdir("root")
    linux.pivot_here()
    _mount_kernel_folders(devices, command.own_network)
    linux.unmount(".")
    os.chdir("/")
    for target, tree in binds.items():
        _attach(tree, target)
    for path in [*_PROC_HIDDEN, *layout.hidden]:
        _hide(path)
    # A mount point cannot be renamed or removed. The lower of the two tmpfs is for the verifier: see `enter`.
    linux.mount(None, "/logs", linux.BIND)
    linux.mount("tmpfs", "/logs/verifier", _PLAIN, "mode=777")
    linux.mount("tmpfs", "/logs/verifier", _PLAIN, "mode=777")
    os.makedirs(command.workdir, exist_ok=True)
    if not _find(command):
        raise OSError(f"the image has no {command.argv[0]}")
    account = _account(command.user)
    closes_at_exec, _ = os.pipe()
    link.reply(None, linux.pidfd_open(1), os.open("/proc/self/ns/net", os.O_RDONLY), closes_at_exec)
    os.setsid()
    null = os.open("/dev/null", os.O_RDWR)
    _become(command, account, null, null)


def spawn(link: Link, command: Command) -> NoReturn:
    _join(command.cgroups)
    enter(link, command.verifier, linux.NEWUTS | linux.NEWIPC | linux.NEWNET * command.own_network)
    account = _account(command.user)
    os.setsid()
    if command.window:
        ours, output = os.openpty()
        fcntl.ioctl(output, termios.TIOCSCTTY, 0)
        fcntl.ioctl(output, termios.TIOCSWINSZ, struct.pack("4H", *command.window, 0, 0))
    else:
        ours, output = os.pipe()
    os.fchown(output, account.uid, -1)  # So that /dev/stdout can be opened again.
    link.reply(None, ours)
    _become(command, account, output if command.window else os.open("/dev/null", os.O_RDONLY), output)


def connect(link: Link, program: str) -> NoReturn:
    """Become slirp4netns for the network namespace in the first handle, until the second one closes."""
    namespace, leash, ready = link.handles
    for descriptor in link.handles:
        os.set_inheritable(descriptor, True)
    link.reply(None)
    for stream in (1, 2):
        os.dup2(os.open("/dev/null", os.O_WRONLY), stream)
    options = ["--configure", "--mtu=65520", "--disable-host-loopback", "--netns-type=path"]
    options += [f"--exit-fd={leash}", f"--ready-fd={ready}", f"/proc/self/fd/{namespace}", "tap0"]
    os.execv(program, [program, *options])


def mount_overlay(folder: str, layers: list[str]) -> None:
    os.mkdir(folder)
    os.chdir(folder)
    for name in ("upper", "work", "root"):
        os.mkdir(name)
    # Relative paths hold no comma or colon of the user's. `volatile` skips a sync of the whole disk at unmount.
    lower = ":".join(layers)
    linux.mount("overlay", "root", options=f"lowerdir={lower},upperdir=upper,workdir=work,userxattr,volatile")


def _mount_kernel_folders(devices: dict[str, int], own_network: bool) -> None:
    linux.mount("proc", "/proc", _PLAIN | linux.NOEXEC)
    # In a user namespace of its own, a process would have every capability again.
    _set("/proc/sys/user/max_user_namespaces", "0")
    if own_network:
        linux.raise_loopback()
        _set("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0")
        with suppress(PermissionError):
            linux.mount("sysfs", "/sys", _PLAIN | linux.NOEXEC | linux.RDONLY)
            _hide("/sys/firmware")
    for path in filter(os.path.exists, _PROC_READ_ONLY):
        linux.attach(linux.read_only_copy(path), path)
    linux.mount("tmpfs", "/dev", linux.NOSUID, "mode=755,size=64m")
    for path, device in devices.items():
        os.mknod(path)
        linux.attach(device, path)
    for name, target in _DEV_LINKS.items():
        os.symlink(target, f"/dev/{name}")
    os.mkdir("/dev/pts")
    linux.mount(
        "devpts", "/dev/pts", linux.NOSUID | linux.NOEXEC, "newinstance,ptmxmode=666,mode=620,max=256"
    )
    os.mkdir("/dev/shm")
    os.chmod("/dev/shm", 0o1777)


def _attach(tree: int, target: str) -> None:
    if not os.path.exists(target):
        os.makedirs(os.path.dirname(target), exist_ok=True)
        if os.path.islink(target):
            os.unlink(target)
        (os.mkdir if stat.S_ISDIR(os.fstat(tree).st_mode) else os.mknod)(target, 0o755)
    linux.attach(tree, target)


def _hide(path: str) -> None:
    if os.path.isdir(path):
        linux.mount("tmpfs", path, linux.RDONLY, "mode=755")
    elif os.path.exists(path):
        linux.attach(linux.read_only_copy("/dev/null"), path)


def _set(path: str, value: str) -> None:
    with open(path, "wb", buffering=0) as stream:
        stream.write(value.encode())


def _join(cgroups: list[str]) -> None:
    for path in cgroups:
        _set(path, "0")


def enter(link: Link, verifier: bool, namespaces: int = 0) -> None:
    linux.setns(link.handles[0], linux.NEWNS | namespaces)
    if verifier:
        # A private copy of the mounts, in which the verifier's own folder is uncovered and /tests is writable.
        linux.unshare(linux.NEWNS)
        linux.unmount("/logs/verifier")
        linux.mount(None, "/tests", linux.REMOUNT)


class _Account(NamedTuple):
    uid: int
    gid: int
    groups: list[int]
    home: str


def _account(user: str) -> _Account:
    """Resolve `name[:group]` from the sandbox's own files. The C library would load the sandbox's code."""
    name, _, group = user.partition(":")
    name = name or "0"
    entry = next((row for row in _table("/etc/passwd", 7) if name in (row[0], row[2])), None)
    if entry is None and name not in ("root", "0") and not name.isdigit():
        raise OSError(f"the image has no user {name!r}")
    login, _, uid, gid, _, home, _ = entry or ["", "", name if name.isdigit() else "0", "0", "", "/", ""]
    groups = _table("/etc/group", 4)
    if group:
        gid = next((row[2] for row in groups if row[0] == group), group)
    others = [int(row[2]) for row in groups if login and login in row[3].split(",") and not group]
    return _Account(int(uid), int(gid), [int(gid), *others], home)


def _table(path: str, columns: int) -> list[list[str]]:
    text = ""
    with suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)  # It closes at exec.
        text = os.fsdecode(os.read(descriptor, min(os.fstat(descriptor).st_size, 8 << 20)))
    return [row for line in text.splitlines() if len(row := line.split(":")) == columns and row[2].isdigit()]


def _find(command: Command) -> str | None:
    if "/" in (name := command.argv[0]):
        return name
    paths = (f"{folder or '.'}/{name}" for folder in command.env["PATH"].split(":"))
    return next((path for path in paths if os.access(path, os.X_OK) and not os.path.isdir(path)), None)


def _become(command: Command, account: _Account, stdin: int, output: int) -> NoReturn:
    for target, source in enumerate((stdin, output, output)):
        os.dup2(source, target)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # The launcher ignores it, and exec would pass that on.
    try:
        os.chdir(command.workdir)
        # A process may look into another's /proc entries only if it has all of the other's capabilities. So the
        # verifier alone keeps one that is useless in a user namespace, and its private mounts stay out of reach.
        linux.drop_capabilities(linux.SLIRP_CAPS | (set() if command.verifier else {linux.CAP_MKNOD}))
        with suppress(PermissionError):  # Denied where only one id is mapped.
            os.setgroups(account.groups)
        os.setgid(account.gid)
        if command.verifier and account.uid:
            linux.set_user_keeping(account.uid, linux.CAP_MKNOD)
        else:
            os.setuid(account.uid)
        program = _find(command) or f"/bin/{command.argv[0]}"
        os.execve(program, list(command.argv), {"HOME": account.home, **command.env})
    except OSError as error:
        os.write(2, os.fsencode(f"cannot start {command.argv[0]} in {command.workdir}: {error.strerror}\n"))
    os._exit(126)
