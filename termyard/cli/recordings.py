"""The `forge` commands that fetch and read recordings."""

from typing import Any

from termyard.api import recordings
from termyard.cli.main import OK
from termyard.cli.output import write, write_json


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
