"""The `forge` command that builds tasks from recordings."""

from termyard.cli.syntax import Commands


def declare(forge: Commands) -> None:
    parser = forge.add("building.build", "make validated tasks from recordings; run it again to resume")
    add = parser.add_argument
    add("recordings", nargs="+", metavar="FILE", help="a recording, a folder of them, or a termyard log")
    add("--out", required=True, metavar="DIR", help="the folder for the tasks")
    add(
        "-m", "--model", metavar="MODEL", help="without one, instructions are drafts and nothing is installed"
    )
    add("--endpoints", metavar="FILE", help="a TOML file of further providers and prices")
    add("--max-cost", type=float, metavar="USD", help="for all the work on this folder")
    add("--repairs", type=int, metavar="N", help="for each stage that repairs (default: 3)")
    add("-n", "--concurrency", type=int, metavar="N", help="recordings at once (default: 4)")
    add = parser.add_argument_group("sandbox").add_argument
    add(
        "--sandbox", type=str.lower, choices=["docker", "native"], help="default: docker if an engine answers"
    )
    add(
        "--image",
        metavar="NAME|host",
        help="what tasks start from (default: ubuntu:24.04; without Docker, host)",
    )
    add(
        "--network",
        type=str.lower,
        choices=["none", "host"],
        help="with host, work may use this machine's network",
    )
    add("--command-timeout", type=float, metavar="S", help="for one run of a solution (default: 300)")
