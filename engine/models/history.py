"""Requests to events and back. An event holds only what is new, so the log grows linearly."""

from copy import copy

from termyard.engine.models.provider import Request
from termyard.store.events import Message, ModelReplied, ModelRequested, ModelRole, Tool

_OPEN_THREADS = 64


class History:
    """One role's latest request, with its reply once that has come."""

    def __init__(self) -> None:
        self.messages: tuple[Message, ...] = ()
        self._tools: tuple[Tool, ...] | None = None
        self._seq: int | None = None

    def shorten(self, role: ModelRole, request: Request) -> ModelRequested:
        kept = 0
        for old, new in zip(self.messages, request.messages, strict=False):
            if old is not new and old != new:
                break
            kept += 1
        tools = None if request.tools == self._tools else request.tools
        return ModelRequested(
            role, request.model, kept, request.messages[kept:], tools, request.options or None
        )

    def requested(self, seq: int, event: ModelRequested) -> Request:
        self.messages = self.messages[: event.kept] + event.messages
        self._tools = self._tools if event.tools is None else event.tools
        self._seq = seq
        return Request(event.model, self.messages, self._tools or (), event.options or {})

    def replied(self, cause: int | None, event: ModelReplied) -> None:
        if cause == self._seq:  # Where calls overlap, the reply to an earlier one is no part of the latest.
            self.messages += (event.message,)


class Threads:
    """One role's conversations, where they interleave. A request's cause is the earlier one that it extends."""

    def __init__(self) -> None:
        self._histories: dict[int, History] = {}

    def shorten(self, role: ModelRole, request: Request) -> tuple[ModelRequested, int | None]:
        """The shortest event, and its cause."""
        options = (
            (history.shorten(role, request), seq) for seq, history in reversed(self._histories.items())
        )
        best = max(options, key=lambda option: (option[0].kept, option[0].tools is None), default=None)
        return best or (History().shorten(role, request), None)

    def requested(self, seq: int, event: ModelRequested, cause: int | None) -> Request:
        """Without a cause, a request extends the one before it."""
        base = next(reversed(self._histories), None) if cause is None else cause
        self._histories[seq] = History() if base is None else copy(self._histories[base])
        return self._histories[seq].requested(seq, event)

    def replied(self, cause: int | None, event: ModelReplied) -> None:
        if cause in self._histories:
            self._histories[cause].replied(cause, event)

    def prune(self, event: ModelRequested, cause: int | None) -> None:
        """For a writer, after `requested`: forget the request that this one has outgrown, and idle conversations."""
        if (
            cause is not None
            and event.tools is None
            and event.kept >= len(self._histories[cause].messages) - 1
        ):
            del self._histories[cause]
        if len(self._histories) > _OPEN_THREADS:
            del self._histories[next(iter(self._histories))]
