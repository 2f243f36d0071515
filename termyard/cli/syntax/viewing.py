"""The command that serves the viewer."""

from termyard.cli.syntax import Commands


def declare(commands: Commands) -> None:
    view = commands.add("viewing.view", "look at a log in the browser, also while a run goes on")
    view.add_argument("--port", type=int, metavar="N", help="default: 8377; 0 takes any free one")
