"""The terminal actor. It turns the harness's calls into keys, and the shell's marks into events."""

import math
import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field

import anyio
from anyio.abc import TaskGroup

from termyard.engine.errors import EpisodeError, LineTooLong, SandboxError
from termyard.engine.harness import CommandResult
from termyard.engine.sandbox.base import Sandbox
from termyard.engine.sandbox.commands import OWN_TIMEOUT_SEC, require_life
from termyard.engine.terminal import shell as shells
from termyard.engine.terminal.marks import Mark, MarkParser
from termyard.engine.terminal.recorder import Recorder
from termyard.engine.terminal.screen import Screen
from termyard.engine.terminal.shell import Shell
from termyard.engine.text import Capture, plain
from termyard.store import events as ev
from termyard.store.journal import Journal

GRACE_SEC = 1.0
"""For each of the three ways of ending a command: Ctrl-C, killing its job, killing the shell."""
MAX_LINE_BYTES = 4095
"""Linux cuts longer lines, unless the program that reads them has asked for single keys."""
_SETTLE_SEC = 0.04
_BURST_BYTES = (
    32 << 10
)  # About 3 MB/s. The kernel works on each byte of a terminal, so a faster flood takes a core.


@dataclass
class _Command:
    text: str
    seq: int
    delivered: bool
    capture: Capture = field(default_factory=Capture)
    timed_out: bool = False
    interrupted: bool = False
    result: CommandResult | None = None

    @property
    def cut_short(self) -> bool:
        return self.timed_out or self.interrupted


def result_of(it: ev.CommandFinished) -> CommandResult:
    return CommandResult(it.output, it.exit_code, it.timed_out, it.interrupted, it.shell_replaced)


