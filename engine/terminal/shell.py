"""One bash process in a sandbox: how to start it, speak to it and stop it."""

import re
from collections.abc import Sequence
from importlib.resources import files
from typing import Literal

import anyio

from termyard.engine.sandbox.base import Process, Sandbox
from termyard.engine.sandbox.processes import Stop

_RECEIVE_AND_RUN = b'__ty_receive && :; \\builtin eval -- "$__ty_command"; { __ty_arm && :; } 2>/dev/null\n'
END_OF_ANSWER = b"\x1f"
INTERRUPT = b"\x03"

_PROMPT = (files(__package__) / "prompt.sh").read_text()
# The holder outlives the shell and then sleeps, so the terminal stays open for services that still write to it.
_HOLDER = r"""
rc=/dev/shm/.termyard-$$; printf %s "$TERMYARD_RC" >"$rc"; nonce=$TERMYARD_NONCE; unset TERMYARD_RC TERMYARD_NONCE
exec 3>&2 2>/dev/null; trap : INT QUIT; trap '' TTOU
(trap - TTOU; exec bash --rcfile "$rc" -i 2>&3 3>&-)
printf '\033]%s;exit;%s%s\007' "$nonce" $? "$nonce"; kill -STOP $$
"""
_DEFAULTS = {"TERM": "xterm-256color", "PAGER": "cat", "GIT_PAGER": "cat", "LANG": "C.UTF-8"}
_SPECIAL = re.compile(rb"[^ -\[\]-~]")


class Shell:
    def __init__(self, process: Process, nonce: str) -> None:
        self.process = process
        # See the key that prompt.sh binds. Where it is not bound, it is the harmless value of a variable.
        self.receive_and_run = b"__ty=\x1e%s %s" % (nonce.encode(), _RECEIVE_AND_RUN)
        self.pid: int | None = None
        self.ended = False
        self.last_words = b""
        self._writing = anyio.Lock(fast_acquire=True)

    async def write(self, data: bytes) -> None:
        async with self._writing:
            await self.process.write(data)


async def start(sandbox: Sandbox, user: str | None, nonce: str, *, gated: bool) -> Shell:
    prompt = _PROMPT.replace("@NONCE@", nonce).replace("@GATED@", str(gated).lower())
    env = {name: value for name, value in _DEFAULTS.items() if name not in sandbox.image.env}
    env |= {"TERMYARD_RC": prompt, "TERMYARD_NONCE": nonce}
    return Shell(await sandbox.spawn(["sh", "-c", _HOLDER], user=user, env=env, tty=True), nonce)


async def kill(
    sandbox: Sandbox, shell: Shell, scope: Literal["job", "shell"], spare: Sequence[int]
) -> list[str]:
    """Kill the foreground job, or the shell with it. Return the names of the processes that live on."""
    pid = shell.pid if shell.pid and not shell.ended else 2**22  # Above every process id.
    return await sandbox.stop(Stop(pid, scope == "shell", tuple(spare)))


def escape(command: str) -> bytes:
    """As printable ASCII, which no terminal driver changes, for `printf %b`."""
    return _SPECIAL.sub(lambda byte: b"\\x%02x" % ord(byte[0]), command.encode(errors="replace"))


def typed_text(history_entry: bytes) -> str:
    text = history_entry.decode(errors="replace").replace("\r\n", "\n")
    return re.sub(r"^ *\d+[ *] ", "", text, count=1)
