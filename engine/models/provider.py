"""What stands behind a model's name: one attempt at one request. Retries, prices and the log lie above it."""

from typing import Any, Protocol

from msgspec import Struct

from termyard.engine.harness import Reply
from termyard.store.events import Message, Tool


class Request(Struct, frozen=True):
    model: str
    messages: tuple[Message, ...]
    tools: tuple[Tool, ...]
    options: dict[str, Any]


class Provider(Protocol):
    async def complete(self, request: Request) -> Reply:
        """Try once, or raise `faults.Fault`. The reply's cost is None, and its tokens are 0 if unreported."""

    async def aclose(self) -> None: ...
