"""The commands' names and flags, by area. Each names its handler, which is imported only when it is called."""

import argparse
from typing import Any

LATEST_RUN: dict[str, Any] = {"nargs": "?", "default": None, "metavar": "RUN", "help": "default: the latest"}
EPISODE_ID: dict[str, Any] = {"metavar": "EPISODE", "help": "its id, or the start of it"}
ENDPOINTS: dict[str, Any] = {"metavar": "FILE", "help": "a TOML file of further providers and prices"}
SANDBOX: dict[str, Any] = {"type": str.lower, "choices": ["docker", "native"]}
NETWORK: dict[str, Any] = {"type": str.lower, "choices": ["none", "host"]}
TASK_FOLDERS: dict[str, Any] = {"dest": "folders", "action": "append", "metavar": "TASKS"}


class Commands:
    def __init__(self, parser: argparse.ArgumentParser, *, required: bool = False) -> None:
        self._commands = parser.add_subparsers(metavar="COMMAND", required=required)

    def group(self, name: str, summary: str) -> "Commands":
        """A command that only holds further commands."""
        parser = self._commands.add_parser(
            name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.", allow_abbrev=False
        )
        return Commands(parser, required=True)

    def add(self, handler: str, summary: str, *, db: bool = True) -> argparse.ArgumentParser:
        """`handler` is MODULE.FUNCTION under `termyard.cli`, and the function names the command."""
        # An option that is not given is left out, so that a file's value or the API's default holds.
        parser = self._commands.add_parser(
            handler.partition(".")[2].rstrip("_"),
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
        )
        parser.set_defaults(handler=handler)
        add = parser.add_argument
        add("--json", dest="as_json", action="store_true", default=False, help="print one JSON document")
        if db:
            add("--db", metavar="FILE", default="termyard.db", help="the log (default: termyard.db)")
        return parser


def add_task_options(parser: argparse.ArgumentParser, count: str) -> None:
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
