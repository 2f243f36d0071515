"""The file format: its tables, its version, and the steps from one version to the next."""

import os
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from termyard.store.errors import LogError

if TYPE_CHECKING:
    from sqlite_utils import Database

APPLICATION_ID = int.from_bytes(b"TYRD")
BUSY_TIMEOUT_SEC = 60
_FILE_ALONE = "mode=ro&immutable=1"
_WAL_HEADER_BYTES, _FRAME_HEADER_BYTES = 32, 24

_FORMAT_1 = """
CREATE TABLE events (
    id INTEGER PRIMARY KEY, stream TEXT NOT NULL, seq INTEGER NOT NULL, time REAL NOT NULL,
    actor TEXT NOT NULL, type TEXT NOT NULL, version INTEGER NOT NULL, cause INTEGER,
    body TEXT NOT NULL, hash TEXT NOT NULL, UNIQUE (stream, seq));
CREATE TABLE blobs (hash TEXT PRIMARY KEY, size INTEGER NOT NULL, zstd BLOB NOT NULL);
CREATE TABLE runs (
    id TEXT PRIMARY KEY, name TEXT NOT NULL UNIQUE, created REAL NOT NULL, planned INTEGER NOT NULL,
    batch TEXT NOT NULL, seq INTEGER NOT NULL);
CREATE TABLE episodes (
    id TEXT PRIMARY KEY, run TEXT NOT NULL, task TEXT NOT NULL, harness TEXT NOT NULL, model TEXT,
    mode TEXT NOT NULL, attempt INTEGER NOT NULL, started REAL NOT NULL, finished REAL,
    status TEXT NOT NULL DEFAULT 'unfinished', end_reason TEXT, reward REAL,
    rewards TEXT NOT NULL DEFAULT '{}', error_kind TEXT, error_message TEXT, replaced_by TEXT,
    parent TEXT, purpose TEXT NOT NULL, agent_stopped TEXT, original TEXT, reverified REAL);
CREATE INDEX episodes_by_run ON episodes (run, started);
CREATE INDEX episodes_by_task ON episodes (run, task, started);
CREATE INDEX episodes_by_outcome ON episodes (run, iif(status = 'scored', reward >= 1, status), started);
CREATE INDEX episodes_by_error ON episodes (run, error_kind, started) WHERE error_kind IS NOT NULL;
CREATE INDEX episodes_that_count ON episodes (run, status, reward) WHERE replaced_by IS NULL AND purpose = 'run';
CREATE TABLE usage (
    stream TEXT NOT NULL, role TEXT NOT NULL, calls INTEGER NOT NULL, input_tokens INTEGER NOT NULL,
    output_tokens INTEGER NOT NULL, cost_usd REAL, cache_read_tokens INTEGER NOT NULL,
    cache_write_tokens INTEGER NOT NULL, PRIMARY KEY (stream, role));
CREATE TABLE scores (
    stream TEXT NOT NULL, seq INTEGER NOT NULL, time REAL NOT NULL, episode TEXT NOT NULL,
    scorer TEXT NOT NULL, scorer_version TEXT NOT NULL, settings TEXT NOT NULL, value TEXT NOT NULL,
    reason TEXT NOT NULL, checks TEXT, PRIMARY KEY (stream, seq));
CREATE INDEX scores_by_episode ON scores (episode, scorer, time, seq);
CREATE TABLE failed_items (
    episode TEXT NOT NULL, scenario TEXT NOT NULL, item TEXT NOT NULL, run TEXT NOT NULL,
    started REAL NOT NULL, PRIMARY KEY (run, started, episode, scenario, item)) WITHOUT ROWID;
CREATE INDEX failed_items_by_item ON failed_items (run, scenario, item, started);
CREATE TABLE judgings (stream TEXT PRIMARY KEY, episode TEXT NOT NULL);
CREATE INDEX judgings_by_episode ON judgings (episode);
CREATE TABLE reverifications (
    stream TEXT NOT NULL, seq INTEGER NOT NULL, time REAL NOT NULL, episode TEXT NOT NULL,
    task_digest TEXT NOT NULL, outcome TEXT NOT NULL, reward REAL, detail TEXT NOT NULL,
    PRIMARY KEY (stream, seq));
CREATE INDEX reverifications_by_episode ON reverifications (episode);
CREATE VIEW newest_scores AS
    SELECT episode, scorer, scorer_version, settings, value, reason, checks FROM scores s
    WHERE rowid = (SELECT rowid FROM scores WHERE episode = s.episode AND scorer = s.scorer
        ORDER BY time DESC, seq DESC LIMIT 1);
CREATE VIEW checks AS
    SELECT episode, json_extract(c.value, '$.scenario') AS scenario, json_extract(c.value, '$.item') AS item,
        json_extract(c.value, '$.verdict') AS verdict, json_extract(c.value, '$.decided_by') AS decided_by,
        json_extract(c.value, '$.reason') AS reason, json_extract(c.value, '$.cites') AS cites,
        json_extract(c.value, '$.agreement') AS agreement
    FROM newest_scores, json_each(newest_scores.checks) c;
CREATE VIEW results AS
    SELECT runs.name AS run, e.id AS episode, task, harness, model, mode, attempt, status, reward, end_reason,
        error_kind, finished - started AS seconds,
        iif(reverified IS NULL, reward, json_extract(original, '$.reward')) AS original_reward
    FROM episodes e JOIN runs ON runs.id = e.run WHERE replaced_by IS NULL AND purpose = 'run';
CREATE VIEW commands AS
    SELECT s.stream AS episode, s.seq, json_extract(s.body, '$.command') AS command,
        json_extract(f.body, '$.exit_code') AS exit_code, json_extract(f.body, '$.output') AS output,
        f.time - s.time AS seconds
    FROM events f JOIN events s ON s.stream = f.stream AND s.seq = f.cause
    WHERE f.type = 'command.finished';
CREATE VIEW conversation AS
    SELECT stream AS episode, seq, actor, json_extract(body, '$.text') AS text
    FROM events WHERE type IN ('user.said', 'agent.replied')
"""


