"""The commands that start sandboxes."""

import argparse

from termyard.cli.syntax import ENDPOINTS, LATEST_RUN, NETWORK, SANDBOX, Commands, add_task_options


def declare(commands: Commands) -> None:
    commands.add("running.demo", "run two scripted agents on the bundled tasks")
    _add_run_options(commands.add("running.run", "run tasks with harnesses and models"))
    resume = commands.add("running.resume", "play the episodes that a run still lacks")
    resume.add_argument("run", **LATEST_RUN)
    resume.add_argument("--retry-errors", action="store_true", help="also play errored episodes again")
    _add_pace_options(resume)
    clean = commands.add("running.clean", "remove sandboxes that a killed run left behind")
    clean.add_argument("--images", action="store_true", help="also remove the images that termyard cached")
    commands.add("running.doctor", "say what this machine can run")


def _add_run_options(parser: argparse.ArgumentParser) -> None:
    add_task_options(parser, "*")
    add = parser.add_argument_group("what to run").add_argument
    add(
        "-a",
        "--harness",
        dest="harnesses",
        action="append",
        metavar="HARNESS",
        help="NAME or FILE.py:CLASS, then any ,key=value; repeatable (default: shell with -m, else oracle)",
    )
    add("-m", "--model", dest="models", action="append", metavar="MODEL", help="provider/name; repeatable")
    add("-k", "--attempts", type=int, metavar="N", help="at each task (default: 1)")
    add("--name", metavar="RUN", help="default: the date and time")
    add("-c", "--config", metavar="FILE", help="a TOML file of these options; flags win")
    add("--endpoints", **ENDPOINTS)
    add("--max-tasks", type=int, metavar="N", help="only the first N tasks")
    add("--skip-invalid", action="store_true", help="name broken tasks and run the rest")
    add("--dry-run", action="store_true", help="check everything and show the plan")
    add = parser.add_argument_group("collaboration").add_argument
    add(
        "--mode",
        type=str.lower,
        choices=["exec", "collab", "paired"],
        help="alone (default), with the task's scripted user, or both",
    )
    add("--user-model", metavar="MODEL", help="words the user's messages (default: the script's own words)")
    add("--judge-model", metavar="MODEL", help="grades the items that code cannot decide")
    add("--votes", type=int, metavar="N", help="ask the judge N times (default: 1)")
    add = parser.add_argument_group("sandbox").add_argument
    add("--sandbox", **SANDBOX, help="default: docker if an engine answers")
    add("--image", metavar="NAME|host", help="use this image for every task")
    add("--network", **NETWORK, help="override the tasks' network policy")
    add("--env", action="append", metavar="NAME[=VALUE]", help="pass a variable in; the log masks its value")
    add = parser.add_argument_group("limits for each episode").add_argument
    add("--agent-timeout", type=float, metavar="S", help="override the tasks' limit on the agent's time")
    add("--command-timeout", type=float, metavar="S", help="for one command (default: 600)")
    add("--timeout-multiplier", type=float, metavar="X", help="scale the tasks' own time limits")
    add("--max-steps", type=int, metavar="N", help="model calls; without a model, commands")
    add("--max-episode-cost", type=float, metavar="USD", help="stop the agent and verify its work")
    _add_pace_options(parser)


def _add_pace_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the whole run").add_argument
    add("-n", "--concurrency", type=int, metavar="N", help="episodes at once (default: 16)")
    add("--max-cost", type=float, metavar="USD", help="stop the run; `resume` can go on with more")
    add("--retries", type=int, metavar="N", help="for an infrastructure error (default: 2)")
    add("--min-free-mb", type=int, metavar="MB", help="start no episode with less memory free (default: 512)")
    add = parser.add_argument_group("several machines").add_argument
    add("--ray", metavar="ADDRESS|local", help="play on a Ray cluster, or on all cores of this machine")
    add("--shard", metavar="I/N", help="play only the Ith of N equal parts; `merge` joins their logs")
