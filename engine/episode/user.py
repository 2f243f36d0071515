"""The user actor, as the episode sees it."""

from typing import Protocol

from termyard.store.events import UserSaid
from termyard.store.journal import Journal


class User(Protocol):
    @property
    def interrupting(self) -> bool:
        """Whether it wants to speak now, before the agent's turn ends. Its next `speak` settles that."""

    def holds(self, command: str) -> bool:
        """Whether this command must not run. If so, it is now `interrupting`."""

    async def settle(self) -> None:
        """Called before each of the agent's acts. Returns once `interrupting` reflects all that happened."""

    async def speak(self) -> tuple[int, str] | None:
        """Log the next message, and return its sequence number and text. None ends the conversation."""

    async def leave(self) -> None:
        """Called once the agent is stopped and the final state is taken, before the tests."""


class Instructor:
    """The user of exec mode: it gives the whole instruction, and is gone."""

    interrupting = False

    def __init__(self, instruction: str, journal: Journal) -> None:
        self.unsaid = [instruction]
        self._journal = journal

    def holds(self, command: str) -> bool:
        return False

    async def settle(self) -> None:
        pass

    async def speak(self) -> tuple[int, str] | None:
        if not self.unsaid:
            return None
        text = self.unsaid.pop()
        return self._journal.append("user", UserSaid(text)), text

    async def leave(self) -> None:
        pass
