"""The `forge` group of commands. Each area declares its own in a module beside this one."""

from termyard.cli.syntax import Commands, recordings


def declare(commands: Commands) -> None:
    forge = commands.group("forge", "make tasks from terminal recordings")
    recordings.declare(forge)
