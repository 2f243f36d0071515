"""Parses the command line. It imports nothing heavy, so that `--help` is instant."""

import argparse
import errno
import gc
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NoReturn

from termyard.cli.syntax import (
    Commands,
    analysis,
    exchange,
    forge,
    harnesses,
    merging,
    reading,
    revisiting,
    running,
    scoring,
    validation,
    viewing,
)
from termyard.store.errors import TermyardError

OK, INCOMPLETE, BAD_INPUT = 0, 1, 2


def program() -> NoReturn:
    """The command as a process of its own, where it may tune the collector."""
    # Importing an SDK makes many objects that last, and by default each 700 of them start a collection.
    gc.set_threshold(10_000, 3, 10)
    code = main()
    gc.freeze()  # Or the interpreter would go through them all once more on its way out.
    sys.exit(code)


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
        _drop_output()
        return OK
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        _drop_output()
        print(f"termyard: {error.strerror}. Free some disk space, and try again.", file=sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt:
        return INCOMPLETE
    return code


def _drop_output() -> None:
    """Or Python would try to write it again as it exits."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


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
    commands = Commands(parser)
    areas = (
        running,
        reading,
        viewing,
        analysis,
        scoring,
        revisiting,
        exchange,
        merging,
        harnesses,
        validation,
    )
    for area in (*areas, forge):
        area.declare(commands)
    return parser
