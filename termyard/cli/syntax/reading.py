"""The commands that look at tasks and logs."""

from termyard.cli.syntax import EPISODE_ID, LATEST_RUN, Commands, add_task_options


def declare(commands: Commands) -> None:
    add_task_options(commands.add("listing.tasks", "list tasks, and name the broken ones", db=False), "+")
    commands.add("listing.runs", "list the runs in a log")
    episodes = commands.add("listing.episodes", "list a run's episodes")
    episodes.add_argument("run", **LATEST_RUN)
    episodes.add_argument(
        "--all", dest="everything", action="store_true", help="also replays, forks and redone tries"
    )
    episodes.add_argument("--original", action="store_true", help="the first verdicts, not re-verified ones")
    commands.add("transcript.show", "show what happened in an episode").add_argument("episode", **EPISODE_ID)
    commands.add("transcript.events", "list an episode's events").add_argument("episode", **EPISODE_ID)
    check = commands.add("listing.check", "check the log's integrity")
    check.add_argument(
        "--rebuild", action="store_true", help="first remake the summary tables from the events"
    )
