"""A judge that is asked each question once: its answers are kept in the log, and found again by a hash."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import Struct

from termyard.engine.errors import ContextOverflow, EpisodeError
from termyard.store.codec import content_hash
from termyard.store.errors import InputError, TermyardError
from termyard.store.events import Message, Tool
from termyard.store.journal import Journal
from termyard.store.scoring import JudgeAnswered, JudgingStarted

if TYPE_CHECKING:
    from termyard.engine.harness import Model

Connect = Callable[[], Awaitable[tuple["Model", Journal]]]
"""Gives the judge's model, and the new journal to which it logs."""


class JudgeSettings(Struct, frozen=True):
    model: str
    votes: int = 1
    options: dict[str, Any] = {}
    """What the endpoints file adds to each request."""


class NoAnswer(TermyardError):
    """The provider failed, or the answer is not in the log and no model may be called."""


class JudgeUnavailable(InputError):
    """No episode can be judged until the user mends something."""


class Judge:
    """For one episode. Without `connect`, it gives recorded answers only."""

    def __init__(
        self,
        episode: str,
        settings: JudgeSettings,
        recorded: Iterable[JudgeAnswered],
        connect: Connect | None,
        *,
        needs_account: bool = False,
    ) -> None:
        """With `needs_account`, a bad key or model name raises `JudgeUnavailable` instead of `NoAnswer`."""
        self.settings = settings
        self.missing = 0
        self.calls = 0
        self._episode, self._connect, self._needs_account = episode, connect, needs_account
        self._answers: dict[str, JudgeAnswered] = {}
        self._line: tuple[Model, Journal] | None = None
        for answer in recorded:
            if self._wanted(answer.hash):
                self._answers[answer.hash] = answer

    async def ask(self, messages: Sequence[Message], tool: Tool, vote: int = 0) -> str:
        """The arguments with which the judge called the tool, or else its text.

        Raises `NoAnswer`, or `ContextOverflow` if the messages do not fit.
        """
        question = (self.settings.model, self.settings.options, messages, tool, vote)
        digest = content_hash(msgspec.json.encode(question, order="deterministic"))
        if self._connect and self._wanted(digest):
            self._answers[digest] = await self._call(self._connect, digest, messages, tool)
        match self._answers.get(digest):
            case JudgeAnswered(outcome="reply", text=text):
                return text
            case JudgeAnswered(outcome="overflow", text=text):
                raise ContextOverflow(text)
            case JudgeAnswered(text=text):
                self.missing += 1
                raise NoAnswer(f"the judge could not be reached ({text})")
        self.missing += 1
        raise NoAnswer(f"the log holds no reply of {self.settings.model} to this prompt")

    def _wanted(self, digest: str) -> bool:
        return digest not in self._answers or self._answers[digest].outcome == "failure"

    async def _call(
        self, connect: Connect, digest: str, messages: Sequence[Message], tool: Tool
    ) -> JudgeAnswered:
        if self._line is None:
            self._line = await connect()
            self._line[1].append("scorer", JudgingStarted(self._episode))
        model, journal = self._line
        self.calls += 1
        try:
            said = (await model.complete(messages, tools=[tool])).message
            text = said.tool_calls[0].arguments if said.tool_calls else said.content
            answer = JudgeAnswered(digest, "reply", text)
        except ContextOverflow as error:
            answer = JudgeAnswered(digest, "overflow", str(error))
        except EpisodeError as error:
            if self._needs_account and error.kind == "provider_account":
                raise JudgeUnavailable(str(error)) from None
            answer = JudgeAnswered(digest, "failure", str(error))
        journal.append("scorer", answer)
        return journal.secrets.mask_event(answer)  # As a later reader of the log will find it.
