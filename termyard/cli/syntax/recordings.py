"""The `forge` commands that fetch and read recordings."""

from termyard.cli.syntax import Commands


def declare(forge: Commands) -> None:
    add = forge.add(
        "recordings.commands", "list the commands of a recording, with their outputs", db=False
    ).add_argument
    add("file", metavar="FILE", help="an asciicast, a recording.txt or its folder, or a termyard log")
    add("--episode", metavar="EPISODE", help="of a log: this episode")
    add("--run", metavar="RUN", help="of a log: this run's episodes (default: the latest run)")
