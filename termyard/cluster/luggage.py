"""What a worker needs, packed so that it needs no disk in common with the user."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Self

from termyard.engine.models.pool import Models
from termyard.engine.plugins import HarnessKind, load_harness
from termyard.engine.run.plan import Plan, choose_backend
from termyard.engine.run.specs import Specs
from termyard.engine.sandbox.backends import Backends
from termyard.engine.stored import by_mode, load_stored
from termyard.engine.tasks.model import Task
from termyard.engine.tasks.variables import host_variables
from termyard.store.errors import InputError
from termyard.store.events import TaskStored
from termyard.store.log import Log
from termyard.store.masking import Secrets

MAX_HARNESS_BYTES = 64 << 20


@dataclass
class _Source:
    """One of a harness's sources, and the files that go with it, by their paths from the folder that it is in."""

    path: Path
    files: dict[Path, bytes]

    @classmethod
    def pack(cls, role: str, path: Path) -> Self:
        found = _modules(path.parent) if role == "code" else path.iterdir() if path.is_dir() else ()
        files = [it for it in {path, *found} if it.is_file()]
        if sum(it.stat().st_size for it in files) > MAX_HARNESS_BYTES:
            raise InputError(
                f"{path}: with the files beside it, this is over {MAX_HARNESS_BYTES >> 20} MB, too much to send "
                "to workers. Give it a folder of its own, or install it on the nodes as a package."
            )
        return cls(path, {it.relative_to(path.parent): it.read_bytes() for it in files})

    def unpack(self, folder: Path) -> Path:
        """Where the worker does see the originals it uses them, so that all else beside them is there too."""
        originals = [(self.path.parent / name, data) for name, data in self.files.items()]
        if all(os.access(it, os.R_OK) and it.read_bytes() == data for it, data in originals):
            return self.path
        for name, data in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
        return folder / self.path.name


def _modules(folder: Path) -> Iterator[Path]:
    yield from folder.glob("*.py")
    for marker in folder.glob("*/__init__.py"):
        yield from marker.parent.rglob("*.py")


@dataclass
class _PackedHarness:
    spec: str
    digest: str
    sources: dict[str, _Source]

    def unpack(self, folder: Path) -> HarnessKind:
        kind = load_harness(
            self.spec, folder, {role: it.unpack(folder / role) for role, it in self.sources.items()}
        )
        if kind.digest != self.digest:
            raise InputError(f"the files of the harness {kind.label} have changed since the run began")
        return kind


def _pack_harness(kind: HarnessKind) -> HarnessKind | _PackedHarness:
    """One without files goes as it is. Ray then sends a class of the user's main program along."""
    sources = {role: _Source.pack(role, path) for role, path in kind.sources.items()}
    return _PackedHarness(kind.spec, kind.digest, sources) if sources else kind


@dataclass(repr=False)
class PackedPlan:
    """It holds the keys. So it goes only as a call's argument: Ray stores those of a constructor."""

    version: str
    specs: Specs
    harnesses: list[HarnessKind | _PackedHarness]
    models: Models
    secrets: dict[str, str]
    hidden: Sequence[Path]

    @classmethod
    def pack(cls, plan: Plan) -> Self:
        harnesses = [_pack_harness(kind) for kind in plan.harnesses.values()]
        hidden = [path.absolute() for path in plan.hidden]
        return cls(version("termyard"), plan.specs, harnesses, plan.models, plan.secrets.values, hidden)

    async def unpack(self, folder: Path, backends: Backends) -> Plan:
        """The plan has no tasks yet."""
        if (installed := version("termyard")) != self.version:
            raise InputError(f"it has termyard {installed}. Install {self.version} on every node")
        kinds = [
            it if isinstance(it, HarnessKind) else it.unpack(folder / f"harness-{number}")
            for number, it in enumerate(self.harnesses)
        ]
        settings = self.specs.settings
        _, backend, _ = await choose_backend(settings, (), backends, self.hidden)
        harnesses = {kind.label: kind for kind in kinds}
        return Plan(settings, harnesses, self.models, backend, self.specs, Secrets(self.secrets), self.hidden)


@dataclass(repr=False)
class PackedTask:
    stored: Sequence[TaskStored]
    blobs: dict[str, bytes]
    """As the log holds them, with secrets masked."""
    variables: dict[str, str]

    @classmethod
    def pack(cls, stored: Sequence[TaskStored], plan: Plan, log: Log) -> Self:
        hashes = {file.blob for it in stored for file in it.files if file.blob}
        tasks = [plan.tasks[stored[0].name, mode] for mode in plan.settings.modes]
        return cls(stored, {it: log.blob(it) for it in hashes}, _variables(tasks, plan, os.environ))

    def unpack(self, folder: Path, plan: Plan) -> None:
        """Add the task to a worker's plan. Raises InputError if this node cannot run it."""
        for digest in self.blobs.keys() - set(os.listdir(folder)):
            (folder / digest).write_bytes(self.blobs[digest])
        loaded = load_stored(self.stored, lambda digest: (folder / digest).read_bytes(), plan.secrets.values)
        tasks = by_mode(loaded, plan.settings.modes)
        os.environ.update(self.variables)
        for name in _variables(list(tasks.values()), plan, os.environ).keys() - self.variables.keys():
            del os.environ[name]  # The task gets the user's variables, and never the node's.
        for task in tasks.values():
            for reason in plan.specs.refusals(task, plan.backend):
                raise InputError(f"{task.name}: {reason}")
        plan.tasks |= tasks


def _variables(tasks: Sequence[Task], plan: Plan, host: Mapping[str, str]) -> dict[str, str]:
    solution = any(kind.capabilities.solution for kind in plan.harnesses.values())
    return {
        name: value for it in tasks for name, value in host_variables(it, host, solution=solution).items()
    }
