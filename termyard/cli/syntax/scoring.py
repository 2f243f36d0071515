"""The commands that score a run again, and check a judge."""

import argparse

from termyard.cli.syntax import ENDPOINTS, LATEST_RUN, SANDBOX, TASK_FOLDERS, Commands


def declare(commands: Commands) -> None:
    _score(commands)
    _calibrate(commands)


def _score(commands: Commands) -> None:
    add = commands.add("scoring.score", "score a run again, from the log alone").add_argument
    add("run", **LATEST_RUN)
    add(
        "--scorer",
        dest="scorers",
        action="append",
        metavar="SCORER",
        help="NAME or FILE.py:FUNCTION; repeatable (default: collab)",
    )
    add("--judge-model", metavar="MODEL", help="provider/name (default: the one that last judged the run)")
    add("--votes", type=int, metavar="N", help="ask the judge N times, and take the majority")
    add(
        "--offline",
        action="store_true",
        help="call no model: use recorded replies, and name the missing ones",
    )
    add("--tasks", **TASK_FOLDERS, help="take the checklists from these tasks")
    add("--endpoints", **ENDPOINTS)
    add(
        "--general",
        action=argparse.BooleanOptionalAction,
        help="also judge the six scenarios that have no probe",
    )
    add("-n", "--concurrency", type=int, metavar="N", help="episodes before the judge at once (default: 16)")


def _calibrate(commands: Commands) -> None:
    add = commands.add(
        "calibration.calibrate", "check a judge against episodes with known verdicts"
    ).add_argument
    add("--judge-model", metavar="MODEL", required=True, help="provider/name")
    add("--votes", type=int, metavar="N", help="ask the judge N times, and take the majority")
    add("--endpoints", **ENDPOINTS)
    add("--max-cost", type=float, metavar="USD", help="start no call once this much is spent")
    add("-n", "--concurrency", type=int, metavar="N", help="episodes before the judge at once (default: 4)")
    add("--sandbox", **SANDBOX, help="default: native, where it works")
    add("--image", metavar="NAME|host", help="play the episodes in this image")
