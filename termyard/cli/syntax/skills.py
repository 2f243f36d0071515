"""The `forge` command that builds new tasks from the skills in logs."""

from termyard.cli.syntax import Commands


def declare(forge: Commands) -> None:
    parser = forge.add("skills.skills", "learn skills from logs, and build new tasks of known difficulty")
    add = parser.add_argument
    add("logs", nargs="+", metavar="FILE", help="a recording, a folder of them, or a termyard log")
    add("--out", required=True, metavar="DIR", help="the folder for the tasks")
    add("-m", "--model", required=True, metavar="MODEL", help="writes the skills and the tasks")
    add("--endpoints", metavar="FILE", help="a TOML file of further providers and prices")
    add(
        "--max-tasks", type=int, metavar="N", help="one task for each of the N commonest skills (default: 20)"
    )
    add("--repairs", type=int, metavar="N", help="for each stage that repairs (default: 3)")
    add("--harden", type=int, metavar="N", help="further skills to try on an easy task (default: 1)")
    add("--max-cost", type=float, metavar="USD", help="for all the work on this folder, the agents included")
    add("-n", "--concurrency", type=int, metavar="N", help="items at once (default: 4)")
    add = parser.add_argument_group("the agents that measure difficulty").add_argument
    add(
        "--agent-model",
        dest="agent_models",
        action="append",
        metavar="MODEL",
        help="repeatable (default: -m)",
    )
    add(
        "-a",
        "--harness",
        dest="harnesses",
        action="append",
        metavar="HARNESS",
        help="repeatable (default: shell)",
    )
    add("-k", "--attempts", type=int, metavar="N", help="by each agent (default: 4)")
    add("--max-steps", type=int, metavar="N", help="model calls in one attempt (default: 50)")
    add = parser.add_argument_group("sandbox").add_argument
    add(
        "--sandbox", type=str.lower, choices=["docker", "native"], help="default: docker if an engine answers"
    )
    add("--image", metavar="NAME|host", help="the image that the tasks start from")
    add(
        "--network",
        type=str.lower,
        choices=["none", "host"],
        help="with host, builds use this machine's network",
    )
