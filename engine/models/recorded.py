"""A model as one role of one episode sees it: every call is metered, retried and logged."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, Protocol

import anyio
from msgspec.structs import replace

from termyard.engine.errors import ContextOverflow, EpisodeError
from termyard.engine.harness import Reply
from termyard.engine.models.endpoints import Route
from termyard.engine.models.faults import Fault
from termyard.engine.models.gate import Gate
from termyard.engine.models.history import History
from termyard.engine.models.prices import Tariff
from termyard.engine.models.provider import Provider, Request
from termyard.engine.models.retries import Retries
from termyard.store.events import (
    Actor,
    Message,
    ModelFailed,
    ModelReplied,
    ModelRetried,
    ModelRole,
    Tool,
    Usage,
)
from termyard.store.journal import Journal

CALLERS: dict[ModelRole, Actor] = {"agent": "agent", "user": "user", "judge": "scorer", "forge": "engine"}
_PROBLEM_CHARS = 600


class Meter(Protocol):
    """The caller's limits and clock."""

    async def before_call(self) -> None:
        """Once for each call, before anything is logged. It may cancel the caller."""

    def check_budget(self) -> None:
        """Before each attempt, once it has its slot. What it raises reaches the caller."""

    def spend(self, usage: Usage) -> None: ...

    def unclocked(self) -> AbstractContextManager[None]:
        """Time spent inside is not the caller's."""

    def attempting(self) -> AbstractContextManager[None]:
        """Around each attempt. Its time is the caller's only if it succeeds."""


@dataclass(frozen=True)
class Line:
    """What all callers of one model share."""

    route: Route
    provider: Provider
    gate: Gate
    tariff: Tariff
    key: str | None = field(default=None, repr=False)


Attempt = Callable[[], Awaitable[Reply]]
"""Tries once, as `Provider.complete` does."""


class RecordedModel:
    def __init__(self, line: Line, role: ModelRole, journal: Journal, meter: Meter) -> None:
        self.name = line.route.name
        self.context_window = line.tariff.context_window
        self._line = line
        self._role: ModelRole = role
        self._journal = journal
        self._meter = meter
        self._history = History()

    async def complete(
        self,
        messages: str | Sequence[Message],
        *,
        tools: Sequence[Tool] = (),
        options: Mapping[str, Any] | None = None,
    ) -> Reply:
        asked = Request(self.name, as_conversation(messages), tuple(tools), dict(options or {}))
        await self._meter.before_call()
        with self._meter.unclocked():
            await self._journal.make_room()
        requested = self._history.shorten(self._role, asked)
        seq = self._journal.append(CALLERS[self._role], requested)
        self._history.requested(seq, requested)

        route = self._line.route
        request = replace(asked, model=route.model, options=route.options | asked.options)
        replied = await self.answer(seq, partial(self._line.provider.complete, request))
        self._history.replied(seq, replied)
        return Reply(replied.message, replied.stop_reason, replied.usage)

    async def answer(self, seq: int, attempt: Attempt) -> ModelReplied:
        """Get, log and pay for the reply to the request that was logged as `seq`."""
        reply, seconds = await self._persist(attempt, seq)
        usage = replace(reply.usage, cost_usd=self._line.tariff.cost(reply.usage))
        replied = ModelReplied(self._role, self.name, reply.message, reply.stop_reason, usage, seconds)
        self._journal.append("model", replied, seq)
        self._meter.spend(usage)
        return replied

    async def _persist(self, attempt: Attempt, cause: int) -> tuple[Reply, float]:
        gate = self._line.gate
        retries = Retries(self._line.route.max_retries, gate.successes)
        while True:
            try:
                return await self._attempt(attempt)
            except Fault as fault:
                # Masked before it is cut, and here, because the error is also printed.
                problem = self._journal.secrets.mask_text(str(fault))[:_PROBLEM_CHARS]
                wait = retries.wait_after(fault, gate.successes)
                if wait is None:
                    raise self._fail(fault, problem, retries.taken + 1, cause) from None
            self._journal.append("model", ModelRetried(self._role, problem, round(wait, 3)), cause)
            with self._meter.unclocked():
                await anyio.sleep(wait)

    async def _attempt(self, attempt: Attempt) -> tuple[Reply, float]:
        gate, limit = self._line.gate, self._line.route.timeout_sec
        with self._meter.unclocked():
            ticket = await gate.enter()
        started = anyio.current_time()
        try:
            self._meter.check_budget()
            with self._meter.attempting():
                with anyio.move_on_after(limit):
                    reply = await attempt()
                    gate.succeeded()
                    return reply, round(anyio.current_time() - started, 3)
                raise Fault("transient", f"no reply came within {limit:g} s")
        except Fault as fault:
            if fault.kind == "throttled":
                gate.throttled(ticket)
            raise
        finally:
            gate.leave()

    def _fail(self, fault: Fault, problem: str, attempts: int, cause: int) -> Exception:
        if fault.kind == "overflow":
            self._journal.append("model", ModelFailed(self._role, "context_overflow", problem), cause)
            return ContextOverflow(f"{self.name}: {problem}")
        kind, mend = _verdict(fault, self._line.route, attempts)
        self._journal.append("model", ModelFailed(self._role, kind, problem), cause)
        return EpisodeError(kind, f"{self.name}: {problem.rstrip('.')}. {mend}")


def as_conversation(messages: str | Sequence[Message]) -> tuple[Message, ...]:
    conversation = (Message("user", messages),) if isinstance(messages, str) else tuple(messages)
    if not conversation or not all(isinstance(message, Message) for message in conversation):
        raise TypeError("complete() takes a string, or a sequence of one or more Message objects.")
    return conversation


def _verdict(
    fault: Fault, route: Route, attempts: int
) -> tuple[Literal["provider", "provider_account", "provider_request"], str]:
    match fault.kind:
        case "key" if route.key_variable:
            return "provider_account", f"Set {route.key_variable} to a key that may use this model."
        case "key":
            return "provider_account", "Give the endpoint a key_variable in the endpoints file."
        case "credit":
            return "provider_account", "Add credit to the account or raise its quota, then resume the run."
        case "model":
            return "provider_account", f"Check the name {route.model!r}, and the endpoint's base URL."
        case "request":
            return "provider_request", "Check the request's options, and that the model can use tools."
        case "unreachable":
            return "provider", f"Gave up after attempt {attempts}. Check the base URL and the network."
    return "provider", f"Gave up after attempt {attempts}."
