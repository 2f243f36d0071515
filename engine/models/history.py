"""Requests to events and back. An event holds only what is new, so the log grows linearly."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from termyard.engine.models.provider import Request
from termyard.store.events import Message, ModelReplied, ModelRequested, ModelRole, Record, Tool


class History:
    """One role's latest request, with its reply once that has come."""

    def __init__(self) -> None:
        self._messages: tuple[Message, ...] = ()
        self._tools: tuple[Tool, ...] | None = None
        self._seq: int | None = None

    def shorten(self, role: ModelRole, request: Request) -> ModelRequested:
        kept = 0
        for old, new in zip(self._messages, request.messages, strict=False):
            if old is not new and old != new:
                break
            kept += 1
        tools = None if request.tools == self._tools else request.tools
        return ModelRequested(
            role, request.model, kept, request.messages[kept:], tools, request.options or None
        )

    def requested(self, seq: int, event: ModelRequested) -> Request:
        self._messages = self._messages[: event.kept] + event.messages
        self._tools = self._tools if event.tools is None else event.tools
        self._seq = seq
        return Request(event.model, self._messages, self._tools or (), event.options or {})

    def replied(self, cause: int | None, event: ModelReplied) -> None:
        if cause == self._seq:  # Where calls overlap, the reply to an earlier one is no part of the latest.
            self._messages += (event.message,)


def full_requests(records: Iterable[Record]) -> Iterator[tuple[Record, Request]]:
    """Each `model.requested` record of one stream, with the whole request that it stands for."""
    histories: defaultdict[ModelRole, History] = defaultdict(History)
    for record in records:
        match record.event:
            case ModelRequested() as event:
                yield record, histories[event.role].requested(record.seq, event)
            case ModelReplied() as event:
                histories[event.role].replied(record.cause, event)
