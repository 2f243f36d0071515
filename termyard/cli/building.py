"""The command that builds tasks from recordings."""

import shlex
from typing import Any

from termyard.api.building import forge_build
from termyard.cli.main import INCOMPLETE, OK
from termyard.cli.output import dollars, say, shorten, write, write_json, write_table
from termyard.cli.running import interruptible
from termyard.forge.stages.funnel import Fate, Funnel


def build(db: str, as_json: bool, out: str, **options: Any) -> int:
    funnel = interruptible(forge_build(db=db, out=out, report=say_fate, **options))
    if as_json:
        write_json(funnel)
    else:
        write_funnel(funnel)
    if not funnel.complete:
        say("Some recordings are unfinished. Run the same command again to go on.")
    elif any(fate.task for fate in funnel.items):
        say(f"Look the tasks over with: termyard forge review {shlex.quote(out)}")
    return OK if funnel.complete else INCOMPLETE


def say_fate(fate: Fate) -> None:
    say(f"{fate.status:<12}{fate.name}" + f" ({fate.stage}: {fate.reason})" * bool(fate.reason))


def write_funnel(funnel: Funnel) -> None:
    rows = [
        (
            it.stage,
            it.entered,
            it.passed,
            it.unfinished,
            ", ".join(f"{n} {why}" for why, n in it.dropped.items()) or None,
        )
        for it in funnel.stages
    ]
    write()
    write_table(["stage", "entered", "passed", "unfinished", "dropped"], rows)
    write()
    for fate in funnel.items:
        what = fate.task or f"{fate.name}: {fate.reason or fate.status}"
        write(f"{what}: {shorten(' '.join(fate.detail.split()), 600)}".removesuffix(": "))
    if funnel.model_calls or funnel.cost_usd != 0:
        write(f"\n{funnel.model_calls} model calls this time; cost so far: {dollars(funnel.cost_usd)}")
