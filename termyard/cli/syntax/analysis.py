"""The commands that compute figures."""

from termyard.cli.syntax import Commands


def declare(commands: Commands) -> None:
    report = commands.add("analysis.report", "show pass rates")
    report.add_argument("runs", nargs="*", default=[], metavar="RUN", help="default: the latest")
