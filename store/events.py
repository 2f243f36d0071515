"""Everything that can happen, as frozen data.

A tag is the event's stored name and never changes. A new field needs a default. Any other change raises the
class's `version` and adds a step to `codec.UPCASTS`.
"""

import os
from typing import Any, ClassVar, Literal

from msgspec import Struct, to_builtins

PASS = 1.0
"""The lowest reward that counts as a pass."""

Actor = Literal["engine", "user", "agent", "model", "terminal", "verifier", "scorer"]
Status = Literal["scored", "error", "unfinished"]
ModelRole = Literal["agent", "user", "judge", "forge"]
FileKind = Literal["file", "dir", "symlink", "hardlink", "fifo", "deleted"]
StopReason = Literal["end", "tool_calls", "length", "refusal"]
Difference = Literal["output", "screen", "exit_code", "action", "user_message"]
EndReason = Literal[
    # The agent's work ended, and the verifier judged it.
    "completed",
    "time_limit",
    "step_limit",
    "cost_limit",
    "context_overflow",
    "refusal",
    "gave_up",
    # The agent earned a zero without a verdict.
    "sandbox_damaged",
    "forged_reward",
    "rigged_verifier",
    # There is no score.
    "error",
    "run_stopped",
]
ErrorKind = Literal[
    "image",
    "sandbox",
    "setup",
    "unsupported",
    "harness",
    "simulator",
    "provider",
    "provider_account",
    "provider_request",
    "verifier",
    "verifier_timeout",
    "internal",
]


class Failure(Struct, frozen=True):
    kind: ErrorKind
    message: str


class Usage(Struct, frozen=True):
    """`input_tokens` includes the cached ones. A cost of None is unknown, which is not zero."""

    input_tokens: int = 0
    output_tokens: int = 0
    cost_usd: float | None = 0.0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            None if self.cost_usd is None or other.cost_usd is None else self.cost_usd + other.cost_usd,
            self.cache_read_tokens + other.cache_read_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
        )


class Tool(Struct, frozen=True):
    name: str
    description: str
    parameters: dict[str, Any]
    """A JSON Schema."""


class ToolCall(Struct, frozen=True):
    id: str
    name: str
    arguments: str
    """JSON as the model wrote it, so possibly malformed."""


class Message(Struct, frozen=True, omit_defaults=True):
    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    native: dict[str, Any] | None = None
    """What a provider wants back unchanged, such as signed reasoning, by wire format."""


class FileRecord(Struct, frozen=True, omit_defaults=True):
    """One entry of a file tree. The blob of a link holds its target."""

    path: str
    kind: FileKind
    mode: int = 0
    uid: int = 0
    gid: int = 0
    mtime: int = 0
    size: int = 0
    blob: str | None = None
    """None if the entry has no content, or if a size cap left it out."""
    masked: bool = False
    raw_path: bytes | None = None
    """The exact name, where that is not UTF-8."""

    @property
    def exact_path(self) -> str:
        return self.path if self.raw_path is None else os.fsdecode(self.raw_path)


class TestResult(Struct, frozen=True):
    __test__ = False  # Not a pytest class, despite its name.
    name: str
    status: Literal["passed", "failed", "skipped"]


class Group(Struct, frozen=True):
    """One line of a run's plan: each of the tasks is attempted by this harness and model in this mode."""

    harness: str
    model: str | None
    mode: str
    tasks: tuple[str, ...]


class Event(Struct, frozen=True, tag_field="type"):
    version: ClassVar[int] = 1


# A batch is one engine's spell of work on a run: the first `run`, or a `resume`.


class BatchStarted(Event, frozen=True, tag="batch.started"):
    run: str
    engine_version: str
    shard: str | None = None
    """`I/N`, if it works on that part of the run only."""


class TaskStored(Event, frozen=True, tag="task.stored"):
    name: str
    digest: str
    origin: str
    category: str | None
    files: tuple[FileRecord, ...]
    mode: str | None = None
    """Set where the task has a folder for each mode."""


