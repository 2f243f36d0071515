"""One engine's spell of work on a run: a new one, or the rest of a stored one."""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from termyard.engine.errors import SandboxError
from termyard.engine.run.lock import log_files, run_lock
from termyard.engine.run.plan import Plan, make_plan
from termyard.engine.run.progress import Observer, Preview, Progress
from termyard.engine.run.scheduler import Scheduler
from termyard.engine.run.settings import Settings, make_settings
from termyard.engine.sandbox.backends import Backends, open_backends
from termyard.engine.stored import store_task, stored_folder
from termyard.engine.tasks.load import Found, discover, load
from termyard.store import events as ev
from termyard.store.errors import InputError
from termyard.store.journal import Journal, new_id
from termyard.store.log import Log, Run
from termyard.store.writer import Writer, open_writer

_Slot = tuple[str, str, str | None, str, int]


async def preview(settings: Settings, db: Path) -> Preview:
    """Check all that a run would, and start and write nothing."""
    async with open_backends() as backends:
        return _preview(await _plan(settings, db, backends))


async def start(settings: Settings, db: Path, observer: Observer) -> tuple[str, str | None]:
    """Return the run's name, and why it stopped early if it did. A run that exists with these settings goes on."""
    async with open_backends() as backends:
        plan = await _plan(settings, db, backends)
        return await _play(plan, db, observer, retry_errors=False)


async def resume(
    name: str | None, db: Path, observer: Observer, changes: Mapping[str, Any], *, retry_errors: bool
) -> tuple[str, str | None]:
    with Log(db) as log:
        run = log.run(name)
        settings = make_settings(
            log.plan(run).settings | {"name": run.name, "skip_invalid": False} | dict(changes)
        )
        tasks = [load(stored_folder(log, task, os.environ)) for task in log.tasks(run)]
        async with open_backends() as backends:
            plan = await make_plan(settings, Found(tasks, []), backends, log_files(db))
            return await _play(plan, db, observer, retry_errors=retry_errors)


async def _plan(settings: Settings, db: Path, backends: Backends) -> Plan:
    if not settings.tasks:
        raise InputError("Name the tasks to run: a task folder, a folder of them, or `builtin`.")
    paths = [
        path if path == "builtin" else Path(settings.directory, Path(path).expanduser())
        for path in settings.tasks
    ]
    found = discover(paths, include=settings.include, exclude=settings.exclude, ignore=log_files(db))
    settings = replace(settings, name=settings.name or f"{time.strftime('%Y-%m-%d-%H%M%S')}-{new_id()[:4]}")
    hidden = [*log_files(db), *(path for path in paths if isinstance(path, Path))]
    return await make_plan(
        settings, replace(found, tasks=found.tasks[: settings.max_tasks]), backends, hidden
    )


def _preview(plan: Plan) -> Preview:
    settings = plan.settings
    planned = settings.attempts * sum(len(group.tasks) for group in plan.groups)
    about = (str(settings.name), plan.backend.name, settings.image, plan.groups, settings.attempts, planned)
    return Preview(*about, tuple(plan.warnings))


async def _play(plan: Plan, db: Path, observer: Observer, *, retry_errors: bool) -> tuple[str, str | None]:
    name = str(plan.settings.name)
    with run_lock(db, name):
        async with plan.models, open_writer(db) as writer:
            with suppress(SandboxError):
                await plan.backend.sweep()
            batch = Journal(writer, plan.secrets)
            run = await _open_run(plan, writer, batch)
            with Log(db) as log:
                stored = log.tasks(run)
                plan.tasks = {
                    task.name: load(stored_folder(log, task, plan.secrets.values)) for task in stored
                }
                settled, replaced = _standing(log, run, retry_errors)
                progress = Progress(run.planned - len(settled), cost_usd=run.cost_usd)
                scheduler = Scheduler(plan, writer, batch, observer, progress)
                for warning in plan.warnings:
                    scheduler.warn(warning)
                observer.started(_preview(plan), progress)
                stopped: str | None = "the run was interrupted"
                try:
                    stopped = await scheduler.play(_outstanding(plan, run, stored, settled, replaced))
                finally:
                    batch.append("engine", ev.BatchEnded(stopped))
    return name, stopped


async def _open_run(plan: Plan, writer: Writer, batch: Journal) -> Run:
    name = str(plan.settings.name)
    with Log(writer.path) as log:
        if name in log.run_names():
            run = log.run(name)
            before, now = log.plan(run).fingerprint, plan.fingerprint
            if differing := [key for key in before if now.get(key) != before[key]]:
                raise InputError(
                    f"{writer.path}: the run {name!r} was made with other {' and '.join(differing)}, and results "
                    "are never mixed. Put back what changed, or start a run with another --name."
                )
            batch.append("engine", ev.BatchStarted(run.id, version("termyard")))
            return run
        run_id = new_id()
        batch.append("engine", ev.BatchStarted(run_id, version("termyard")))
        for task in plan.tasks.values():
            await store_task(batch, task.name, task.category, task.folder)
        settings = msgspec.to_builtins(plan.settings)
        batch.append(
            "engine",
            ev.RunPlanned(run_id, name, settings, plan.fingerprint, plan.groups, plan.settings.attempts),
        )
        await batch.commit()
        return log.run(name)


def _standing(log: Log, run: Run, retry_errors: bool) -> tuple[set[_Slot], dict[_Slot, str]]:
    """The planned episodes that are settled, and for the others the try that a new one would replace."""
    settled, replaced = set(), {}
    for episode in log.episodes(run):
        slot = (episode.task, episode.harness, episode.model, episode.mode, episode.attempt)
        # Trouble with the account stopped the run, so mending it and resuming must be enough.
        stands = episode.error is not None and not retry_errors and episode.error.kind != "provider_account"
        if episode.status == "scored" or stands:
            settled.add(slot)
        else:
            replaced[slot] = episode.id
    return settled, replaced


def _outstanding(
    plan: Plan, run: Run, tasks: list[ev.TaskStored], settled: set[_Slot], replaced: dict[_Slot, str]
) -> Iterator[ev.EpisodeStarted]:
    """Every task once before any twice, and agents side by side, so that a partial run is a fair one."""
    groups = [(group, set(group.tasks)) for group in plan.groups]
    for attempt in range(1, plan.settings.attempts + 1):
        for task in tasks:
            for group, names in groups:
                slot = (task.name, group.harness, group.model, group.mode, attempt)
                if task.name in names and slot not in settled:
                    yield ev.EpisodeStarted(run.id, task.name, task.digest, *slot[1:], replaced.get(slot))
