"""The commands that go back to recorded episodes."""

from termyard.cli.syntax import ENDPOINTS, EPISODE_ID, LATEST_RUN, TASK_FOLDERS, Commands


def declare(commands: Commands) -> None:
    add = commands.add("revisiting.reverify", "run today's tests on a run's final states").add_argument
    add("run", **LATEST_RUN)
    add("--tasks", **TASK_FOLDERS, required=True, help="today's tasks; repeatable")
    add("--replay", action="store_true", help="replay the episodes whose files alone are not enough")
    add("-n", "--concurrency", type=int, metavar="N", help="episodes at once (default: the run's)")

    add = commands.add(
        "revisiting.replay", "play an episode again on its recorded model replies"
    ).add_argument
    add("episode", **EPISODE_ID)
    add("--tasks", **TASK_FOLDERS, default=[], help="use today's version of its task")

    add = commands.add("revisiting.fork", "replay an episode up to an event, then go on live").add_argument
    add("episode", **EPISODE_ID)
    add("--at", type=int, required=True, metavar="SEQ", help="the last event to keep")
    add("-m", "--model", metavar="MODEL", help="go on with this model")
    add("--say", metavar="TEXT", help="the user says this next, or in place of a message at SEQ")
    add("--endpoints", **ENDPOINTS)
    add("--max-cost", type=float, metavar="USD", help="stop the fork there")
