"""The command that joins logs."""

from termyard.cli.syntax import Commands


def declare(commands: Commands) -> None:
    pass
