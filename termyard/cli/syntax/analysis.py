"""The commands that compute figures."""

import argparse

from termyard.cli.syntax import Commands


def declare(commands: Commands) -> None:
    report = commands.add("analysis.report", "rank agents, and break their results down")
    add = report.add_argument
    add("runs", nargs="*", default=[], metavar="RUN", help="default: the latest")
    add("-k", action="append", type=int, metavar="K", help="show pass@K and pass^K; repeatable")
    add("--general", action="store_true", help="count the scenarios that have no probe in S_collab")
    add("--analyses", action="store_true", help="add cost, effort, and overlap with the reference solution")
    add("--against", metavar="CSV", help="correlate with another benchmark's scores, in columns model,score")
    add("--column", metavar="NAME", help="the column of that file that holds the scores")

    compare = commands.add("analysis.compare", "compare two runs, task by task")
    add = compare.add_argument
    add("a", metavar="A", help="the baseline run")
    add("b", metavar="B", help="the run to judge; it may be A again")
    for flag, name, where in (("--a", "select_a", "A"), ("--b", "select_b", "B"), ("--only", "only", "both")):
        about = f"choose groups of {where} by harness, model or mode; repeatable"
        add(flag, dest=name, action="append", default=[], type=_choice, metavar="KEY=VALUE", help=about)
    about = "exit with 1 if B is significantly worse, or if missing results could hide that"
    add("--fail-on-regression", action="store_true", default=False, help=about)

    for add in (report.add_argument, compare.add_argument):
        add("--original", action="store_true", help="use the first verdicts, not the re-verified ones")
        add("--markdown", action="store_true", default=False, help="print Markdown")


def _choice(text: str) -> tuple[str, str]:
    key, sign, value = text.partition("=")
    if not sign:
        raise argparse.ArgumentTypeError(f"{text!r} has no key. Write harness={text}, model=... or mode=...")
    return key, value
