"""What a harness holds: the terminal and the model, behind the episode's limits."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any

import anyio.lowlevel

from termyard.engine.episode.allowance import Allowance
from termyard.engine.errors import EpisodeError, RunStopped
from termyard.engine.harness import CommandResult, Model, Reply, TaskInfo
from termyard.engine.terminal.terminal import SandboxTerminal
from termyard.store.events import Message, Tool
from termyard.store.journal import Journal


class AgentContext:
    def __init__(
        self,
        terminal: SandboxTerminal,
        model: Model | None,
        task: TaskInfo,
        allowance: Allowance,
        journal: Journal,
    ) -> None:
        self.task = task
        self.terminal = _Terminal(self, terminal, counts_steps=model is None)
        self.allowance = allowance
        self._model = model and _Model(self, model, terminal, journal)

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
            yield
        except (EpisodeError, RunStopped) as error:
            self.allowance.fail(error)
            await anyio.lowlevel.checkpoint()
            raise


class _Terminal:
    def __init__(self, context: AgentContext, terminal: SandboxTerminal, *, counts_steps: bool) -> None:
        self._context, self._terminal, self._counts_steps = context, terminal, counts_steps

    async def run(self, command: str, *, timeout: float | None = None) -> CommandResult:
        async with self._context.acting():
            await self._step(command)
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
    def __init__(
        self, context: AgentContext, model: Model, terminal: SandboxTerminal, journal: Journal
    ) -> None:
        self.name, self.context_window = model.name, model.context_window
        self._context, self._model, self._terminal, self._journal = context, model, terminal, journal

    async def complete(
        self,
        messages: str | Sequence[Message],
        *,
        tools: Sequence[Tool] = (),
        options: Mapping[str, Any] | None = None,
    ) -> Reply:
        async with self._context.acting():
            reply = await self._model.complete(messages, tools=tools, options=options)
            self._terminal.cause = self._journal.seq
            return reply
