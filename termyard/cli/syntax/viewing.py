"""The command that serves the viewer."""

from termyard.cli.syntax import Commands


def declare(commands: Commands) -> None:
    pass
