"""The summary tables. The writer and a rebuild both fill them through `project`, so they cannot drift."""

import sqlite3

import msgspec

from termyard.store import events as ev
from termyard.store.scoring import ScoreRecorded

TABLES = ("runs", "episodes", "usage", "scores")
PROJECTED = (ev.RunPlanned, ev.EpisodeStarted, ev.ModelReplied, ev.EpisodeFinished, ScoreRecorded)


def project(db: sqlite3.Connection, record: ev.Record) -> None:
    stream, time = record.stream, record.time
    match event := record.event:
        case ev.RunPlanned():
            planned = event.attempts * sum(len(group.tasks) for group in event.groups)
            db.execute(
                "INSERT INTO runs VALUES (?, ?, ?, ?, ?, ?)",
                (event.run, event.name, time, planned, stream, record.seq),
            )
        case ev.EpisodeStarted():
            db.execute(
                "INSERT INTO episodes (id, run, task, harness, model, mode, attempt, started)"
                " VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
                (stream, event.run, event.task, event.harness, event.model, event.mode, event.attempt, time),
            )
            if event.replaces:
                db.execute("UPDATE episodes SET replaced_by = ? WHERE id = ?", (stream, event.replaces))
        case ev.ModelReplied():
            # An unknown cost is NULL, and stays NULL whatever is added to it.
            db.execute(
                "INSERT INTO usage VALUES (?1, ?2, 1, ?3, ?4, ?5, ?6, ?7) ON CONFLICT (stream, role) DO UPDATE"
                " SET calls = calls + 1, input_tokens = input_tokens + ?3, output_tokens = output_tokens + ?4,"
                " cost_usd = cost_usd + ?5, cache_read_tokens = cache_read_tokens + ?6,"
                " cache_write_tokens = cache_write_tokens + ?7",
                (stream, event.role, *msgspec.structs.astuple(event.usage)),
            )
        case ev.EpisodeFinished():
            error = (event.error.kind, event.error.message) if event.error else (None, None)
            db.execute(
                "UPDATE episodes SET finished = ?, status = ?, end_reason = ?, reward = ?, rewards = ?,"
                " error_kind = ?, error_message = ? WHERE id = ?",
                (time, event.status, event.end_reason, event.reward, _json(event.rewards), *error, stream),
            )
        case ScoreRecorded():
            scorer = (event.scorer, event.scorer_version, _json(event.settings))
            db.execute(
                "INSERT INTO scores VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
                (stream, record.seq, time, event.episode, *scorer, _json(event.value)),
            )


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()
