"""What a script is asked, and what it can answer, in no wire format."""

from collections.abc import Awaitable, Callable
from typing import Any, Literal

from msgspec import Struct

from termyard.store.events import Message, Tool, Usage


class Request(Struct, frozen=True):
    wire: str
    model: str
    messages: tuple[Message, ...]
    tools: tuple[Tool, ...]
    body: dict[str, Any]
    """The JSON as it was sent."""
    key: str
    headers: dict[str, str] = {}
    """By their names in lower case."""

    @property
    def turn(self) -> int:
        """How many replies this conversation has had."""
        return sum(message.role == "assistant" for message in self.messages)


class Call(Struct, frozen=True):
    name: str
    arguments: dict[str, Any] | str
    """A string is sent as it is, where the wire format can carry malformed JSON."""


class Answer(Struct, frozen=True):
    text: str = ""
    calls: tuple[Call, ...] = ()
    thinking: str = ""
    """Sent as signed reasoning, which must come back with the calls."""
    stop: Literal["length", "refusal"] | None = None
    usage: Usage | None = None
    """The tokens to report. By default, one for every four bytes."""
    delay: float = 0.0


class Fault(Struct, frozen=True):
    """Any HTTP response, sent as it is."""

    status: int
    body: dict[str, Any] | str = ""
    headers: dict[str, str] = {}


Step = Answer | Call | str
Respond = Callable[[Request], Step | Fault | Awaitable[Step | Fault]]


def play(*steps: Step) -> Callable[[Request], Step]:
    """Give every conversation these steps in order, then "Done." from there on."""
    return lambda request: steps[request.turn] if request.turn < len(steps) else "Done."
