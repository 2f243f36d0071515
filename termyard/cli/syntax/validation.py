"""The command that validates tasks."""

from termyard.cli.syntax import NETWORK, SANDBOX, Commands, add_task_options


def declare(commands: Commands) -> None:
    parser = commands.add("validation.validate", "show that tasks can be solved, and not passed with less")
    add_task_options(parser, "+")
    add = parser.add_argument
    add("--sandbox", **SANDBOX, help="default: docker if an engine answers")
    add("--image", metavar="NAME|host", help="use this image for every task")
    add("--network", **NETWORK, help="override the tasks' network policy")
    add("--env", action="append", metavar="NAME[=VALUE]", help="pass a variable in; the log masks its value")
    add("--timeout-multiplier", type=float, metavar="X", help="scale the tasks' own time limits")
    add("--repeats", type=int, metavar="N", help="further plays of the reference (default: 2, or 6 if quick)")
    add("--cuts", type=int, metavar="N", help="incomplete solutions to make of each reference (default: 8)")
    add("-n", "--concurrency", type=int, metavar="N", help="episodes at once (default: 8)")
