"""The commands that compute figures."""

from collections.abc import Sequence

from termyard.api import analysis
from termyard.cli.main import OK
from termyard.cli.output import dollars, write, write_json, write_table
from termyard.scorers.report import GroupReport


def report(runs: list[str], db: str, as_json: bool) -> int:
    found = analysis.report(*runs, db=db)
    if as_json:
        write_json(found)
    else:
        write_report(found.groups)
    return OK


def write_report(groups: Sequence[GroupReport]) -> None:
    header = [
        "harness",
        "model",
        "mode",
        "pass rate",
        "95% CI",
        "reward",
        "scored",
        "errored",
        "planned",
        "cost",
    ]
    for index, run in enumerate(dict.fromkeys(group.run for group in groups)):
        own = [group for group in groups if group.run == run]
        write("\n" * bool(index) + f"Run {run}")
        write_table(header, list(map(_row, own)))
        for group in own:
            if group.scored < group.planned:
                causes = [f"{count} errored ({kind})" for kind, count in group.errors.items()]
                causes += [f"{group.unfinished} unfinished"] * bool(group.unfinished)
                name = " with ".join(filter(None, [group.harness, group.model]))
                write(
                    f"{name}: {', '.join(causes)}, so its full pass rate lies in {_span(group.pass_rate_bounds)}."
                )


def _row(group: GroupReport) -> list[object]:
    return [
        *(group.harness, group.model, group.mode),
        None if group.pass_rate is None else f"{group.pass_rate:.1%}",
        group.pass_rate_ci and _span(group.pass_rate_ci),
        None if group.mean_reward is None else f"{group.mean_reward:.2f}",
        *(group.scored, group.errored, group.planned, dollars(group.usage.cost_usd)),
    ]


def _span(bounds: tuple[float, float]) -> str:
    return f"{bounds[0] * 100:.0f}-{bounds[1]:.0%}"
