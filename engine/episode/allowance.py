"""The limits on an agent's time, steps and spending."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import anyio
import anyio.lowlevel

from termyard.engine.errors import EpisodeError, RunStopped
from termyard.store.events import EndReason, Usage


class Budget:
    """A sum to spend. A call of unknown cost uses all of it, since nothing else would keep the limit."""

    def __init__(self, limit: float | None, spent: float | None = 0.0) -> None:
        self.limit = limit
        self.spent = spent

    def spend(self, cost: float | None) -> None:
        self.spent = None if cost is None or self.spent is None else self.spent + cost

    @property
    def exhausted(self) -> bool:
        return self.limit is not None and (self.spent is None or self.spent >= self.limit)

    def __str__(self) -> str:
        if self.spent is None:
            return f"a reply's cost is unknown, so the limit of ${self.limit:g} cannot be kept"
        return f"${self.spent:.4f} was spent, and the limit is ${self.limit:g}"


class Allowance:
    """It ends the agent's work by cancellation, which no `except Exception` in a harness can swallow."""

    def __init__(self, max_steps: int | None, own: Budget, run: Budget) -> None:
        self.failure: EpisodeError | RunStopped | None = None
        self.reached: tuple[EndReason, str] | None = None
        self._max_steps, self._own, self._run = max_steps, own, run
        self._steps = self._pauses = self._calls = 0
        self._due = math.inf
        self._paused_at = 0.0
        self._scope = anyio.CancelScope()

    @contextmanager
    def working(self, seconds: float | None) -> Iterator[None]:
        """The time in which the agent may act. Raises what failed on our side meanwhile."""
        self.reached = None
        self._paused_at = now = anyio.current_time()
        self._due = math.inf if seconds is None else now + seconds
        with anyio.CancelScope() as self._scope:
            self._set_alarm()
            if self.failure is None:
                yield
            else:
                raise self.failure
        if self.failure:
            raise self.failure
        if self._scope.cancelled_caught and not self.reached:
            self.reached = "time_limit", f"the limit is {seconds:g} s"

    def fail(self, error: EpisodeError | RunStopped) -> None:
        self.failure = self.failure or error
        self._scope.cancel()

    async def step(self) -> None:
        if self._max_steps is not None and self._steps >= self._max_steps:
            self.reach("step_limit", f"the limit is {self._max_steps} steps")
        await anyio.lowlevel.checkpoint_if_cancelled()
        self._steps += 1

    async def before_call(self) -> None:
        if self._own.exhausted and self._own.spent is None:
            raise EpisodeError("provider_request", f"{self._own}. Drop --max-episode-cost for this server.")
        if self._own.exhausted:
            self.reach("cost_limit", str(self._own))
        await self.step()
        self.check_budget()

    def check_budget(self) -> None:
        if self._run.exhausted:
            raise RunStopped(f"the run's budget is used up: {self._run}")

    def spend(self, usage: Usage) -> None:
        self._own.spend(usage.cost_usd)
        self._run.spend(usage.cost_usd)

    def charge_recorded(self, usage: Usage, seconds: float) -> None:
        """A replayed call costs the run nothing, and still counts against the episode's own limits."""
        self._own.spend(usage.cost_usd)
        self.refund(-seconds)

    @contextmanager
    def unclocked(self) -> Iterator[None]:
        if not self._pauses:
            self._paused_at = anyio.current_time()
        self._pauses += 1
        self._set_alarm()
        try:
            yield
        finally:
            self._pauses -= 1
            if not self._pauses:
                self.refund(anyio.current_time() - self._paused_at)

    @contextmanager
    def attempting(self) -> Iterator[None]:
        """The limit waits for the attempt, since only its end tells a slow model from a provider that has stalled."""
        began = anyio.current_time()
        in_time = (self._paused_at if self._pauses else began) < self._due
        self._calls += in_time
        self._set_alarm()
        try:
            yield
        except Exception:
            self._due += anyio.current_time() - began
            raise
        finally:
            self._calls -= in_time
            self._set_alarm()

    def refund(self, seconds: float) -> None:
        self._due += seconds
        self._set_alarm()

    def _set_alarm(self) -> None:
        self._scope.deadline = math.inf if self._pauses or self._calls else self._due

    def reach(self, reason: EndReason, detail: str) -> None:
        self.reached = self.reached or (reason, detail)
        self._scope.cancel()
