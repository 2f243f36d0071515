"""The operation that joins logs."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from termyard.api.options import DEFAULT_DB, StrPath, as_paths
from termyard.engine.run.lock import run_lock
from termyard.store import merge as merging
from termyard.store.errors import InputError
from termyard.store.log import Log
from termyard.store.merge import Merged as Merged


def merge(files: StrPath | Sequence[StrPath], *, db: StrPath = DEFAULT_DB) -> Merged:
    """Add to the log `db` all that the other logs hold and it lacks. Doing so again changes nothing."""
    into, paths = Path(db), [Path(it) for it in as_paths(files)]
    if not paths:
        raise InputError("Name the logs to merge.")
    names: set[str] = set()
    for path in paths:
        if not path.is_file() or not path.stat().st_size:
            raise InputError(f"{path}: there is no log here, so nothing was merged. Check the path.")
    # A pattern such as *.db finds the log itself too.
    paths = [path for path in paths if not (into.exists() and path.samefile(into))]
    for path in paths:
        with Log(path) as source:
            names.update(source.run_names())
    with ExitStack() as locks:
        for name in names:  # An engine at work on the run would not learn of the episodes that arrive.
            locks.enter_context(run_lock(into, name))
        return merging.merge(into, paths)
