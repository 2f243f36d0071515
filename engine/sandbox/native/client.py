"""The engine's side of the launcher."""

import asyncio
import os
import pwd
import shutil
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, Concatenate, Literal, ParamSpec, Self, TypeVar

import anyio
import anyio.to_thread

from termyard.engine.errors import SandboxError
from termyard.engine.sandbox.native import errands, jobs, linux, messages

P = ParamSpec("P")
T = TypeVar("T")

_BOOTSTRAP = (
    "import sys; sys.path.append(sys.argv[1]); from termyard.engine.sandbox.native.launcher import main;"
    "main(int(sys.argv[2]), *sys.argv[3:])"
)


class Job:
    """A child of the launcher."""

    def __init__(self, channel: socket.socket) -> None:
        self._loop = asyncio.get_running_loop()
        self.exit: asyncio.Future[int | None] = self._loop.create_future()
        self.handles: list[int] = []
        self._reply: messages.Message | None = None
        self._answered = asyncio.Event()
        self._channel = channel
        self._loop.add_reader(channel.fileno(), self._receive)

    async def result(self) -> Any:
        await self._answered.wait()
        reply, self._reply = self._reply, None
        if reply is None:
            raise SandboxError("the sandbox is gone, or the machine can start no more processes")
        if isinstance(value := reply.take(), OSError):
            raise SandboxError(str(value))
        return value

    async def wait(self) -> int | None:
        """The exit code, or None if the launcher is gone."""
        return await asyncio.shield(self.exit)

    def close(self) -> None:
        self._end(None)
        while self.handles:
            os.close(self.handles.pop())
        self._reply = None

    def _receive(self) -> None:
        try:
            message = messages.receive(self._channel)
        except ConnectionError:
            message = messages.Message(b"", b"", [])
        if message.word == b"reply" and not self._answered.is_set():
            self._reply, self.handles = message, message.descriptors
            self._answered.set()
        else:
            message.close()
            self._end(int(message.word) if message.word.isdigit() else None)

    def _end(self, code: int | None) -> None:
        if not self.exit.done():
            self._loop.remove_reader(self._channel.fileno())
            self._channel.close()
            self.exit.set_result(code)
            self._answered.set()


class _Queue:
    def __init__(self, end: socket.socket) -> None:
        self.socket = end
        self._sending = anyio.Lock(fast_acquire=True)
        end.setblocking(False)

    async def send(self, word: str, handles: Sequence[int], request: tuple[object, ...]) -> Job:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        job = Job(ours)
        try:
            async with self._sending:
                while True:
                    with suppress(BlockingIOError):
                        messages.send(self.socket, word.encode(), request, [*handles, theirs.fileno()])
                        return job
                    await anyio.wait_writable(self.socket)
        except OSError as error:
            raise SandboxError(f"the native launcher is gone: {error}") from error
        finally:
            theirs.close()


class Launcher:
    def __init__(self, scratch: Path | None) -> None:
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        package_parent = Path(jobs.__file__).parents[4]
        with theirs:
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-IS",
                    "-Xutf8",
                    "-c",
                    _BOOTSTRAP,
                    package_parent,
                    str(theirs.fileno()),
                    *([scratch] if scratch else []),
                ],
                pass_fds=[theirs.fileno()],
                env={name: value for name, value in os.environ.items() if name == "LD_LIBRARY_PATH"},
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                start_new_session=True,
            )
        try:
            self._expect_ok()
            self.many_users = _map_ids(self._process.pid)
            self._socket.send(b"mapped")
            self._expect_ok()
        except BaseException:
            self._socket.close()
            self._process.wait()
            raise
        self._forks = _Queue(self._socket)
        ours, self._errand_source = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._errands = _Queue(ours)

    @classmethod
    async def open(cls, scratch: Path | None) -> Self:
        """The launcher removes `scratch` when it ends. Raises OSError or SandboxError if the kernel refuses."""
        launcher = await anyio.to_thread.run_sync(cls, scratch)
        try:
            with launcher._errand_source as source:
                for _ in range(max(4, min(16, os.cpu_count() or 1))):
                    await launcher.call_apart([source.fileno()], errands.serve)
        except BaseException:
            with anyio.CancelScope(shield=True):
                await launcher.aclose()
            raise
        return launcher

    async def start(
        self, where: Literal["new", "inside", "beside"], handles: Sequence[int], *request: object
    ) -> Job:
        """Fork for the job `request[0]`, with the other items as its arguments."""
        return await self._forks.send(where, handles, request)

    async def call(
        self,
        handles: Sequence[int],
        job: Callable[Concatenate[jobs.Link, P], T],
        *args: P.args,
        **_: P.kwargs,
    ) -> T:
        """For a job that changes nothing of its process but its root and mount namespace."""
        with closing(await self._errands.send("errand", handles, (job, *args))) as errand:
            result: T = await errand.result()
            return result

    async def call_apart(self, handles: Sequence[int], *request: object) -> None:
        with closing(await self.start("beside", handles, *request)) as child:
            await child.result()

    async def aclose(self) -> None:
        """Returns once every sandbox has ended and the scratch folder is gone."""
        for end in (self._errand_source, self._errands.socket, self._socket):
            end.close()
        await anyio.to_thread.run_sync(self._process.wait)

    def _expect_ok(self) -> None:
        if (answer := self._socket.recv(1024)) != b"ok":
            raise OSError(answer.decode() or "the launcher did not start")


