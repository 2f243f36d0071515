"""Finds edits, gaps, cut tails, lost blobs, and summaries that disagree with the events."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import groupby

from msgspec import Struct

from termyard.store import codec, projections, schema
from termyard.store import events as ev
from termyard.store.errors import LogError
from termyard.store.log import Log


class Integrity(Struct, frozen=True):
    ok: bool
    events: int
    problems: list[str]


def check(log: Log) -> Integrity:
    problems: list[str] = []
    count = 0
    try:
        # One snapshot, so that a run which is being written looks whole.
        with schema.named_errors(log.path), schema.transaction(log.db, "DEFERRED"):
            problems += (f"SQLite: {line}" for (line,) in log.query("PRAGMA quick_check") if line != "ok")
            ((count,),) = log.query("SELECT count(*) FROM events")
            for finder in (_streams, _blobs, _summaries):
                problems.extend(finder(log))
    except LogError as error:
        problems.append(str(error))
    return Integrity(not problems, count, list(dict.fromkeys(problems)))


def rebuild(log: Log) -> None:
    """Make the summary tables again from the events."""
    with schema.named_errors(log.path), schema.transaction(log.db):
        for table in projections.TABLES:
            log.db.execute(f"DELETE FROM {table}")
        _project_all(log, log.db)


def _project_all(log: Log, db: sqlite3.Connection) -> None:
    for record in log.records_of(projections.PROJECTED):
        projections.project(db, record)


def _streams(log: Log) -> Iterator[str]:
    seals: dict[str, str] = {}
    receipts: dict[str, str] = {}
    for stream, rows in groupby(log.rows("ORDER BY stream, seq"), lambda row: row.stream):
        try:
            for row, event in _follow_chain(log, rows):
                if isinstance(event, ev.EpisodeFinished):
                    seals[stream] = row.hash
                elif isinstance(event, ev.EpisodeSealed):
                    receipts[event.episode] = event.hash
                elif stream in seals:
                    yield f"{stream}: event {row.seq} comes after the seal"
                for file in getattr(event, "files", ()):
                    if file.blob and not any(log.query("SELECT 1 FROM blobs WHERE hash = ?", file.blob)):
                        yield f"{stream}: event {row.seq} needs the content of {file.path}, which is missing"
        except LogError as error:
            yield f"{stream}: {error}"
    for episode in sorted(seals.keys() | receipts.keys()):
        if episode not in seals:
            yield f"{episode}: the episode was sealed, but its events do not reach the seal"
        elif seals[episode] != receipts.get(episode):
            yield f"{episode}: its batch holds no receipt that matches the seal"


def _follow_chain(log: Log, rows: Iterable[codec.Row]) -> Iterator[tuple[codec.Row, ev.Event]]:
    previous = ""
    for seq, row in enumerate(rows, 1):
        if row.seq != seq:
            raise LogError(f"event {seq} is missing")
        if not isinstance(row.body, str) or codec.chain_hash(previous, row) != row.hash:
            raise LogError(f"event {seq} was changed after it was written")
        previous = row.hash
        yield row, codec.decode(row, log.blob)


def _blobs(log: Log) -> Iterator[str]:
    for (digest,) in log.query("SELECT hash FROM blobs"):
        try:
            log.blob(digest)
        except LogError as error:
            yield str(error)


def _summaries(log: Log) -> Iterator[str]:
    with closing(sqlite3.connect("", isolation_level=None)) as fresh:
        schema.migrate(fresh)
        with schema.transaction(fresh):
            _project_all(log, fresh)
        for table in projections.TABLES:
            sql = f"SELECT * FROM {table}"
            for key in sorted({str(row[0]) for row in set(log.query(sql)) ^ set(fresh.execute(sql))}):
                yield f"{key}: the {table} table disagrees with the events; `termyard check --rebuild` remakes it"
