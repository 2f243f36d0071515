"""The agent actor: a harness, driven turn by turn until it is done or a limit is reached."""

import inspect
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import anyio

from termyard.engine.episode.context import AgentContext
from termyard.engine.episode.user import User
from termyard.engine.errors import ContextOverflow, EpisodeError, GaveUp, Interrupted, Refused, RunStopped
from termyard.engine.harness import Harness
from termyard.engine.terminal.terminal import SandboxTerminal
from termyard.store.collab import TurnInterrupted
from termyard.store.errors import LogError, TermyardError, first_error
from termyard.store.events import AgentReplied, EndReason

START_SEC = 360
STOP_SEC = 10


class Agent:
    def __init__(self, make: Callable[[], Harness], context: AgentContext, terminal: SandboxTerminal) -> None:
        self.context = context
        self._make, self._terminal = make, terminal
        self._harness: Harness | None = None

    async def work(self, user: User, seconds: float | None) -> tuple[EndReason, str]:
        """Take turns with the user for as long as it speaks. Return why the work ended."""
        harness, allowance = self._harness or await self._start(), self.context.allowance
        self.context.user = user
        try:
            with allowance.working(seconds):
                while True:
                    with allowance.unclocked():
                        said = await user.speak()
                    if said is None:
                        break
                    await self._turn(harness, *said)
        except ContextOverflow as error:
            return "context_overflow", str(error)
        except GaveUp as error:
            return "refusal" if isinstance(error, Refused) else "gave_up", str(error)
        return allowance.reached or ("completed", "")

    async def stop(self) -> None:
        """The work is done by now, so a harness that fails to stop does not void it."""
        harness, self._harness = self._harness, None
        with anyio.move_on_after(STOP_SEC, shield=True), suppress(TermyardError), _harness_errors():
            await self._call_optional(harness, "stop")

    async def _turn(self, harness: Harness, said: int, message: str) -> None:
        self._terminal.cause = said
        try:
            with _harness_errors():
                reply = await harness.turn(message, self.context)
        except Interrupted:
            self._terminal.append("agent", TurnInterrupted(), said)
        else:
            self._terminal.append("agent", AgentReplied("" if reply is None else str(reply)), said)

    async def _start(self) -> Harness:
        allowance = self.context.allowance
        with allowance.working(START_SEC), _harness_errors():
            self._harness = self._make()
            await self._call_optional(self._harness, "start")
        if allowance.reached or self._harness is None:
            raise EpisodeError("harness", f"the harness did not start within its limits ({START_SEC} s)")
        return self._harness

    async def _call_optional(self, harness: Harness | None, name: str) -> None:
        if method := getattr(harness, name, None):
            result = method(self.context) if inspect.signature(method).parameters else method()
            if inspect.isawaitable(result):
                await result


@contextmanager
def _harness_errors() -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as raised:
        error = first_error(raised)
        if isinstance(error, EpisodeError | RunStopped | LogError | ContextOverflow | GaveUp | Interrupted):
            raise error from None
        trace = "".join(traceback.format_exception(error, limit=-3)[1:-1])
        raise EpisodeError("harness", f"{type(error).__name__}: {error}\n{trace}".strip()) from error
