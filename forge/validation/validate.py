"""Validates tasks. Every verdict comes from the engine's own episodes, or from the task's files."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from termyard.engine.run.lock import log_files
from termyard.engine.run.scheduler import in_parallel
from termyard.engine.run.settings import make_settings
from termyard.engine.sandbox.base import HOST_IMAGE
from termyard.engine.tasks.load import discover
from termyard.engine.tasks.model import Task
from termyard.forge.validation.examination import Examination
from termyard.forge.validation.trials import trial_log
from termyard.forge.validation.verdict import Problem, Validation
from termyard.store.errors import InputError, first_error

MAX_REPEATS = MAX_CUTS = 100


async def validate(
    paths: Sequence[str | Path],
    *,
    sandbox: Literal["docker", "native"] | None = None,
    image: str | None = None,
    network: Literal["none", "host"] | None = None,
    db: str | Path = "termyard.db",
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    env: Sequence[str] = (),
    timeout_multiplier: float = 1.0,
    concurrency: int = 8,
    repeats: int | None = None,
    cuts: int = 8,
    on_verdict: Callable[[Validation], None] | None = None,
) -> list[Validation]:
    """One verdict for each task. The episodes go to `trial_log(db)`, and `db` itself is left alone."""
    if not ((repeats is None or 1 <= repeats <= MAX_REPEATS) and 0 <= cuts <= MAX_CUTS):
        raise InputError(f"--repeats takes 1 to {MAX_REPEATS}, and --cuts 0 to {MAX_CUTS}.")
    if Path(db).is_dir():
        raise InputError(f"{db} is a folder. Name a file with --db.")
    if sandbox == "docker" and image == HOST_IMAGE:
        raise InputError("--image host works only in the native sandbox. Use --sandbox native.")
    log = trial_log(Path(db))
    given = {"sandbox": sandbox, "image": image, "network": network, "env": list(env)}
    settings = make_settings(given | {"timeout_multiplier": timeout_multiplier, "concurrency": concurrency})
    ignore = [*log_files(log), *log_files(Path(db))]
    found = discover([os.fspath(path) for path in paths], include=include, exclude=exclude, ignore=ignore)
    tasks = found.tasks
    at_once = max(1, min(concurrency, len(tasks)))
    settings = replace(settings, concurrency=concurrency // at_once)
    verdicts: dict[int, Validation] = {}

    def settle(index: int, verdict: Validation) -> None:
        verdicts[index] = verdict
        if on_verdict:
            on_verdict(verdict)

    async def examine(index: int, task: Task) -> None:
        settle(index, await Examination(task, settings, log, repeats=repeats, max_cuts=cuts).run())

    for index, (name, why) in enumerate(found.broken, len(tasks)):
        settle(index, Validation(task=name, valid=False, problems=(Problem("static", why),)))
    try:
        await in_parallel((partial(examine, *pair) for pair in enumerate(tasks)), at_once)
    except ExceptionGroup as group:
        raise first_error(group) from None
    return [verdicts[index] for index in sorted(verdicts)]
