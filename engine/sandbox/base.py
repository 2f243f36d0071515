"""What the engine needs from a back end."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, Protocol

from msgspec import Struct

from termyard.engine.files import File, Snapshot
from termyard.engine.sandbox.processes import Stop
from termyard.engine.tasks.folder import Folder
from termyard.engine.tasks.model import Environment

Network = Literal["none", "public", "host"]

HOST_IMAGE = "host"
ENDPOINT = "/run/termyard.sock"
OWN_FOLDER = "/run/termyard"
"""For the files of an agent that runs inside. They are no part of the final state."""
MAX_PROCESSES = 4096
COLUMNS, ROWS = 160, 40
LOG_FOLDERS = tuple(
    File(path, "dir", mode=0o777) for path in ("/logs", "/logs/agent", "/logs/verifier", "/logs/artifacts")
)
IDLE_SECONDS = "2147483"
# A shell as process 1 reaps orphans and ignores signals from inside, so `pkill sleep` does not end the sandbox.
KEEPER = ("sh", "-c", f"trap : INT; while sleep {IDLE_SECONDS} || [ $? -gt 128 ]; do :; done")


class Spec(Struct, frozen=True, kw_only=True):
    folder: Folder
    environment: Environment
    """With its variables resolved."""
    networks: tuple[Network, ...]
    """The one to start with, then every other that a phase will ask for."""
    users: tuple[str, ...] = ()
    """Those that the task names for its phases."""
    mounts: dict[str, Path] = {}
    """Read-only, by their path in the sandbox."""
    endpoint: Path | None = None
    """A Unix socket of the engine. It appears at `ENDPOINT`, with or without a network."""

    @property
    def binds(self) -> dict[str, Path]:
        return {**self.mounts, ENDPOINT: self.endpoint} if self.endpoint else self.mounts


class Image(Struct, frozen=True, kw_only=True):
    name: str
    digest: str | None = None
    user: str = ""
    workdir: str = "/"
    env: dict[str, str] = {}
    entrypoint: tuple[str, ...] = ()


class Death(Struct, frozen=True):
    exit_code: int | None
    """Of process 1: 128 + N for signal N, None if unknown."""
    out_of_memory: bool = False


class Process(Protocol):
    async def read(self) -> bytes:
        """The next output from either stream; empty once the process has ended."""

    async def write(self, data: bytes) -> None:
        """Type into its terminal."""

    async def wait(self) -> int:
        """Its exit code. Read to the end first."""

    async def aclose(self) -> None:
        """Let go of the process. This does not end it."""


class Sandbox(Protocol):
    """Every method raises `SandboxError` if the sandbox or its back end fails."""

    image: Image
    workdir: str

    async def spawn(
        self, argv: Sequence[str], *, user: str | None = None, env: Mapping[str, str] = {}, tty: bool = False
    ) -> Process:
        """Start a process in a session of its own, in the working directory."""

    async def write(self, files: Sequence[File]) -> None:
        """Create or replace these entries, and any missing parents."""

    async def read(self, paths: Sequence[str], limit: int) -> Snapshot:
        """These paths and all below them. One that does not exist is left out."""

    async def changes(self, limit: int) -> Snapshot:
        """How the files differ from the image's."""

    async def stop(self, order: Stop) -> list[str]:
        """Return the names of the processes that live on."""

    async def set_network(self, network: Network) -> None: ...

    async def death(self) -> Death | None:
        """How the sandbox ended, or None while it lives."""

    async def shield(self) -> "Sandbox | None":
        """A view for the verifier, with an empty /tests and /logs/verifier that the agent's processes cannot
        write to. None where the back end has no such thing."""

    async def unshield(self) -> None: ...

    def service(self, name: str | None) -> "Sandbox":
        """Another container of the same compose project; for None, this one."""

    async def aclose(self) -> None:
        """Remove all of it. Safe to call twice."""


class Backend(Protocol):
    name: str
    disk: Path | None
    """A folder on the disk that holds the sandboxes' files, unless that is out of this machine's sight."""

    def refusals(self, spec: Spec) -> list[str]:
        """Why this back end cannot run that, each reason with its mend."""

    def unenforced(self, spec: Spec) -> list[str]:
        """The limits and separations that it will not keep."""

    async def prepare(self, spec: Spec) -> None:
        """Pull, build or export what `start` needs, once for all episodes."""

    async def start(self, spec: Spec) -> Sandbox:
        """Leaves nothing behind if it fails or is cancelled."""

    async def sweep(self, *, images: bool = False) -> int:
        """Remove what killed engines left behind, and with `images` the cached images. Return how many things."""

    async def aclose(self) -> None: ...
