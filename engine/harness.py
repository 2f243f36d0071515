"""What a harness is, and what the engine gives it."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Protocol

from msgspec import Struct

from termyard.engine.models.endpoints import Wire
from termyard.engine.tasks.model import McpServer, Solution
from termyard.store.events import Message, StopReason, Tool, Usage


class CommandResult(Struct, frozen=True):
    output: str
    """Both streams as plain text. The middle of a very long one is replaced by a line that says so."""
    exit_code: int | None
    """None if the command timed out or was interrupted."""
    timed_out: bool = False
    interrupted: bool = False
    shell_replaced: bool = False
    """The shell ended, so the next command starts in a new one, without its directory and variables."""


class Terminal(Protocol):
    async def run(self, command: str, *, timeout: float | None = None) -> CommandResult:
        """Run a command in the persistent shell, and return at the moment it ends.

        `timeout` replaces the run's limit for one command; `math.inf` leaves only the agent's own limit.
        """

    async def send(self, keys: str) -> None:
        """Type these characters exactly. Raises `LineTooLong` rather than lose some."""

    async def wait(self, seconds: float) -> bool:
        """Wait at most that long for the shell to be back at its prompt, and say whether it is."""

    async def screen(self) -> str:
        """What a person would see now."""


class Reply(Struct, frozen=True):
    message: Message
    stop_reason: StopReason
    usage: Usage

    @property
    def text(self) -> str:
        return self.message.content


class Model(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def context_window(self) -> int | None:
        """In tokens, if known."""

    async def complete(
        self,
        messages: str | Sequence[Message],
        *,
        tools: Sequence[Tool] = (),
        options: Mapping[str, Any] | None = None,
    ) -> Reply:
        """Ask the model. A string is one user message. `options` go into the provider's request as they are.

        Raises `ContextOverflow` if the messages do not fit. Retries, limits and the log are the engine's job.
        """


class TaskInfo(Struct, frozen=True):
    """What an agent may know about its task."""

    name: str
    mcp_servers: tuple[McpServer, ...] = ()
    skills_dir: str | None = None
    solution: Solution | None = None
    """The current step's, with its files in place. Only for a harness whose capabilities ask for it."""


class Context(Protocol):
    @property
    def terminal(self) -> Terminal: ...

    @property
    def model(self) -> Model: ...

    @property
    def task(self) -> TaskInfo: ...


class Capabilities(Struct, frozen=True, kw_only=True):
    """A harness's optional `capabilities` attribute. They are checked before anything starts."""

    model: Literal["required", "optional", "unused"] = "optional"
    solution: bool = False
    wires: tuple[Wire, ...] = ()
    """The wire formats that it speaks, if it calls the model with a client of its own."""
    commands: bool = True
    """Its commands are logged, and one can be held back or ended."""
    live_output: bool = True
    """A command's output is seen while it runs."""
    memory: bool = True
    """It keeps its own conversation from one turn to the next."""


class Harness(Protocol):
    """One instance per episode. It may also have `async start(context)`, `async stop()` and `capabilities`.

    A limit or an interruption can end `turn` at any await, and `turn` may then be called again.
    """

    async def turn(self, message: str, context: Context) -> str | None:
        """Work on the user's message, and return the reply."""
