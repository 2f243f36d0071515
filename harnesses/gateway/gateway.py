"""One episode's model endpoint, on a Unix socket. It holds the real key, and meters and logs every call."""

import secrets
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Protocol, Self

from termyard.engine.errors import EpisodeError, RunStopped
from termyard.engine.harness import Reply
from termyard.engine.models.provider import Request
from termyard.engine.models.recorded import Line, Meter
from termyard.store.events import ModelFailed, ModelReplied
from termyard.store.journal import Journal

Recorded = Callable[[], Awaitable[ModelReplied | ModelFailed | None]]
"""The next recorded outcome, unmasked, or None to go on live. The gateway counts the step and logs the call.
Charging the recorded cost, and reaching a limit where the recording ends, are up to this function."""

OnRequest = Callable[[Request], Awaitable[None]]
"""Sees each whole request before it is logged or a limit refuses it. A result is a message of the role `tool`,
with the id that its call had in the reply, on every wire. Side calls come here too."""

OnReply = Callable[[Request, Reply], Awaitable[Mapping[str, str] | None]]
"""Sees each reply, live or recorded, once it is logged and before the CLI does. It may wait, and may return new
arguments by call id: JSON, or the bare input of a custom tool such as Codex's `exec`. If it raises `Interrupted`,
the CLI gets an error in place of the reply. It is cancelled if the CLI hangs up."""


class Limits(Meter, Protocol):
    """As `Allowance` has them. While `reached` or `failure` is set, every call is refused."""

    @property
    def reached(self) -> object: ...

    @property
    def failure(self) -> object: ...

    async def step(self) -> None: ...

    def fail(self, error: EpisodeError | RunStopped) -> None:
        """Hears of a provider's failure, a spent budget, and what a hook raised."""


class Gateway:
    """Listens inside `async with`, which may be entered and left in different tasks.

    The CLI's base URL is the relay's address, with `/v1` added for the two OpenAI formats. Its key is `token`,
    and its model `line.route.model`. `line` comes from `Models.line(name)`, and is None where only recorded
    replies are served. `overflowed` says whether the latest call was too long for the model.
    """

    def __init__(
        self,
        socket: Path,
        line: Line | None,
        journal: Journal,
        limits: Limits,
        *,
        recorded: Recorded | None = None,
        on_request: OnRequest | None = None,
        on_reply: OnReply | None = None,
    ) -> None:
        self.token = f"termyard-{secrets.token_hex(16)}"
        self.overflowed = False

    async def __aenter__(self) -> Self:
        raise NotImplementedError

    async def __aexit__(self, *_: object) -> None:
        raise NotImplementedError
