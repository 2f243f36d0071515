"""The `forge` group of commands. Each area declares its own in a module beside this one."""

from termyard.cli.syntax import Commands, building, recordings, review


def declare(commands: Commands) -> None:
    forge = commands.group("forge", "make tasks from terminal recordings, and give them a simulated user")
    recordings.declare(forge)
    building.declare(forge)
    review.declare(forge)
