"""The operations that take runs out of a log, and into one."""

from collections.abc import Iterable, Sequence
from functools import partial
from importlib.metadata import version
from os import fspath
from pathlib import Path
from typing import BinaryIO, Literal, get_args

import msgspec
from msgspec import Struct

from termyard.api.options import DEFAULT_DB, StrPath
from termyard.exchange import cast, importing, tables
from termyard.exchange.output import file_name, target, whole_file
from termyard.exchange.to_atif import trajectory
from termyard.store import schema
from termyard.store.errors import InputError
from termyard.store.log import Episode, Log, Run

Format = Literal["csv", "jsonl", "parquet", "atif", "cast", "html"]

_PAGE = 2000
_SUFFIXES = {"atif": ".json", "cast": ".cast"}
"""Of the formats that have a file for each episode."""


class Exported(Struct, frozen=True):
    format: Format
    episodes: int
    files: list[str]


def export(
    run: str | None = None,
    *,
    format: Format,
    out: StrPath,
    episode: str | None = None,
    events: bool = False,
    db: StrPath = DEFAULT_DB,
) -> Exported:
    """Write the latest run, the one named, or one `episode`. For a run as `atif` or `cast`, `out` is a folder.

    `events` adds each episode's events to `jsonl`.
    """
    _check(format, run, episode, events=events)
    file_each = format in _SUFFIXES and episode is None
    path = target(fspath(out), folder=file_each)
    # One snapshot, so that a run which goes on is written as it was at one moment.
    with Log(Path(db)) as log, schema.transaction(log.db, "DEFERRED"):
        one = None if episode is None else log.episode(episode)
        found = log.run(run) if one is None else _run_of(log, one)
        pages: tables.Pages = partial(log.pages, found, _PAGE) if one is None else lambda: [[one]]
        if file_each:
            files = [str(_write_own(log, format, path, it)) for page in pages() for it in page]
            return Exported(format, len(files), files)
        with whole_file(path, log.path) as file:
            if format == "html":
                from termyard.viewer.static_report import render

                file.write(render(log, [found]).encode())
            elif format == "jsonl":
                _write_lines(file, log, found, pages(), events=events)
            elif format in ("csv", "parquet"):
                (tables.write_csv if format == "csv" else tables.write_parquet)(file, found.name, pages)
            elif one:
                file.write(_document(log, format, one))
        return Exported(format, sum(map(len, pages())), [str(path)])


async def import_job(
    job: StrPath, *, name: str | None = None, db: StrPath = DEFAULT_DB
) -> importing.Imported:
    """Make a run of a Harbor job's folder. Of a job that was imported before, only the new trials are added."""
    return await importing.import_job(Path(job), Path(db), name)


def _check(format: str, run: str | None, episode: str | None, *, events: bool) -> None:
    if format not in get_args(Format):
        raise InputError(f"There is no format {format!r}. Use one of {', '.join(get_args(Format))}.")
    if episode is not None and run is not None:
        raise InputError("An episode's id says which run it is in. Give either RUN or --episode.")
    if episode is not None and format == "html":
        raise InputError("The HTML report is of a whole run. Drop --episode.")
    if events and format != "jsonl":
        raise InputError("Only JSONL can hold events. Use --format jsonl, or drop --events.")


def _run_of(log: Log, episode: Episode) -> Run:
    return log.runs("WHERE r.id = (SELECT run FROM episodes WHERE id = ?)", episode.id)[0]


def _write_own(log: Log, format: Format, folder: Path, episode: Episode) -> Path:
    with whole_file(path := folder / file_name(episode, _SUFFIXES[format]), log.path) as file:
        file.write(_document(log, format, episode))
    return path


def _document(log: Log, format: Format, episode: Episode) -> bytes:
    if format == "cast":
        return cast.make_cast(log.records_of(cast.EVENTS, episode.id)).text.encode()
    story = trajectory(episode, log.records(episode.id), f"termyard {version('termyard')}")
    return msgspec.json.format(msgspec.json.encode(story)) + b"\n"


def _write_lines(
    file: BinaryIO, log: Log, run: Run, pages: Iterable[Sequence[Episode]], *, events: bool
) -> None:
    for episode in (episode for page in pages for episode in page):
        line = {"run": run.name} | msgspec.to_builtins(episode)
        if events:
            line["events"] = [record.flat() for record in log.records(episode.id)]
        file.write(msgspec.json.encode(line) + b"\n")
