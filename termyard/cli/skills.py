"""The command that builds new tasks from the skills in logs."""

from typing import Any

from msgspec.structs import replace

from termyard.api.skills import forge_skills
from termyard.cli.building import say_fate, write_funnel
from termyard.cli.main import INCOMPLETE, OK
from termyard.cli.output import say, write_json
from termyard.cli.running import interruptible


def skills(db: str, as_json: bool, **options: Any) -> int:
    report = interruptible(forge_skills(db=db, report=say_fate, **options))
    if as_json:
        write_json(report)
    else:
        stopped = [fate for fate in report.logs.items if fate.status != "done"]
        stages, items = report.logs.stages + report.tasks.stages, stopped + report.tasks.items
        write_funnel(replace(report.tasks, stages=stages, items=items))
    if not report.complete:
        say("Some of the work is unfinished. Run the same command again to go on.")
    return OK if report.complete else INCOMPLETE
