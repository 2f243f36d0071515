"""The operation that builds new tasks from the skills in logs."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, TypedDict, Unpack

from termyard.api.options import DEFAULT_DB, StrPath, as_paths
from termyard.engine import config
from termyard.engine.run.settings import make_settings
from termyard.forge.skills.model import SkillReport
from termyard.forge.stages.funnel import Fate
from termyard.store.errors import InputError


class SkillOptions(TypedDict, total=False):
    """Each is also a flag of `termyard forge skills`."""

    endpoints: str | None
    sandbox: Literal["docker", "native"] | None
    image: str | None
    network: Literal["none", "host"] | None
    max_cost: float | None
    concurrency: int
    repairs: int


async def forge_skills(
    logs: StrPath | Sequence[StrPath],
    *,
    out: StrPath,
    model: str,
    db: StrPath = DEFAULT_DB,
    agent_models: Sequence[str] = (),
    harnesses: Sequence[str] = (),
    attempts: int = 4,
    max_steps: int = 50,
    max_tasks: int = 20,
    harden: int = 1,
    report: Callable[[Fate], None] = lambda _: None,
    **options: Unpack[SkillOptions],
) -> SkillReport:
    """Learn skills from the logs, build a task from each, and let agents measure how hard it is."""
    from termyard.forge.skills.pipeline import build_from_skills
    from termyard.forge.stages.workshop import Options

    if not logs or max_tasks < 1 or harden < 0:
        raise InputError("Name at least one log, and give --max-tasks 1 or more and --harden 0 or more.")
    forge = config.convert({"model": model, **options}, Options, "options")
    agents: dict[str, Any] = {
        "models": agent_models or [model],
        "harnesses": harnesses or ["shell"],
        "attempts": attempts,
        "max_steps": max_steps,
        "endpoints": forge.endpoints,
        "concurrency": forge.concurrency,
    }
    paths = [Path(path).expanduser() for path in as_paths(logs)]
    return await build_from_skills(
        paths,
        Path(db),
        Path(out),
        forge,
        make_settings(agents),
        max_tasks=max_tasks,
        harden=harden,
        report=report,
    )
