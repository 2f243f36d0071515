"""What the pages show of one episode: a stretch of its timeline, its verdicts, its tests and its files."""

import difflib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

import msgspec

from termyard.exchange import cast
from termyard.store import collab
from termyard.store import events as ev
from termyard.store.errors import InputError
from termyard.store.log import Episode, Log
from termyard.store.scoring import Check
from termyard.viewer import listing, timeline
from termyard.viewer.timeline import Step

PAGE_EVENTS = 500
_MAX_PAUSE_SEC = 2.0
_MOST_FILE_BYTES = 1 << 20
_MOST_DIFF_LINES = 3000
_GIVEN = "environment/"


class Change(NamedTuple):
    number: int
    """Its place in the event's files."""
    file: ev.FileRecord
    given: ev.FileRecord | None
    """The task's own file of that name."""

    @property
    def untouched(self) -> bool:
        return bool(self.given and self.file.blob and self.given.blob == self.file.blob)


def page_of(seq: int) -> int:
    return (seq - 1) // PAGE_EVENTS + 1


class Details:
    def __init__(self, log: Log, episode: Episode) -> None:
        self._log, self.episode = log, episode
        ((run, self.events),) = log.query(
            "SELECT run, (SELECT max(seq) FROM events WHERE stream = ?1) FROM episodes WHERE id = ?1",
            episode.id,
        )
        self.run = listing.run(log, run)
        self.pages = page_of(self.events)
        self._cited: dict[int, list[Check]] = defaultdict(list)
        for check in episode.checks:
            for seq in check["cites"]:
                self._cited[seq].append(check)

    def steps(
        self, page: int = 1, *, everything: bool = False, also: int = 0, size: int = PAGE_EVENTS
    ) -> list[Step]:
        """The story, the events that verdicts cite, and `also` that one."""
        seqs = range((page - 1) * size + 1, page * size + 1)
        rows = self._log.rows(
            "WHERE stream = ? AND seq BETWEEN ? AND ? ORDER BY seq", self.episode.id, seqs[0], seqs[-1]
        )
        return timeline.steps(map(self._log.decode, rows), seqs if everything else {also, *self._cited})

    def verdicts(self, step: Step) -> list[Check]:
        """Those that cite it."""
        return list({id(check): check for seq in step.seqs for check in self._cited.get(seq, ())}.values())

    @cached_property
    def twin(self) -> str | None:
        return listing.twin(self._log, self.run, self.episode)

    @property
    def has_terminal(self) -> bool:
        sql = (
            "SELECT 1 FROM events WHERE stream = ? AND type IN ('terminal.output', 'command.started') LIMIT 1"
        )
        return bool(list(self._log.query(sql, self.episode.id)))

    @property
    def checklist(self) -> list[tuple[Check, str]]:
        """Each verdict with its item's question, the failures first."""
        questions = {
            (probe.scenario, item.id): item.question
            for record in self._landmarks
            if isinstance(record.event, collab.RubricSet)
            for probe in record.event.probes
            for item in probe.checklist
        }
        order = ("fail", "unscored", "pass", "n/a")
        checks = sorted(self.episode.checks, key=lambda check: order.index(check["verdict"]))
        return [(check, questions.get((check["scenario"], check["item"]), "")) for check in checks]

    @property
    def verifications(self) -> list[ev.Record]:
        return [record for record in self._landmarks if isinstance(record.event, ev.VerifierRan)]

    @property
    def final_state(self) -> ev.Record | None:
        return next((it for it in reversed(self._landmarks) if isinstance(it.event, ev.FinalState)), None)

    def changes(self, record: ev.Record) -> list[Change]:
        given = self._given if isinstance(record.event, ev.FinalState) else {}
        return [
            Change(number, file, next((given[it] for it in _tails(file.path) if it in given), None))
            for number, file in enumerate(getattr(record.event, "files", ()))
            if file.kind != "dir"
        ]

    def content(self, file: ev.FileRecord) -> str | None:
        """None unless it is text, and short enough for a page."""
        if not file.blob or file.size > _MOST_FILE_BYTES or b"\0" in (data := self._log.blob(file.blob)):
            return None
        return data.decode(errors="replace").replace("\r\n", "\n")

    def diff(self, change: Change) -> list[str]:
        """From the task's own file. Empty if there is none, or if either is too long to compare at once."""
        texts = [self.content(file) if file else None for file in (change.given, change.file)]
        sides = [it.split("\n") for it in texts if it is not None and it.count("\n") <= _MOST_DIFF_LINES]
        return list(difflib.unified_diff(sides[0], sides[1], lineterm=""))[2:] if len(sides) == 2 else []

    def playback(self, link: Callable[[str, int], str | None]) -> dict[str, object]:
        """For the player: the cast, the second of it at which each event lies, and the events to mark."""
        log, id_ = self._log, self.episode.id
        found = cast.make_cast(log.records_of(cast.EVENTS, id_), max_pause=_MAX_PAUSE_SEC)
        times = log.query("SELECT time FROM events WHERE stream = ? ORDER BY seq", id_)
        return {
            "cast": found.text,
            "times": [found.time_of(time) for (time,) in times],
            "marks": [(*it, link(id_, it[0])) for it in self._marks(log.records_of([ev.UserSaid], id_))],
        }

    def _marks(self, messages: Iterable[ev.Record]) -> Iterator[tuple[int, str, str]]:
        for record in messages:
            said = record.event
            assert isinstance(said, ev.UserSaid)
            for kind, names in (("slice", said.slices), ("probe", said.probes)):
                if names:
                    yield record.seq, kind, f"{kind} {', '.join(names)}"
        for check in self.episode.checks:
            if check["verdict"] == "fail" and check["cites"]:
                yield min(check["cites"]), "fail", f"failed: {check['scenario']} {check['item']}"

    @cached_property
    def _landmarks(self) -> list[ev.Record]:
        return list(self._log.records_of([collab.RubricSet, ev.VerifierRan, ev.FinalState], self.episode.id))

    @cached_property
    def _given(self) -> dict[str, ev.FileRecord]:
        """The files of the task's environment folder, by their path in it."""
        start = listing.record(self._log, self.episode.id, 1).event
        digest = f'"digest":"{getattr(start, "task_digest", "")}"'
        rows = self._log.rows(
            "WHERE stream = ? AND seq < ? AND type = 'task.stored' AND instr(body, ?) LIMIT 1",
            *(self.run.batch, self.run.seq, digest),
        )
        files = [file for row in rows for file in getattr(self._log.decode(row).event, "files", ())]
        return {it.path.removeprefix(_GIVEN): it for it in files if it.path.startswith(_GIVEN) and it.blob}


def change_at(details: Details, record: ev.Record, number: int) -> Change:
    for change in details.changes(record):
        if change.number == number:
            return change
    raise InputError(f"Event {record.seq} has no file {number}.")


def fields(event: ev.Event) -> dict[str, str]:
    """Text as it is, and all else as JSON."""
    body = msgspec.to_builtins(event)
    return {
        name: value if isinstance(value, str) else msgspec.json.format(msgspec.json.encode(value)).decode()
        for name, value in body.items()
        if name not in ("type", "files")
    }


def _tails(path: str) -> Iterator[str]:
    """The longest first."""
    while path := path.partition("/")[2]:
        yield path