def _create_format_1(db: "Database | sqlite3.Connection") -> None:
    for statement in _FORMAT_1.split(";"):
        db.execute(statement)
    db.execute(f"PRAGMA application_id = {APPLICATION_ID}")


MIGRATIONS: list[Callable[["Database"], None]] = [_create_format_1]
"""Step N makes format N + 1 out of format N. Only append. No step may touch a row of `events`."""


@contextmanager
def named_errors(path: Path) -> Iterator[None]:
    """Turn SQLite's errors into ones that name the file and a mend."""
    try:
        yield
    except UnicodeDecodeError as error:  # SQLite's message quotes the damaged bytes.
        raise LogError(f"{path} is damaged. Restore it from a copy.") from error
    except sqlite3.Error as error:
        mends = {
            sqlite3.SQLITE_NOTADB: "It is not a termyard log; name another file.",
            sqlite3.SQLITE_CORRUPT: "Restore it from a copy, or try `sqlite3 FILE .recover`.",
            sqlite3.SQLITE_FULL: "Free some disk space, then run `termyard resume`.",
            sqlite3.SQLITE_IOERR: "Free some disk space if it is short, or check the disk.",
            sqlite3.SQLITE_BUSY: "Another program holds a write lock on it; close that program.",
        }
        mend = mends.get(
            getattr(error, "sqlite_errorcode", 0) & 0xFF, "Check the path, its rights and the disk."
        )
        raise LogError(f"{path}: {error}. {mend}") from error


def connect(path: Path, *, create: bool = False) -> sqlite3.Connection:
    """Open a log in today's format. A newer or foreign file is refused before anything is written to it."""
    with named_errors(path):
        version = _format_of(path) if path.exists() else 0
        if version == 0 and not create:
            raise LogError(f"{path}: there is no log here yet. Run `termyard demo`, or name one with --db.")
        db = _open(path, "mode=rwc") if create else _open_for_reading(path)
        try:
            if version < len(MIGRATIONS):
                migrate(db)
            if create:  # Only now, so that our id is in the file itself from the start.
                _use_wal(db)
        except BaseException:
            db.close()
            raise
        return db


