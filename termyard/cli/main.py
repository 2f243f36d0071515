"""Parses the command line. It imports nothing heavy, so that `--help` is instant."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from termyard.store.errors import TermyardError

OK, INCOMPLETE, BAD_INPUT = 0, 1, 2


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments, strays = parser.parse_known_args(argv)
    if "tasks" in arguments and not any(word.startswith("-") for word in strays):
        arguments.tasks += strays  # Tasks may stand on both sides of a flag.
    elif strays:
        parser.error(f"unrecognized arguments: {' '.join(strays)}")
    options = vars(arguments)
    if not (handler := options.pop("handler", None)):
        parser.print_help(sys.stderr)
        return BAD_INPUT
    module, _, name = handler.partition(".")
    try:
        code: int = getattr(import_module(f"termyard.cli.{module}"), name)(**options)
        sys.stdout.flush()
    except TermyardError as error:
        from termyard.cli.output import say

        say(f"termyard: {error}")
        return BAD_INPUT
    except BrokenPipeError:  # As in `termyard events ID | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return OK
    except KeyboardInterrupt:
        return INCOMPLETE
    return code


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version

        print(f"termyard {version('termyard')}")
        parser.exit()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="termyard",
        description="Evaluate terminal agents. Start with `termyard demo`.",
        epilog="Exit codes: 0 all went through; 1 an episode errored or is unfinished, or a check failed; 2 bad input.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--version", action=_Version, nargs=0, default=argparse.SUPPRESS, help="show the version"
    )
    commands = parser.add_subparsers(metavar="COMMAND")

    def command(handler: str, summary: str, *, db: bool = True) -> argparse.ArgumentParser:
        # An option that is not given is left out, so that a file's value or the API's default holds.
        sub = commands.add_parser(
            handler.partition(".")[2],
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
        )
        sub.set_defaults(handler=handler)
        sub.add_argument(
            "--json", dest="as_json", action="store_true", default=False, help="print one JSON document"
        )
        if db:
            sub.add_argument(
                "--db", metavar="FILE", default="termyard.db", help="the log (default: termyard.db)"
            )
        return sub

    latest: dict[str, Any] = {"nargs": "?", "default": None, "metavar": "RUN", "help": "default: the latest"}
    by_id: dict[str, Any] = {"metavar": "EPISODE", "help": "its id, or the start of it"}

    command("running.demo", "run two scripted agents on the bundled tasks")
    _add_run_options(command("running.run", "run tasks with harnesses and models"))
    sub = command("running.resume", "play the episodes that a run still lacks")
    sub.add_argument("run", **latest)
    sub.add_argument("--retry-errors", action="store_true", help="also play errored episodes again")
    _add_pace_options(sub)
    command("listing.runs", "list the runs in a log")
    sub = command("listing.tasks", "list tasks, and name the broken ones", db=False)
    _add_task_options(sub, "+")
    sub = command("listing.episodes", "list a run's episodes")
    sub.add_argument("run", **latest)
    sub.add_argument("--all", dest="replaced", action="store_true", help="also the tries that were redone")
    command("transcript.show", "show what happened in an episode").add_argument("episode", **by_id)
    command("transcript.events", "list an episode's events").add_argument("episode", **by_id)
    command("listing.report", "show pass rates").add_argument(
        "runs", nargs="*", default=[], metavar="RUN", help=latest["help"]
    )
    sub = command("listing.check", "check the log's integrity")
    sub.add_argument(
        "--rebuild", action="store_true", help="first make the summary tables again from the events"
    )
    sub = command("running.clean", "remove sandboxes that a killed run left behind")
    sub.add_argument(
        "--images", action="store_true", help="also remove the images that termyard built or cached"
    )
    command("running.doctor", "say what this machine can run")
    return parser


def _add_task_options(parser: argparse.ArgumentParser, count: str) -> None:
    add = parser.add_argument
    add(
        "tasks",
        nargs=count,
        default=[],
        metavar="TASKS",
        help="a task folder, a folder of them, or `builtin`",
    )
    add("-i", "--include", action="append", metavar="GLOB", help="only tasks whose name matches; repeatable")
    add("-x", "--exclude", action="append", metavar="GLOB", help="no tasks whose name matches; repeatable")


def _add_run_options(parser: argparse.ArgumentParser) -> None:
    _add_task_options(parser, "*")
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
    add("--mode", type=str.lower, choices=["exec"], help="exec: the agent works alone")
    add("-k", "--attempts", type=int, metavar="N", help="at each task (default: 1)")
    add("--name", metavar="RUN", help="default: the date and time")
    add("-c", "--config", metavar="FILE", help="a TOML file of these options; flags win")
    add("--endpoints", metavar="FILE", help="a TOML file of further providers and prices")
    add("--max-tasks", type=int, metavar="N", help="only the first N tasks")
    add("--skip-invalid", action="store_true", help="name broken tasks and run the rest")
    add("--dry-run", action="store_true", help="check everything and show the plan")
    add = parser.add_argument_group("sandbox").add_argument
    add(
        "--sandbox", type=str.lower, choices=["docker", "native"], help="default: docker if an engine answers"
    )
    add("--image", metavar="NAME|host", help="use this image for every task")
    add("--network", type=str.lower, choices=["none", "host"], help="override the tasks' network policy")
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