class NativeProcess:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._stream = job.handles[0]
        self._after_exit = 1 << 20
        os.set_blocking(self._stream, False)

    async def read(self) -> bytes:
        # What it left running may hold the stream open, so its exit counts as the end too.
        while self._after_exit > 0:
            ended = self._job.exit.done()
            try:
                data = os.read(self._stream, 1 << 16)
            except BlockingIOError:
                if ended:
                    break
                await self._until_ready(writing=False)
            except OSError:
                break
            else:
                self._after_exit -= len(data) * ended
                return data
        return b""

    async def write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest and not self._job.exit.done():
            try:
                rest = rest[os.write(self._stream, rest) :]
            except BlockingIOError:
                await self._until_ready(writing=True)
            except OSError:
                return

    async def wait(self) -> int:
        if (code := await self._job.wait()) is None:
            raise SandboxError("the native launcher is gone")
        return code

    async def aclose(self) -> None:
        self._job.close()

    async def _until_ready(self, *, writing: bool) -> None:
        loop = asyncio.get_running_loop()
        ready = asyncio.Event()

        def wake(_: object = None) -> None:
            ready.set()

        (loop.add_writer if writing else loop.add_reader)(self._stream, wake)
        self._job.exit.add_done_callback(wake)
        try:
            await ready.wait()
        finally:
            (loop.remove_writer if writing else loop.remove_reader)(self._stream)
            self._job.exit.remove_done_callback(wake)


def _map_ids(pid: int) -> bool:
    """Make this user the namespace's root. Return whether there are ids for other users too."""
    process = Path(f"/proc/{pid}")
    if os.geteuid() == 0:
        for name in ("uid_map", "gid_map"):
            ranges = [line.split() for line in Path("/proc/self", name).read_text().splitlines()]
            (process / name).write_text("".join(f"{first} {first} {count}\n" for first, _, count in ranges))
        return sum(int(count) for _, _, count in ranges) > 1
    own = {"uid": os.geteuid(), "gid": os.getegid()}
    mapped = [_map_subordinate(pid, kind, number) for kind, number in own.items()]
    for (kind, number), done in zip(own.items(), mapped, strict=True):
        if not done:
            if kind == "gid":
                (process / "setgroups").write_text("deny")
            (process / f"{kind}_map").write_text(f"0 {number} 1\n")
    return all(mapped)


def _map_subordinate(pid: int, kind: str, own: int) -> bool:
    with suppress(OSError, KeyError):
        names = (pwd.getpwuid(os.geteuid()).pw_name, str(os.geteuid()))
        for line in Path(f"/etc/sub{kind}").read_text().splitlines():
            owner, *extent = line.split(":")
            if owner in names and (helper := shutil.which(f"new{kind}map")):
                argv = [helper, str(pid), "0", str(own), "1", "1", *extent]
                return subprocess.run(argv, capture_output=True).returncode == 0
    return False


def kill(init: Job) -> None:
    """End a sandbox: the kernel kills all its processes along with the first."""
    with suppress(ProcessLookupError):
        linux.pidfd_signal(init.handles[0], signal.SIGKILL)
