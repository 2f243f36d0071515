"""The async operations, for callers without an event loop."""

import asyncio
from collections.abc import Callable, Coroutine
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from termyard.api import (
    building,
    calibration,
    exchange,
    harnesses,
    interactive,
    machine,
    recordings,
    revisiting,
    running,
    scoring,
    skills,
    validation,
    viewing,
)
from termyard.store.errors import InputError

P = ParamSpec("P")
T = TypeVar("T")


def _blocking(operation: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, T]:
    @wraps(operation)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if asyncio._get_running_loop():
            raise InputError(
                f"An event loop is running here. Use `await termyard.aio.{operation.__name__}(...)`."
            )
        return asyncio.run(operation(*args, **kwargs))

    return call


run = _blocking(running.run)
dry_run = _blocking(running.dry_run)
resume = _blocking(running.resume)
demo = _blocking(running.demo)
clean = _blocking(machine.clean)
doctor = _blocking(machine.doctor)
check_harness = _blocking(harnesses.check_harness)
score = _blocking(scoring.score)
reverify = _blocking(revisiting.reverify)
replay = _blocking(revisiting.replay)
fork = _blocking(revisiting.fork)
forge_build = _blocking(building.forge_build)
forge_collect = _blocking(recordings.forge_collect)
validate = _blocking(validation.validate)
forge_skills = _blocking(skills.forge_skills)
view = _blocking(viewing.view)
import_job = _blocking(exchange.import_job)
calibrate = _blocking(calibration.calibrate)
forge_interactive = _blocking(interactive.forge_interactive)
