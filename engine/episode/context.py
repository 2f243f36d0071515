"""What a harness holds: the terminal and the model, behind the episode's limits and the user's interruptions."""

from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any

import anyio.lowlevel

from termyard.engine.episode.allowance import Allowance
from termyard.engine.episode.user import User
from termyard.engine.errors import EpisodeError, Interrupted, RunStopped
from termyard.engine.harness import CommandResult, Model, Reply, TaskInfo, Terminal
from termyard.store.events import Message, Tool


class AgentContext:
    def __init__(
        self,
        terminal: Terminal,
        model: Model | None,
        task: TaskInfo,
        allowance: Allowance,
        on_reply: Callable[[], None],
    ) -> None:
        self.task = task
        self.terminal = _Terminal(self, terminal, counts_steps=model is None)
        self.allowance = allowance
        self.user: User | None = None
        self._model = model and _Model(self, model, on_reply)

    @property
    def model(self) -> Model:
        if self._model is None:
            raise EpisodeError(
                "harness", "the harness asked for a model, and the run has none. Add one with -m."
            )
        return self._model

    @asynccontextmanager
    async def acting(self) -> AsyncIterator[None]:
        """A failure on our side ends the episode as an error, even if the harness would catch it and go on."""
        await anyio.lowlevel.checkpoint()
        try:
            if self.user:
                with self.allowance.unclocked():
                    await self.user.settle()
                if self.user.interrupting:
                    raise Interrupted("the user has spoken")
            yield
        except (EpisodeError, RunStopped) as error:
            self.allowance.fail(error)
            await anyio.lowlevel.checkpoint()
            raise


class _Terminal:
    def __init__(self, context: AgentContext, terminal: Terminal, *, counts_steps: bool) -> None:
        self._context, self._terminal, self._counts_steps = context, terminal, counts_steps

    async def run(self, command: str, *, timeout: float | None = None) -> CommandResult:
        async with self._context.acting():
            await self._step(command)
            if "\0" in command:
                return CommandResult("A command cannot hold a NUL character, so this one was not run.\n", 2)
            return await self._terminal.run(command, timeout=timeout)

    async def send(self, keys: str) -> None:
        async with self._context.acting():
            await self._step(keys)
            await self._terminal.send(keys)

    async def wait(self, seconds: float) -> bool:
        async with self._context.acting():
            return await self._terminal.wait(seconds)

    async def screen(self) -> str:
        async with self._context.acting():
            return await self._terminal.screen()

    async def _step(self, text: object) -> None:
        if not isinstance(text, str):
            raise TypeError(f"the terminal takes a string, not {type(text).__name__}")
        if self._counts_steps:
            await self._context.allowance.step()


class _Model:
    def __init__(self, context: AgentContext, model: Model, on_reply: Callable[[], None]) -> None:
        self.name = model.name
        self._context, self._model, self._on_reply = context, model, on_reply

    @property
    def context_window(self) -> int | None:
        return self._model.context_window

    async def complete(
        self,
        messages: str | Sequence[Message],
        *,
        tools: Sequence[Tool] = (),
        options: Mapping[str, Any] | None = None,
    ) -> Reply:
        async with self._context.acting():
            reply = await self._model.complete(messages, tools=tools, options=options)
            self._on_reply()
            await (
                anyio.lowlevel.checkpoint_if_cancelled()
            )  # One that came too late is paid for, and not used.
            return reply