class SandboxTerminal:
    def __init__(
        self,
        sandbox: Sandbox,
        journal: Journal,
        tasks: TaskGroup,
        *,
        command_timeout: float | None,
        on_failure: Callable[[EpisodeError], None],
        hold: Callable[[str], bool] | None = None,
    ) -> None:
        """`hold` sees each command before it runs, and may keep it from running."""
        self.cause: int | None = None
        """The event that the agent's next acts follow from."""
        self.died_in: str | None = None
        """The command that was running when the terminal last closed under us."""
        self._sandbox, self._journal, self._tasks = sandbox, journal, tasks
        self._timeout, self._on_failure, self._hold = command_timeout, on_failure, hold
        self._recorder, self._screen = Recorder(journal), Screen()
        self._nonce = secrets.token_hex(6)
        self._user: str | None = None
        self._shell: Shell | None = None
        self._holders: list[int] = []
        self._command: _Command | None = None
        self._in_use = anyio.Lock(fast_acquire=True)
        self._changed = anyio.Event()
        self._live = self._at_prompt = self._reading = self._typed_into = False
        self._prompts = self._line_bytes = 0

    async def start(self, user: str | None) -> None:
        self._user, self._live = user, True
        await self._start_shell()

    async def stop(self) -> list[str]:
        """Kill the shell and its foreground job. Return the names of the processes that stay up."""
        self._live = False
        if self._command:
            self._command.interrupted = True
            self._finish(None)
        return await shells.kill(self._sandbox, self._shell, "shell", self._holders) if self._shell else []

    def close(self) -> None:
        self._live = False
        self._recorder.close()

    def follow_latest(self) -> None:
        self.cause = self._journal.seq

    def append(self, actor: ev.Actor, event: ev.Event, cause: int | None = None) -> int:
        """Log an event after all the output that came before it."""
        return self._recorder.append(actor, event, cause)

    async def run(self, command: str, *, timeout: float | None = None) -> CommandResult:
        limit = (self._timeout or math.inf) if timeout is None else timeout
        async with self._in_use:
            await self._journal.make_room()
            shell = await self._clear_line(limit)
            if self._holds(command, typed=False):
                return CommandResult("", None, interrupted=True)
            running = self._begin(command, typed=False)
            await shell.write(shell.receive_and_run)
            return await self._result(running, limit)

    async def send(self, keys: str) -> None:
        async with self._in_use:
            await self._journal.make_room()
            self._recorder.append("agent", ev.KeysSent(keys), self.cause)
            batch = b""
            for line in re.findall(rb"[^\r\n\x03\x04]*[\r\n\x03\x04]?", keys.encode(errors="replace")):
                self._line_bytes += len(line)
                if self._line_bytes > MAX_LINE_BYTES:
                    await self._type(batch)
                    batch = b""
                    if not await self._await_prompt(GRACE_SEC):
                        self._line_bytes -= len(line)
                        raise LineTooLong(
                            f"A running program may not be given a line of over {MAX_LINE_BYTES} bytes, so that "
                            "line and the keys after it were not sent. Use shorter lines, or a file."
                        )
                batch += line
                self._line_bytes *= line[-1:] not in (b"\r", b"\n", b"\x03", b"\x04")
            await self._type(batch)

    async def wait(self, seconds: float) -> bool:
        at_prompt = await self._await_prompt(seconds)
        self._recorder.append("terminal", ev.Waited(at_prompt), self.cause)
        return at_prompt

    async def screen(self) -> str:
        await self._journal.make_room()
        text = self._screen.text()
        self._recorder.append("terminal", ev.ScreenRead(text), self.cause)
        return text

    async def interrupt(self) -> None:
        """End the running command, if there is one."""
        if (command := self._command) and not command.cut_short:
            command.interrupted = True
            await self._end(command)

    async def _await_prompt(self, seconds: float) -> bool:
        with anyio.move_on_after(seconds):
            while True:
                await self._until(lambda: self._reading)
                seen = self._prompts
                await anyio.sleep(_SETTLE_SEC)  # Keys that were typed ahead may start another command.
                if self._reading and seen == self._prompts:
                    break
        return self._reading

    async def _type(self, keys: bytes) -> None:
        await self._until(
            lambda: self._shell is not None and self._shell.pid is not None and not self._shell.ended
        )
        if keys and self._shell:
            self._typed_into = True
            self._reading &= not re.search(rb"[\r\n]", keys)
            await self._shell.write(keys)

    async def _clear_line(self, limit: float) -> Shell:
        """Wait for an empty prompt."""
        while True:
            if self._typed_into:
                await self._await_prompt(GRACE_SEC)
            if self._command:
                await self._result(self._command, limit)
            await self._until(lambda: self._at_prompt or self._command is not None)
            await self._until(lambda: self._reading, 0.25)  # With its stderr redirected, it shows no prompt.
            if self._shell and self._at_prompt:
                if not self._typed_into:
                    return self._shell
                self._at_prompt = self._reading = self._typed_into = False
                self._line_bytes = 0
                await self._shell.write(shells.INTERRUPT)
                if not await self._until(lambda: self._at_prompt, 5 * GRACE_SEC):
                    await shells.kill(self._sandbox, self._shell, "shell", self._holders)

    def _holds(self, text: str, *, typed: bool) -> bool:
        if held := bool(self._hold and self._hold(text)):
            self._recorder.append("terminal", ev.CommandHeld(text, typed), self.cause)
        return held

    def _begin(self, text: str, *, typed: bool) -> _Command:
        seq = self._recorder.append("agent", ev.CommandStarted(text, typed), self.cause)
        self._command = _Command(text, seq, delivered=typed)
        self._at_prompt = self._reading = False
        return self._command

    async def _result(self, command: _Command, limit: float) -> CommandResult:
        if not await self._until(lambda: command.result is not None, limit):
            command.timed_out = True
            await self._end(command)
        await self._until(lambda: command.result is not None)
        assert command.result is not None
        return command.result

    async def _end(self, command: _Command) -> None:
        shell = self._shell
        assert shell is not None
        with anyio.move_on_after(GRACE_SEC):  # The terminal may be too full to take a key.
            await shell.write(shells.INTERRUPT)
            await self._until(lambda: command.result is not None)
        if command.result is None:
            await shells.kill(self._sandbox, shell, "job", self._holders)
        if not await self._until(lambda: command.result is not None, GRACE_SEC):
            await shells.kill(self._sandbox, shell, "shell", self._holders)
        if not await self._until(lambda: command.result is not None, GRACE_SEC):
            self._shell_ended(shell, None)

    def _finish(self, exit_code: int | None, *, shell_replaced: bool = False) -> None:
        if command := self._command:
            self._command = None
            finished = ev.CommandFinished(
                None if command.cut_short else exit_code,
                command.capture.text(),
                command.timed_out,
                command.capture.omitted,
                command.interrupted,
                shell_replaced,
            )
            self._recorder.append("terminal", finished, command.seq)
            command.result = result_of(finished)

    async def _start_shell(self) -> None:
        self._at_prompt = self._reading = self._typed_into = False
        self._shell = shell = await shells.start(
            self._sandbox, self._user, self._nonce, gated=bool(self._hold)
        )
        self._tasks.start_soon(self._pump, shell)
        if (
            not await self._until(lambda: shell.ended or self._at_prompt, OWN_TIMEOUT_SEC)
            or shell.pid is None
        ):
            said = plain(shell.last_words.decode(errors="replace")).strip()
            raise SandboxError(
                f"the shell did not start, and the image needs bash and sh: {said or 'no answer'}"
            )

    async def _replace_shell(self) -> None:
        try:
            await self._start_shell()
        except EpisodeError as error:
            self._on_failure(error)

    def _shell_ended(self, shell: Shell, exit_code: int | None) -> None:
        if not shell.ended:
            shell.ended = True
            if self._live and shell.pid is not None:
                self._at_prompt = self._reading = False
                self._finish(exit_code, shell_replaced=True)
                self._recorder.append("terminal", ev.ShellEnded(exit_code))
                self._tasks.start_soon(self._replace_shell)
            self._notify()

    async def _pump(self, shell: Shell) -> None:
        parser, flow = MarkParser(self._nonce), Capture(0, 0)
        try:
            while data := await shell.process.read():
                for item in parser.feed(data):
                    if isinstance(item, bytes):
                        self._show(shell, item)
                    elif not shell.ended:
                        self._on_mark(shell, item)
                flow.add(data)
                await flow.pace(_BURST_BYTES)
            if not shell.ended and self._live:
                self.died_in = self._command.text if self._command else None
                await shells.kill(self._sandbox, shell, "shell", self._holders)
                await require_life(self._sandbox)  # Before the harness pays for another model call.
        except EpisodeError as error:
            self._live = False
            self._on_failure(error)
        finally:
            await shell.process.aclose()
        self._shell_ended(shell, None)

    def _show(self, shell: Shell, data: bytes) -> None:
        command = self._command if shell is self._shell else None
        if shell.pid is None:
            shell.last_words = (shell.last_words + data)[-500:]
        if command and not command.delivered:
            return  # The echo of the engine's own line.
        if command and not command.cut_short:
            command.capture.add(data)
        self._recorder.add(data)
        self._screen.add(data)

    def _on_mark(self, shell: Shell, mark: Mark) -> None:
        command = self._command
        receiving = command is not None and not command.delivered and not command.cut_short
        match mark.kind:
            case "hello" if pids := re.fullmatch(rb"(\d+) (\d+)", mark.payload):
                shell.pid = int(pids[1])
                self._holders.append(int(pids[2]))
            case "send" if command and receiving:
                self._recorder.add(
                    echo := command.text.replace("\n", "\r\n").encode(errors="replace") + b"\r\n"
                )
                self._screen.add(echo)
                command.delivered = True
                self._tasks.start_soon(shell.write, shells.escape(command.text) + shells.END_OF_ANSWER)
            case "typed":
                self._on_typed(shell, None if command else shells.typed_text(mark.payload))
            case "ahead" if mark.payload:
                self._tasks.start_soon(shell.write, mark.payload.replace(b"\r\n", b"\n"))
            case "done" | "ready" if not receiving:
                self._finish(mark.number)
                self._at_prompt, self._reading = True, mark.kind == "ready"
                self._prompts += 1
            case "exit":
                self._shell_ended(shell, mark.number)
        self._notify()

    def _on_typed(self, shell: Shell, text: str | None) -> None:
        """The text is None for the engine's own line."""
        held = text is not None and self._holds(text, typed=True)
        if text is not None and not held:
            self._begin(text, typed=True)
        if self._hold:
            self._tasks.start_soon(shell.write, shells.INTERRUPT if held else shells.END_OF_ANSWER)

    def _notify(self) -> None:
        self._changed.set()
        self._changed = anyio.Event()

    async def _until(self, condition: Callable[[], bool], seconds: float = math.inf) -> bool:
        if not condition():
            with anyio.move_on_after(seconds):
                while not condition():
                    await self._changed.wait()
        return condition()
