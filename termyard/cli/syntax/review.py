"""The `forge` command with which a person accepts or rejects tasks."""

from termyard.cli.syntax import Commands


def declare(forge: Commands) -> None:
    add = forge.add(
        "review.review", "accept or reject tasks, to form a verified subset", db=False
    ).add_argument
    add("folder", metavar="DIR", help="a folder of tasks; with no flag, on a terminal, each is shown in turn")
    add("--accept", action="append", metavar="GLOB", help="tasks whose name matches; repeatable")
    add("--reject", action="append", metavar="GLOB", help="likewise; it wins over --accept")
    add("--note", metavar="TEXT", help="keep this with the decisions")
    add("--list", dest="only_list", action="store_true", help="ask nothing, and show each task's status")