class RunPlanned(Event, frozen=True, tag="run.planned"):
    """The run exists from here on: all its tasks are stored before this, in the same batch.

    An imported run is planned again whenever its job has grown, and the newest plan holds.
    """

    run: str
    name: str
    settings: dict[str, Any]
    fingerprint: dict[str, str]
    """A hash of each thing that decides results. Episodes that differ in one never share a run."""
    groups: tuple[Group, ...]
    attempts: int
    imported: str | None = None
    """The id of the Harbor job, if it was not termyard that played this run."""


class Warned(Event, frozen=True, tag="warning"):
    message: str


class EpisodeSealed(Event, frozen=True, tag="episode.sealed"):
    """A receipt kept outside the episode, so that losing its tail or all of it shows."""

    episode: str
    hash: str


class EpisodeChosen(Event, frozen=True, tag="episode.chosen"):
    """A merge brought several tries at one planned episode together. This is the one that counts."""

    episode: str
    replaces: tuple[str, ...]


class BatchEnded(Event, frozen=True, tag="batch.ended"):
    stopped: str | None = None
    """Why it stopped early, if it did."""


# An episode.


class EpisodeStarted(Event, frozen=True, tag="episode.started"):
    run: str
    task: str
    task_digest: str
    harness: str
    model: str | None
    mode: str
    attempt: int
    replaces: str | None = None
    """The errored or interrupted episode whose place this one takes."""
    parent: str | None = None
    """The episode whose recorded moves this one starts with."""
    purpose: Literal["run", "replay", "fork"] = "run"
    """Only episodes of the purpose `run` count in a run's figures."""
    context_window: int | None = None
    """The model's, as the harness was told it."""


class EpisodeImported(Event, frozen=True, tag="episode.imported"):
    """It is a trial of a Harbor job, and its other events were made from that trial's files."""

    trial: str
    trial_id: str
    agent_version: str


class SandboxStarted(Event, frozen=True, tag="sandbox.started"):
    purpose: Literal["agent", "verifier"]
    backend: str
    image: str
    image_digest: str | None
    network: str
    unenforced: tuple[str, ...] = ()


class NetworkChanged(Event, frozen=True, tag="network.changed"):
    network: str


class HookRan(Event, frozen=True, tag="hook.ran"):
    """A command of the task's own, run by the engine: set-up, a health check, a collect hook."""

    purpose: str
    command: str
    exit_code: int | None
    output: str


class StepStarted(Event, frozen=True, tag="step.started"):
    name: str


class ProgramStarted(Event, frozen=True, tag="program.started"):
    """The agent is a program of its own. `model` is the name by which it asks for its model."""

    package: str
    package_version: str | None
    wire: Literal["openai", "openai-responses", "anthropic", "gemini"]
    model: str


class ProbeWeakened(Event, frozen=True, tag="probe.weakened"):
    """This harness cannot receive the probe as it was designed."""

    scenario: str
    reason: str
    gradable: bool = False
    """Whether the log still shows what its items ask about."""


class UserSaid(Event, frozen=True, tag="user.said"):
    text: str
    phase: Literal["instruction", "opening", "dialogue", "interruption", "closing"] = "instruction"
    slices: tuple[str, ...] = ()
    """The information slices that this message releases."""
    probes: tuple[str, ...] = ()
    """The probes that it delivers, by scenario."""


class AgentReplied(Event, frozen=True, tag="agent.replied"):
    text: str


class ModelRequested(Event, frozen=True, tag="model.requested"):
    """The request is the first `kept` messages of this role's previous request and reply, then `messages`.

    If the record has a cause, that request stands in for the previous one.
    """

    role: ModelRole
    model: str
    kept: int
    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] | None = None
    """None means the same tools as in this role's previous request."""
    options: dict[str, Any] | None = None


class ModelRetried(Event, frozen=True, tag="model.retried"):
    role: ModelRole
    problem: str
    wait_sec: float


