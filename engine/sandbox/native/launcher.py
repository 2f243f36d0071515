"""The small process that forks every native sandbox and every command in one.

It is process 1 of a namespace that holds all the sandboxes, so none can outlive it, and it ends when the engine's
socket closes. A request says where to fork, and holds a job, the job's handles and a channel for the answer.
The channel gets the job's reply, then its exit code.
"""

import array  # noqa: F401  See `warnings`.
import gc
import os
import select
import signal
import socket
import warnings  # noqa: F401  The standard library imports it on first use, which is too late in a sandbox.
from contextlib import suppress
from typing import NoReturn

from termyard.engine.sandbox.native import jobs, linux, messages


def main(descriptor: int, scratch: str | None = None) -> NoReturn:
    engine = socket.socket(fileno=descriptor)
    os.umask(0o022)
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGPIPE}:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # Ray blocks SIGINT in all that it starts.
    try:
        linux.unshare(linux.NEWUSER | linux.NEWNS | linux.NEWPID)
        engine.send(b"ok")
        if not engine.recv(16):  # The engine has now mapped the user ids.
            os._exit(0)
        linux.mount(None, "/", linux.REC | linux.PRIVATE)
        linux.deny_shared_calls()
        linux.drop_capabilities(set(range(64)) - linux.CONTAINER_CAPS - linux.SLIRP_CAPS)
    except OSError as error:
        with suppress(ConnectionError):  # The engine was killed meanwhile.
            engine.send(str(error.strerror).encode())
        os._exit(1)
    if os.fork():
        engine.close()
        os.wait()
        os._exit(0)
    linux.prctl(linux.SET_PDEATHSIG, signal.SIGKILL)
    linux.prctl(linux.SET_DUMPABLE, 0)
    gc.freeze()  # A collection in a fork would copy every page.
    with suppress(ConnectionError):
        engine.send(b"ok")
        _serve(engine)
    with suppress(ProcessLookupError):
        os.kill(-1, signal.SIGKILL)
    with suppress(ChildProcessError):
        while True:
            os.wait()
    if scratch:
        from termyard.engine.sandbox import trees

        with suppress(OSError):
            linux.unmount(scratch)
        trees.remove(scratch)
    os._exit(0)


def _serve(engine: socket.socket) -> None:
    own_pids = linux.pidfd_open(1)
    child_ended, alarm = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(alarm, warn_on_full_buffer=False)
    channels: dict[int, int] = {}
    waiting = select.poll()
    waiting.register(engine, select.POLLIN)
    waiting.register(child_ended, select.POLLIN)
    while True:
        for ready, _ in waiting.poll():
            if ready == child_ended:
                os.read(child_ended, 4096)
                _reap(channels)
                continue
            if not (message := messages.receive(engine)).word:
                return
            with suppress(OSError):
                child = _fork(message, own_pids)
                channels[child] = message.descriptors.pop()
            message.close()


def _fork(message: messages.Message, own_pids: int) -> int:
    """Fork into a `new` process namespace, `inside` that of the last handle, or `beside` the sandboxes."""
    if message.word == b"new":
        linux.unshare(linux.NEWPID)
    elif message.word == b"inside":
        linux.setns(message.descriptors[-2], linux.NEWPID)
    try:
        return os.fork() or _work(message)
    finally:
        linux.setns(own_pids, linux.NEWPID)


def _work(message: messages.Message) -> NoReturn:
    try:
        signal.set_wakeup_fd(-1)
        kept = sorted([2, *message.descriptors, 1 << 30])
        for low, high in zip(kept, kept[1:], strict=False):  # noqa: RUF007
            os.closerange(low + 1, high)
        jobs.perform(message)
    finally:
        os._exit(0)


def _reap(channels: dict[int, int]) -> None:
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            code = os.waitstatus_to_exitcode(ended[1])
            if (channel := channels.pop(ended[0], None)) is not None:
                with suppress(OSError):
                    os.write(channel, b"%d" % (code if code >= 0 else 128 - code))
                os.close(channel)
