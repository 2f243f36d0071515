"""The `harness` group of commands."""

from termyard.cli.syntax import SANDBOX, Commands


def declare(commands: Commands) -> None:
    group = commands.group("harness", "list, start and check harnesses")
    group.add("harnesses.list_", "list the installed harnesses", db=False)
    add = group.add("harnesses.new", "write a package with a working harness", db=False).add_argument
    add("name", metavar="NAME", help="its name for -a, such as my-agent")
    add("--out", metavar="DIR", help="default: ./NAME")
    add = group.add("harnesses.check", "try a harness against a scripted model", db=False).add_argument
    add("harness", metavar="HARNESS", help="NAME or FILE.py:CLASS, then any ,key=value")
    add("--sandbox", **SANDBOX, help="default: native if it works")
    add("--image", metavar="NAME|host", help="default: host on native, python:3.12-slim on docker")
    add("--db", metavar="FILE", help="keep the episodes in this log")
