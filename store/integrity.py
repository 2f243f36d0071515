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
            found = log.query("PRAGMA integrity_check")
            problems += (f"SQLite: {line}" for (line,) in found if line != "ok")
            ((count,),) = log.query("SELECT count(*) FROM events")
            # Against damaged events, a comparison of the summaries says nothing.
            problems.extend(list(_events(log)) or _summaries(log))
            problems.extend(_blobs(log))
    except LogError as error:
        problems.append(str(error))
    return Integrity(not problems, count, list(dict.fromkeys(problems)))


def rebuild(log: Log) -> None:
    """Make the summary tables again from the events. If those are damaged, the summaries are left as evidence."""
    with schema.named_errors(log.path), schema.transaction(log.db):
        if any(_events(log)):
            return
        for table in projections.TABLES:
            log.db.execute(f"DELETE FROM {table}")
        _project_all(log, log.db)


def _project_all(log: Log, db: sqlite3.Connection) -> None:
    for record in log.records_of(projections.PROJECTED):
        projections.project(db, record)


def _events(log: Log) -> Iterator[str]:
    yield from _streams(log)
    # The hash leaves out `id`, which a merge changes. The summaries are made in its order.
    for stream, seq in log.query(
        "SELECT b.stream, b.seq FROM events a JOIN events b ON b.stream = a.stream AND b.seq = a.seq + 1"
        " WHERE b.id < a.id"
    ):
        yield f"{stream}: event {seq} is out of order"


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
    for digest, size in log.query("SELECT hash, size FROM blobs"):
        try:
            if len(log.blob(str(digest))) != size:
                yield f"blob {digest[:12]} is listed with the wrong size"
        except LogError as error:
            yield str(error)


def _summaries(log: Log) -> Iterator[str]:
    with closing(sqlite3.connect("", isolation_level=None)) as fresh:
        schema.migrate(fresh)
        layout = "SELECT name, sql FROM sqlite_master"
        for name, _ in sorted(set(fresh.execute(layout)) - set(log.query(layout))):
            yield f"the definition of {name} was changed or removed"
        with schema.transaction(fresh):
            _project_all(log, fresh)
        for table in projections.TABLES:
            sql = f"SELECT * FROM {table}"
            for key in sorted({str(row[0]) for row in set(log.query(sql)) ^ set(fresh.execute(sql))}):
                yield f"{key}: the {table} table disagrees with the events; `termyard check --rebuild` remakes it"
