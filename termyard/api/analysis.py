"""The operations that compute figures from the log."""

from pathlib import Path

from termyard.api.options import DEFAULT_DB, StrPath
from termyard.scorers import report as reporting
from termyard.store.log import Log


def report(*runs: str, db: StrPath = DEFAULT_DB) -> reporting.Report:
    """Of the latest run by default. Runs stay apart, each with its own groups."""
    with Log(Path(db)) as log:
        return reporting.report(log, [log.run(name) for name in dict.fromkeys(runs)] or [log.run()])
