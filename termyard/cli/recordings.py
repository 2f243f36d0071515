"""The `forge` commands that fetch and read recordings."""

import asyncio
from typing import Any

from termyard.api import recordings
from termyard.cli.main import INCOMPLETE, OK
from termyard.cli.output import say, write, write_json


def commands(file: str, as_json: bool, **options: Any) -> int:
    found = recordings.forge_commands(file, **options)
    if as_json:
        write_json(found)
        return OK
    for it in found:
        write("$ " + it.command.replace("\n", "\n> "))
        notes = ["[full screen]"] * it.full_screen + [f"[exit {it.exit_code}]"] * bool(it.exit_code)
        for line in [*it.output.splitlines(), *notes]:
            write(f"    {line}".rstrip())
    return OK


def collect(server: str, out: str, as_json: bool, **options: Any) -> int:
    found = asyncio.run(
        recordings.forge_collect(server, out=out, on_saved=lambda number: say(f"Saved {number}."), **options)
    )
    if as_json:
        write_json(found)
    else:
        for number, reason in found.skipped.items():
            write(f"Skipped {number}: {reason}.")
        write(
            f"{len(found.saved)} saved in {out}; {len(found.already)} already there; {len(found.skipped)} skipped."
        )
    if found.stopped:
        say(f"Stopped early: {found.stopped}. Run the same command later to go on.")
    return INCOMPLETE if found.stopped else OK