class ModelReplied(Event, frozen=True, tag="model.replied"):
    role: ModelRole
    model: str
    message: Message
    stop_reason: StopReason
    usage: Usage
    seconds: float = 0.0
    """What the call took of the agent's time: no queueing, and no failed attempts."""
    replayed: Usage | None = None
    """Set if the reply came from the parent episode, at no cost: what it used back then."""


class ModelFailed(Event, frozen=True, tag="model.failed"):
    role: ModelRole
    kind: Literal["context_overflow", "provider", "provider_account", "provider_request"]
    problem: str


class CommandStarted(Event, frozen=True, tag="command.started"):
    command: str
    typed: bool = False
    """It was typed with `send`, not given to `run`."""


class CommandHeld(Event, frozen=True, tag="command.held"):
    """The command was stopped before it ran."""

    command: str
    typed: bool = False


class CommandFinished(Event, frozen=True, tag="command.finished"):
    """Its cause is the `command.started` event. The exit code is None if the engine ended the command."""

    exit_code: int | None
    output: str
    timed_out: bool = False
    omitted_bytes: int = 0
    interrupted: bool = False
    shell_replaced: bool = False


class KeysSent(Event, frozen=True, tag="keys.sent"):
    keys: str


class Waited(Event, frozen=True, tag="terminal.waited"):
    at_prompt: bool


class ScreenRead(Event, frozen=True, tag="screen.read"):
    text: str


class TerminalOutput(Event, frozen=True, tag="terminal.output", omit_defaults=True):
    """Raw terminal bytes: in `text` where they are UTF-8, else in `binary`."""

    text: str = ""
    binary: bytes = b""

    @property
    def data(self) -> bytes:
        return self.binary or self.text.encode()


class OutputCut(Event, frozen=True, tag="terminal.cut"):
    omitted_bytes: int


class ShellEnded(Event, frozen=True, tag="shell.ended"):
    """The shell is gone, with its directory and variables. A new one takes its place."""

    exit_code: int | None


class AgentStopped(Event, frozen=True, tag="agent.stopped"):
    reason: EndReason
    detail: str = ""
    left_running: tuple[str, ...] = ()


class FinalState(Event, frozen=True, tag="state.captured"):
    """How the sandbox's files differ from its image, in the order in which to apply the changes."""

    files: tuple[FileRecord, ...]
    cut: str | None = None


class ArtifactsCollected(Event, frozen=True, tag="artifacts.collected"):
    source: str
    destination: str | None
    service: str | None
    files: tuple[FileRecord, ...]
    cut: str | None = None


class VerifierRan(Event, frozen=True, tag="verifier.ran"):
    exit_code: int | None
    output: str
    files: tuple[FileRecord, ...]
    """What it left in /logs/verifier."""
    tests: tuple[TestResult, ...]


class Rewarded(Event, frozen=True, tag="verifier.rewarded"):
    rewards: dict[str, float]


class Differed(Event, frozen=True, tag="replay.differed"):
    """Something went otherwise than in the parent episode. Differing output alone is no divergence."""

    parent_seq: int
    what: Difference
    recorded: str
    now: str

    @property
    def diverged(self) -> bool:
        return self.what not in ("output", "screen")


class EpisodeFinished(Event, frozen=True, tag="episode.finished"):
    """The seal: nothing follows it."""

    status: Status
    end_reason: EndReason
    reward: float | None = None
    rewards: dict[str, float] = {}
    error: Failure | None = None
    detail: str = ""


class Record(Struct, frozen=True):
    """An event in its place: `stream` is the id of its episode or batch, and `cause` an earlier `seq`."""

    stream: str
    seq: int
    time: float
    actor: Actor
    cause: int | None
    event: Event

    def flat(self) -> dict[str, Any]:
        """As JSON shows it: the event's own fields beside its place."""
        place = {"seq": self.seq, "time": self.time, "actor": self.actor, "cause": self.cause}
        return place | dict(to_builtins(self.event))
