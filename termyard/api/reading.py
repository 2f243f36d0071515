"""The operations that only look. They need no sandbox, and are safe while a run goes on."""

from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec import Struct

from termyard.api.options import DEFAULT_DB, StrPath, as_paths
from termyard.store import integrity
from termyard.store.errors import InputError
from termyard.store.events import Record
from termyard.store.log import Episode, Log, Run


class TaskSummary(Struct, frozen=True):
    name: str
    category: str | None
    scenarios: list[str]
    tags: list[str]
    steps: int
    path: str
    warnings: list[str]


def runs(*, db: StrPath = DEFAULT_DB) -> list[Run]:
    """Oldest first."""
    with Log(Path(db)) as log:
        return log.runs()


def episodes(
    run: str | None = None, *, db: StrPath = DEFAULT_DB, everything: bool = False, original: bool = False
) -> list[Episode]:
    """Of the latest run by default. `everything` adds replays, forks and the tries that were redone.

    `original` gives the first verdicts, as if nothing had been verified again.
    """
    with Log(Path(db)) as log:
        return log.episodes(log.run(run), replaced=everything, derived=everything, original=original)


def episode(episode: str, *, db: StrPath = DEFAULT_DB) -> Episode:
    """By its id, or any start of it that no other episode shares."""
    with Log(Path(db)) as log:
        return log.episode(episode)


def events(episode: str, *, db: StrPath = DEFAULT_DB) -> list[Record]:
    with Log(Path(db)) as log:
        return list(log.records(log.episode(episode).id))


def check(*, db: StrPath = DEFAULT_DB, rebuild: bool = False) -> integrity.Integrity:
    """Check the log's integrity. With `rebuild`, first make the summary tables again from the events."""
    with Log(Path(db)) as log:
        if rebuild:
            integrity.rebuild(log)
        return integrity.check(log)


def tasks(
    tasks: StrPath | Sequence[StrPath],
    *,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    on_broken: Callable[[str], None] | None = None,
) -> list[TaskSummary]:
    """A broken task raises `InputError`, unless `on_broken` takes its message."""
    from termyard.engine.tasks.load import discover

    found = discover(as_paths(tasks), include=include, exclude=exclude)
    messages = [message for _, message in found.broken]
    if on_broken:
        for message in messages:
            on_broken(message)
    elif messages:
        raise InputError("\n".join(messages))
    return [
        TaskSummary(
            task.name,
            task.category,
            list(task.interaction.scenarios if task.interaction else ()),
            list(task.tags),
            len(task.steps),
            str(task.folder.origin),
            [*task.warnings, *task.unsupported],
        )
        for task in found.tasks
    ]
