"""The `forge` commands that fetch and read recordings."""

from termyard.cli.syntax import Commands


def declare(forge: Commands) -> None:
    add = forge.add(
        "recordings.commands", "list the commands of a recording, with their outputs", db=False
    ).add_argument
    add("file", metavar="FILE", help="an asciicast, a recording.txt or its folder, or a termyard log")
    add("--episode", metavar="EPISODE", help="of a log: this episode")
    add("--run", metavar="RUN", help="of a log: this run's episodes (default: the latest run)")

    add = forge.add(
        "recordings.collect", "save public transcripts from an asciinema server", db=False
    ).add_argument
    add("server", metavar="SERVER", help="its address; read its terms first")
    add("--out", required=True, metavar="DIR", help="recordings that are already there are not fetched again")
    add("--listing", type=str.lower, choices=["recent", "featured", "popular"], help="default: recent")
    add("--limit", type=int, metavar="N", help="look at the first N of the listing (default: 100)")
    add("--delay", type=float, metavar="S", help="seconds between requests (default: 2; at least 1)")