def migrate(connection: sqlite3.Connection) -> None:
    """Apply the missing steps and record the new version, all in one transaction."""
    with transaction(connection):
        for step in MIGRATIONS[connection.execute("PRAGMA user_version").fetchone()[0] :]:
            if step is _create_format_1:
                _create_format_1(connection)  # Plain SQL, so that a new run does not wait for the import.
            else:
                from sqlite_utils import Database

                step(Database(connection, execute_plugins=False))
        connection.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")


@contextmanager
def transaction(db: sqlite3.Connection, kind: str = "IMMEDIATE") -> Iterator[None]:
    db.execute(f"BEGIN {kind}")
    with db:
        yield


def _open(path: Path, query: str) -> sqlite3.Connection:
    return sqlite3.connect(
        f"{path.absolute().as_uri()}?{query}",
        uri=True,
        timeout=BUSY_TIMEOUT_SEC,
        isolation_level=None,
        check_same_thread=False,
    )


def _open_for_reading(path: Path, query: str = "mode=rw") -> sqlite3.Connection:
    """Read-write where allowed, since only then does closing fold the WAL back into the one file."""
    real = path.resolve()
    if _has_journal(path) or (os.access(real, os.W_OK) and os.access(real.parent, os.W_OK)):
        return _open(path, query)
    # A reader that cannot write would leave side files of its own behind, which lock the owner out.
    return _open(path, _FILE_ALONE)


def _use_wal(db: sqlite3.Connection) -> None:
    """SQLite does not wait for this lock, and two engines may be making the file at once."""
    deadline = time.monotonic() + BUSY_TIMEOUT_SEC
    while True:
        try:
            db.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
        time.sleep(0.01)


def _has_journal(path: Path) -> bool:
    return any(Path(f"{path.resolve()}{suffix}").exists() for suffix in ("-wal", "-journal"))


def _is_plainly_foreign(path: Path) -> bool:
    """Looks at the file alone: any other connection would act on a journal that its program left."""
    with suppress(sqlite3.Error), closing(_open(path, _FILE_ALONE)) as db:
        return bool(db.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID)
    return False


def _lacks_pages(db: sqlite3.Connection, path: Path, wal: Path) -> bool:
    """Whether pages are in neither the file nor its WAL. SQLite would read them as zeros."""
    size, count, free = db.execute(
        "SELECT * FROM pragma_page_size, pragma_page_count, pragma_freelist_count"
    ).fetchone()
    whole, part = divmod(path.stat().st_size, size)
    lacking = set(range(whole + 1, count + 1)) - {(1 << 30) // size + 1}  # SQLite never uses that page.
    with suppress(FileNotFoundError), wal.open("rb", buffering=0) as frames:
        place = _WAL_HEADER_BYTES
        while lacking and (number := os.pread(frames.fileno(), 4, place)):
            lacking.discard(int.from_bytes(number))
            place += _FRAME_HEADER_BYTES + size
    # A page that was freed as soon as it was made is never written.
    return len(lacking) > free or (part > 0 and whole + 1 in lacking)


def _format_of(path: Path) -> int:
    """The file's format version, or 0 if it is empty."""
    if not path.is_file():
        raise LogError(f"{path} is not a file. Name the log's file.")
    foreign = LogError(f"{path} is another program's database, not a termyard log. Name another file.")
    if (size := path.stat().st_size) == 1:  # SQLite takes that for an empty database.
        raise LogError(f"{path} is not a termyard log. Name another file.")
    if _has_journal(path) and size and _is_plainly_foreign(path):
        raise foreign
    wal = Path(f"{path.resolve()}-wal")
    # A WAL is not folded into a file that may yet be refused. But only a connection that can write undoes the
    # rollback journal that a kill leaves while the file is being made.
    with closing(_open_for_reading(path, "mode=ro" if wal.exists() else "mode=rw")) as db:
        db.execute("BEGIN")
        owner, version, tables = db.execute(
            "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)"
            " FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if owner != APPLICATION_ID and (owner or version or tables):
            raise foreign
        if owner and _lacks_pages(db, path, wal):
            raise LogError(f"{path} is cut short. Restore it from a copy.")
    if version > len(MIGRATIONS):
        raise LogError(
            f"{path} has format {version}, which is newer than this termyard's ({len(MIGRATIONS)}). "
            "Upgrade termyard to open it."
        )
    return int(version)
