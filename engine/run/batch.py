"""One engine's spell of work on a run: a new one, or the rest of a stored one."""

import os
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any, cast

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from termyard.engine.episode.allowance import Budget
from termyard.engine.episode.site import Resident
from termyard.engine.episode.stage import Shared
from termyard.engine.errors import SandboxError
from termyard.engine.run.admission import Admission
from termyard.engine.run.backlog import Backlog, Shard
from termyard.engine.run.lock import log_files, run_lock
from termyard.engine.run.plan import Plan, make_plan
from termyard.engine.run.progress import Observer, Preview, Progress
from termyard.engine.run.scheduler import Grade, Scheduler
from termyard.engine.run.settings import Settings, make_settings
from termyard.engine.run.venue import OpenVenue, here
from termyard.engine.sandbox.backends import Backends, open_backends
from termyard.engine.stored import by_mode, store_task, stored_tasks
from termyard.engine.tasks.load import Found, discover
from termyard.store import events as ev
from termyard.store.errors import InputError
from termyard.store.journal import Journal, new_id
from termyard.store.log import Log, Run
from termyard.store.merge import run_id, shard_of
from termyard.store.writer import Writer, open_writer

MakeGrade = Callable[[Log, Writer, Shared], Grade]
"""The engine imports no scorer, so whoever starts a run says how to grade its conversations."""


class Ended(Struct, frozen=True):
    name: str
    stopped: str | None
    """Why it stopped early, if it did."""
    shard: str | None
    missing: int
    """How many episodes of the run, or of the shard, have no score."""


async def preview(settings: Settings, db: Path) -> Preview:
    """Check all that a run would, and start and write nothing."""
    async with open_backends() as backends:
        return _preview(await _plan(settings, db, backends))


async def start(
    settings: Settings, db: Path, observer: Observer, grading: MakeGrade, venue: OpenVenue = here
) -> Ended:
    """A run that exists with these settings goes on."""
    async with open_backends() as backends:
        plan = await _plan(settings, db, backends)
        return await _play(plan, db, observer, grading, venue, retry_errors=False)


async def resume(
    name: str | None,
    db: Path,
    observer: Observer,
    grading: MakeGrade,
    changes: Mapping[str, Any],
    venue: OpenVenue = here,
    *,
    retry_errors: bool,
) -> Ended:
    with Log(db) as log:
        run = log.run(name)
        found = Found(stored_tasks(log, run, os.environ), [])
        async with open_backends() as backends:
            plan = await make_plan(stored_settings(log, run, changes), found, backends, log_files(db))
            return await _play(plan, db, observer, grading, venue, retry_errors=retry_errors)


def stored_settings(log: Log, run: Run, changes: Mapping[str, Any]) -> Settings:
    now = {"name": run.name, "skip_invalid": False, "shard": shard_of(log, run), "ray": None}
    return make_settings(log.plan(run).settings | now | dict(changes))


@asynccontextmanager
async def open_batch(
    plan: Plan, writer: Writer, run: str, spent: float | None, observer: Observer
) -> AsyncIterator[Shared]:
    """The batch's own stream holds its warnings and its episodes' receipts."""
    journal, warned = Journal(writer, plan.secrets), set()

    def warn(message: str) -> None:
        if message not in warned:
            warned.add(message)
            journal.append("engine", ev.Warned(message))
            observer.warned(plan.secrets.mask_text(message))

    for kind in plan.harnesses.values():
        if kind.resident:
            await cast(Resident, kind.make()).install(observer.warned)
    with suppress(SandboxError):
        await plan.backend.sweep()
    journal.append("engine", ev.BatchStarted(run, version("termyard"), plan.settings.shard))
    for warning in plan.warnings:
        warn(warning)
    settings = plan.settings
    yield Shared(plan, journal, Admission(settings.min_free_mb, warn), Budget(settings.max_cost, spent), warn)


async def _plan(settings: Settings, db: Path, backends: Backends) -> Plan:
    if not settings.tasks:
        raise InputError("Name the tasks to run: a task folder, a folder of them, or `builtin`.")
    paths = [
        it if it == "builtin" else Path(settings.directory, Path(it).expanduser()) for it in settings.tasks
    ]
    found = discover(paths, include=settings.include, exclude=settings.exclude, ignore=log_files(db))
    hidden = [*log_files(db), *(path for path in paths if isinstance(path, Path))]
    plan = await make_plan(
        settings, replace(found, tasks=found.tasks[: settings.max_tasks]), backends, hidden
    )
    plan.settings = replace(plan.settings, name=settings.name or _default_name(plan))
    return plan


def _default_name(plan: Plan) -> str:
    if plan.settings.shard:  # All the shards must arrive at one name.
        return f"sharded-{run_id('', plan.fingerprint)[:8]}"
    return f"{time.strftime('%Y-%m-%d-%H%M%S')}-{new_id()[:4]}"


def _shard(plan: Plan) -> Shard:
    return Shard(plan.groups, plan.settings.attempts, plan.settings.shard)


def _preview(plan: Plan) -> Preview:
    settings = plan.settings
    about = (str(settings.name), plan.backend.name, settings.image, plan.groups, settings.attempts)
    return Preview(*about, len(_shard(plan)), tuple(plan.warnings), settings.shard)


async def _play(
    plan: Plan, db: Path, observer: Observer, grading: MakeGrade, open_venue: OpenVenue, *, retry_errors: bool
) -> Ended:
    name, shard = str(plan.settings.name), _shard(plan)
    with run_lock(db, name):
        async with plan.models, open_writer(db) as writer:
            with Log(db) as log:
                run = _same_run(plan, log)
                id_ = run.id if run else run_id(name, plan.fingerprint)
                async with open_batch(plan, writer, id_, run.cost_usd if run else 0.0, observer) as shared:
                    run = run or await _store_run(shared, log, id_)
                    plan.tasks = by_mode(stored_tasks(log, run, plan.secrets.values), plan.settings.modes)
                    backlog = Backlog(log, run, shard, retry_errors=retry_errors)
                    progress = Progress(backlog.todo, cost_usd=run.cost_usd)
                    observer.started(_preview(plan), progress)
                    async with open_venue(shared, writer, log, run, backlog.todo) as venue:
                        grade = grading(log, writer, venue.shared)
                        stopped = await Scheduler(venue, log, run, progress, observer, grade).play(backlog)
                return Ended(name, stopped, plan.settings.shard, shard.without_score(log, run))


def _same_run(plan: Plan, log: Log) -> Run | None:
    if (name := plan.settings.name) not in log.run_names():
        return None
    run = log.run(name)
    before, now = log.plan(run).fingerprint, plan.fingerprint
    if differing := [key for key in before if now.get(key) != before[key]]:
        raise InputError(
            f"{log.path}: the run {name!r} was made with other {' and '.join(differing)}, and results "
            "are never mixed. Put back what changed, or start a run with another --name."
        )
    return run


async def _store_run(shared: Shared, log: Log, id_: str) -> Run:
    plan, batch, name = shared.plan, shared.batch, str(shared.plan.settings.name)
    for (task_name, mode), task in plan.tasks.items():
        serves_all = all(plan.tasks[task_name, other] is task for other in plan.settings.modes)
        if mode == plan.settings.modes[0] or not serves_all:
            await store_task(batch, task, None if serves_all else mode)
    settings = msgspec.to_builtins(plan.settings)
    batch.append(
        "engine", ev.RunPlanned(id_, name, settings, plan.fingerprint, plan.groups, plan.settings.attempts)
    )
    await batch.commit()
    return log.run(name)
