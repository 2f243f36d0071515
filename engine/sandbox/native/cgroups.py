"""Limits on memory, processor time and processes, where this user may make control groups."""

from contextlib import suppress
from pathlib import Path

from termyard.engine.sandbox import owner
from termyard.engine.sandbox.base import MAX_PROCESSES

ROOT = Path("/sys/fs/cgroup")
CONTROLLERS = ("memory", "cpu", "pids")
_PREFIX = "termyard-"
_PERIOD = 100_000


class Cgroups:
    def __init__(self) -> None:
        self._unified = (ROOT / "cgroup.controllers").exists()
        self._parents = self._find_parents()

    def enforces(self, controller: str) -> bool:
        return controller in self._parents

    def create(self, name: str, cpus: float | None, memory_mb: int | None) -> list[str]:
        """Make a sandbox's groups, and return the files through which a process joins them."""
        groups = set()
        for controller, settings in self._settings(cpus, memory_mb).items():
            if parent := self._parents.get(controller):
                groups.add(group := parent / f"{_PREFIX}{name}")
                group.mkdir(exist_ok=True)
                for file, value in settings.items():
                    if "sw" not in file or (group / file).exists():  # Swap is not always accounted.
                        (group / file).write_text(str(value))
        # Joining by thread, where that is possible, skips a machine-wide lock.
        return [str(group / ("cgroup.procs" if self._unified else "tasks")) for group in groups]

    def ran_out_of_memory(self, name: str) -> bool:
        events = "memory.events" if self._unified else "memory.oom_control"
        with suppress(OSError, KeyError):
            return "oom_kill 0" not in (self._parents["memory"] / f"{_PREFIX}{name}" / events).read_text()
        return False

    def remove(self, name: str) -> None:
        for parent in set(self._parents.values()):
            with suppress(OSError):
                (parent / f"{_PREFIX}{name}").rmdir()

    def sweep(self) -> None:
        for parent in set(self._parents.values()):
            for group in parent.glob(f"{_PREFIX}*"):
                if owner.is_gone(name := group.name.removeprefix(_PREFIX)):
                    self.remove(name)

    def disable(self) -> None:
        self._parents = {}

    def _settings(self, cpus: float | None, memory_mb: int | None) -> dict[str, dict[str, object]]:
        settings: dict[str, dict[str, object]] = {"pids": {"pids.max": MAX_PROCESSES}}
        if memory_mb and self._unified:
            settings["memory"] = {"memory.max": memory_mb << 20, "memory.swap.max": 0}
        elif memory_mb:
            limits = ("memory.limit_in_bytes", "memory.memsw.limit_in_bytes")
            settings["memory"] = dict.fromkeys(limits, memory_mb << 20)
        if cpus:
            quota = max(1000, int(cpus * _PERIOD))
            settings["cpu"] = (
                {"cpu.max": f"{quota} {_PERIOD}"} if self._unified else {"cpu.cfs_quota_us": quota}
            )
        return settings

    def _find_parents(self) -> dict[str, Path]:
        parents = {}
        for controller in CONTROLLERS:
            with suppress(OSError, KeyError):
                parent = own_group(controller)
                if self._unified:
                    # In version 2 a group that holds processes cannot hand out controllers; its parent can.
                    parent = parent if parent == ROOT else parent.parent
                    if controller not in (parent / "cgroup.subtree_control").read_text().split():
                        continue
                trial = parent / f"{_PREFIX}{owner.this_engine()}"
                trial.mkdir(exist_ok=True)
                trial.rmdir()
                parents[controller] = parent
        return parents


def own_group(controller: str) -> Path:
    """The folder of this process's group. Raises OSError or KeyError if there is none."""
    rows = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    paths = {name: path.lstrip("/") for _, names, path in rows for name in names.split(",")}
    if (ROOT / "cgroup.controllers").exists():
        return ROOT / paths[""]
    group = ROOT / controller / paths[controller]
    return group if group.exists() else ROOT / controller  # A container sees its own group as the top.
