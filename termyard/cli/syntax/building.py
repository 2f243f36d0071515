"""The `forge` commands that make tasks."""

import argparse

from termyard.cli.syntax import ENDPOINTS, NETWORK, SANDBOX, Commands, add_task_options

_LOGS = "a recording, a folder of them, or a termyard log"
_BASE_IMAGE = "what tasks start from (default: ubuntu:24.04; without Docker, host)"


def declare(forge: Commands) -> None:
    _declare_build(forge)
    _declare_skills(forge)
    _declare_interactive(forge)


def _declare_build(forge: Commands) -> None:
    parser = forge.add("building.build", "make validated tasks from recordings; run it again to resume")
    add = parser.add_argument
    add("recordings", nargs="+", metavar="FILE", help=_LOGS)
    add(
        "-m", "--model", metavar="MODEL", help="without one, instructions are drafts and nothing is installed"
    )
    add("--command-timeout", type=float, metavar="S", help="for one run of a solution (default: 300)")
    _add_forge_options(parser, _BASE_IMAGE)


def _declare_skills(forge: Commands) -> None:
    parser = forge.add("building.skills", "learn skills from logs, and build new tasks of known difficulty")
    add = parser.add_argument
    add("logs", nargs="+", metavar="FILE", help=_LOGS)
    add("-m", "--model", required=True, metavar="MODEL", help="writes the skills and the tasks")
    add("--max-tasks", type=int, metavar="N", help="one for each of the N commonest skills (default: 20)")
    add("--harden", type=int, metavar="N", help="further skills to try on an easy task (default: 1)")
    _add_forge_options(parser, _BASE_IMAGE)
    _add_agent_options(parser, max_steps=50)


def _declare_interactive(forge: Commands) -> None:
    parser = forge.add("building.interactive", "copy tasks, and give each a simulated user with six probes")
    add_task_options(parser, "+")
    add = parser.add_argument
    add("-m", "--model", required=True, metavar="MODEL", help="writes, reviews and judges the scripts")
    add(
        "--keep",
        action="append",
        type=str.lower,
        choices=["easy", "medium", "hard"],
        help="a difficulty to keep; repeatable (default: medium and hard)",
    )
    _add_forge_options(parser, "use this image for every task")
    _add_agent_options(parser, max_steps=100)


def _add_forge_options(parser: argparse.ArgumentParser, image: str) -> None:
    add = parser.add_argument
    add("--out", required=True, metavar="DIR", help="the folder for the tasks")
    add("--endpoints", **ENDPOINTS)
    add("--max-cost", type=float, metavar="USD", help="for all the work on this folder")
    add("--repairs", type=int, metavar="N", help="for each stage that repairs (default: 3)")
    add("-n", "--concurrency", type=int, metavar="N", help="items at once (default: 4)")
    add = parser.add_argument_group("sandbox").add_argument
    add("--sandbox", **SANDBOX, help="default: docker if an engine answers")
    add("--image", metavar="NAME|host", help=image)
    add("--network", **NETWORK, help="with host, work may use this machine's")


def _add_agent_options(parser: argparse.ArgumentParser, max_steps: int) -> None:
    add = parser.add_argument_group("the agents that try each task").add_argument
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
        metavar="NAME",
        help="repeatable (default: shell)",
    )
    add("-k", "--attempts", type=int, metavar="N", help="by each agent (default: 4)")
    add("--max-steps", type=int, metavar="N", help=f"model calls in one attempt (default: {max_steps})")
