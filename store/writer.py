"""The one writer: it gathers rows from every episode and commits them in groups, off the event loop."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

import anyio
import anyio.to_thread
import zstandard

from termyard.store import schema
from termyard.store.codec import Row
from termyard.store.errors import LogError, first_error
from termyard.store.events import Record
from termyard.store.projections import PROJECTED, project

COMMIT_DELAY_SEC = 0.05
QUEUE_BYTES = 8 << 20
"""Whoever queues more than this waits for the commit."""
_ROWS_PER_STATEMENT = 500


@dataclass
class _Group:
    rows: list[Row] = field(default_factory=list)
    projected: list[Record] = field(default_factory=list)
    blobs: dict[str, bytes] = field(default_factory=dict)
    size: int = 0
    begun: anyio.Event = field(default_factory=anyio.Event)
    urgent: anyio.Event = field(default_factory=anyio.Event)
    done: anyio.Event = field(default_factory=anyio.Event)


class Writer:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._db = schema.connect(path, create=True)
        self._db.execute("PRAGMA synchronous = FULL")
        self._group = _Group()
        self._failure: LogError | None = None
        self._compressor = zstandard.ZstdCompressor()

    def add(self, row: Row, record: Record) -> None:
        group = self._open_group(len(row.body) + 200)
        group.rows.append(row)
        if isinstance(record.event, PROJECTED):
            group.projected.append(record)

    def add_blob(self, digest: str, data: bytes) -> None:
        self._open_group(len(data)).blobs[digest] = data

    async def make_room(self) -> None:
        """Back-pressure: wait while the queue is full."""
        if self._group.size > QUEUE_BYTES:
            await self.commit()

    async def commit(self) -> None:
        """Return once all that was added so far is on disk."""
        group = self._open_group(0)
        group.urgent.set()
        await group.done.wait()
        if self._failure:
            raise self._failure

    def close(self) -> None:
        self._db.close()

    def _open_group(self, size: int) -> _Group:
        if self._failure:
            raise self._failure
        self._group.size += size
        self._group.begun.set()
        return self._group

    async def _commit_groups(self, scope: anyio.CancelScope) -> None:
        own_thread = anyio.CapacityLimiter(1)
        with scope:
            while not self._failure:
                group = self._group
                await group.begun.wait()
                with anyio.move_on_after(COMMIT_DELAY_SEC):
                    await group.urgent.wait()
                self._group = _Group()
                try:
                    await anyio.to_thread.run_sync(self._write, group, limiter=own_thread)
                except Exception as error:
                    # Nothing more is written, or the chains would have gaps. Whoever waits must hear of it.
                    self._failure = error if isinstance(error, LogError) else self._unforeseen(error)
                    self._group.done.set()
                group.done.set()

    def _unforeseen(self, cause: Exception) -> LogError:
        error = LogError(f"{self.path}: an event could not be stored ({cause!r}). Run `termyard resume`.")
        error.__cause__ = cause
        return error

    def _write(self, group: _Group) -> None:
        db = self._db
        with schema.named_errors(self.path), schema.transaction(db):
            for digest, data in group.blobs.items():
                if not db.execute("SELECT 1 FROM blobs WHERE hash = ?", (digest,)).fetchone():
                    packed = self._compressor.compress(data)
                    db.execute("INSERT INTO blobs VALUES (?, ?, ?)", (digest, len(data), packed))
            # One statement for many rows: each step gives up the GIL, and a busy loop is slow to return it.
            for start in range(0, len(group.rows), _ROWS_PER_STATEMENT):
                rows = group.rows[start : start + _ROWS_PER_STATEMENT]
                values = ",".join(["(NULL,?,?,?,?,?,?,?,?,?)"] * len(rows))
                db.execute(f"INSERT INTO events VALUES {values}", list(chain.from_iterable(rows)))
            for record in group.projected:
                project(db, record)


@asynccontextmanager
async def open_writer(path: Path) -> AsyncIterator[Writer]:
    """All that was added is committed on the way out, also after an error or a cancellation."""
    # Shielded, so that episodes which are being cancelled can still record how they ended.
    scope = anyio.CancelScope(shield=True)
    with closing(Writer(path)) as writer:
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(writer._commit_groups, scope)
                try:
                    yield writer
                finally:
                    try:
                        with anyio.CancelScope(shield=True):
                            await writer.commit()
                    finally:
                        scope.cancel()
        except BaseExceptionGroup as group:
            raise first_error(group) from None
