"""Measures the events that the log takes in a second of processor time, against bare sqlite3 and msgspec.

Both sides get the same episodes of 10 steps, 16 at a time. The floor encodes each event, chains its hash, and adds
it to a WAL file with one index, in batches. Our side also masks a key, keeps the summaries, and commits from its
own thread. The last figures are for a commit of one step, as a run with few episodes makes them.
"""

import asyncio
import hashlib
import json
import secrets
import sqlite3
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec

from bench.measure import Figure, expect, options, report
from termyard.store import events as ev
from termyard.store.journal import Journal
from termyard.store.masking import Secrets
from termyard.store.writer import open_writer

AT_ONCE, STEPS, BATCH = 16, 10, 1000
KEYS = Secrets({"OPENAI_API_KEY": "sk-" + "0123456789abcdef" * 3})
OUTPUT = "  120 /app/logs/api.log\n" * 8


def _episode() -> Iterator[ev.Event]:
    yield ev.EpisodeStarted("run", "task", "0" * 64, "shell", "openai/mock", "exec", 1)
    yield ev.UserSaid("Count the lines of each log, and write the total to /app/total.")
    for step in range(STEPS):
        call = ev.ToolCall(f"call_{step}", "bash", json.dumps({"command": "wc -l /app/logs/*"}))
        reply = ev.Message("assistant", tool_calls=(call,))
        yield ev.ModelRequested("agent", "openai/mock", 2 * step, (ev.Message("tool", OUTPUT, (), call.id),))
        yield ev.ModelReplied("agent", "openai/mock", reply, "tool_calls", ev.Usage(100, 10, 0.001))
        yield ev.CommandStarted("wc -l /app/logs/*")
        yield ev.TerminalOutput(OUTPUT)
        yield ev.CommandFinished(0, OUTPUT)
    yield ev.AgentStopped("completed")
    yield ev.EpisodeFinished("scored", "completed", 1.0, {"reward": 1.0})


EPISODE = list(_episode())


def _floor(path: Path, waves: int, at_once: int, batch: int) -> None:
    with closing(sqlite3.connect(path)) as db:
        db.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;"
            "CREATE TABLE events (stream TEXT, seq INTEGER, time REAL, body TEXT, hash TEXT, UNIQUE (stream, seq))"
        )
        rows = []

        def commit() -> None:
            with db:
                db.executemany("INSERT INTO events VALUES (?, ?, ?, ?, ?)", rows)
            rows.clear()

        for _ in range(waves):
            hashes = {secrets.token_hex(12): "" for _ in range(at_once)}
            for seq, event in enumerate(EPISODE, 1):
                for stream, previous in hashes.items():
                    body = msgspec.json.encode(event)
                    hashes[stream] = digest = hashlib.sha256(previous.encode() + body).hexdigest()
                    rows.append((stream, seq, time.time(), body.decode(), digest))
                    if len(rows) == batch:
                        commit()
        commit()


def _ours(path: Path, waves: int, at_once: int, batch: int) -> None:
    async def append() -> None:
        count = 0
        async with open_writer(path) as writer:
            for _ in range(waves):
                journals = [Journal(writer, KEYS) for _ in range(at_once)]
                for event in EPISODE:
                    for journal in journals:
                        journal.append("engine", event)
                        if (count := count + 1) % batch == 0:
                            await writer.commit()

    asyncio.run(append())


def _rate(side: Callable[[Path, int, int, int], None], waves: int, at_once: int, batch: int) -> float:
    with TemporaryDirectory() as folder:
        path, began = Path(folder, "log.db"), time.process_time()
        side(path, waves, at_once, batch)
        seconds = time.process_time() - began
        with closing(sqlite3.connect(path)) as db:
            ((count,),) = db.execute("SELECT count(*) FROM events")
    expect("events stored", count, waves * at_once * len(EPISODE))
    return float(count / seconds)


def main() -> int:
    given = options(__doc__, repeats=5, waves=50).parse_args()
    _rate(_ours, 1, 1, BATCH)  # Making the first log imports a library.

    def one_round() -> Iterator[Figure]:
        floor, ours = (_rate(side, given.waves, AT_ONCE, BATCH) for side in (_floor, _ours))
        yield Figure("bare sqlite3: thousand events per CPU second", floor / 1000)
        yield Figure("termyard: thousand events per CPU second", ours / 1000)
        yield Figure("  share of the floor", ours / floor, least=0.5)
        floor, ours = (_rate(side, 20, 1, 5) for side in (_floor, _ours))
        yield Figure("bare sqlite3: CPU ms for a commit of 5 events", 5000 / floor)
        yield Figure("termyard: CPU ms for a commit of 5 events", 5000 / ours)

    return report(one_round, given.repeats)


if __name__ == "__main__":
    sys.exit(main())
