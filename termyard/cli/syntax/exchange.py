"""The commands that take runs out of a log, and into one."""

from termyard.cli.syntax import LATEST_RUN, Commands

FORMATS = ("csv", "jsonl", "parquet", "atif", "cast", "html")


def declare(commands: Commands) -> None:
    add = commands.add("exchange.export", "write a run in a format that other tools read").add_argument
    add("run", **LATEST_RUN)
    add(
        "--format",
        required=True,
        type=str.lower,
        choices=FORMATS,
        help="a table, trajectories, terminal recordings or a report",
    )
    add("--out", required=True, metavar="PATH", help="a file; for a run as atif or cast, a folder")
    add("--episode", metavar="EPISODE", help="only this one: its id, or the start of it")
    add("--events", action="store_true", help="with jsonl: add each episode's events")

    add = commands.add("exchange.import_", "make a run of a job that Harbor ran").add_argument
    add("job", metavar="JOB", help="the job's folder, which holds a folder for each trial")
    add("--name", metavar="RUN", help="the run's name (default: the folder's)")
