"""The command that joins logs."""

from termyard.cli.syntax import Commands


def declare(commands: Commands) -> None:
    merge = commands.add("merging.merge", "add what other logs hold to this one")
    merge.add_argument("files", nargs="+", metavar="FILE", help="a log, such as a shard's")
