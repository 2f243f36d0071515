"""The commands that take runs out of a log, and into one."""

from termyard.cli.syntax import Commands


def declare(commands: Commands) -> None:
    pass
