"""Plays a run's outstanding episodes, so many at a time."""

from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from functools import partial

import anyio
from msgspec.structs import replace

from termyard.engine.episode.episode import Episode
from termyard.engine.episode.stage import Shared
from termyard.engine.replay.tape import Tape
from termyard.engine.run.progress import Observer, Progress
from termyard.engine.stored import stored_tasks
from termyard.store.events import PASS, BatchEnded, Differed, EpisodeFinished, EpisodeStarted
from termyard.store.journal import Journal
from termyard.store.log import Log, Run
from termyard.store.writer import Writer

RETRIED = ("image", "sandbox", "setup", "provider", "simulator")
"""Kinds of error that may pass."""
PROVIDER_FAILURES = 5
"""So many episodes in a row that a provider fails, retries and all, stop the work for that model."""

Grade = Callable[[str], Awaitable[None]]
"""Grades the conversation of a committed episode, unless that was done before."""
_Slot = tuple[str, str, str | None, str, int]


class Scheduler:
    def __init__(
        self,
        shared: Shared,
        log: Log,
        writer: Writer,
        run: Run,
        observer: Observer,
        grade: Grade,
        *,
        retry_errors: bool,
    ) -> None:
        self._shared, self._plan, self._log, self._writer = shared, shared.plan, log, writer
        self._run, self._observer, self._grade = run, observer, grade
        self._halted: dict[str | None, str] = {}
        self._failures: Counter[str | None] = Counter()
        self._settled: dict[_Slot, str] = {}
        self._replaced: dict[_Slot, str] = {}
        for it in log.episodes(run):
            # Trouble with the account stopped the run, so mending it and resuming must be enough.
            stands = it.error is not None and not retry_errors and it.error.kind != "provider_account"
            slots = self._settled if it.status == "scored" or stands else self._replaced
            slots[it.task, it.harness, it.model, it.mode, it.attempt] = it.id
        self._plan.tasks = {
            (task.name, mode): (mode == "exec" and task.exec_twin) or task
            for task in stored_tasks(log, run, self._plan.secrets.values)
            for mode in self._plan.settings.modes
        }
        self.progress = Progress(run.planned - len(self._settled), cost_usd=run.cost_usd)

    async def play(self) -> str | None:
        """Return why the run stopped early, if it did."""
        stopped: str | None = "the run was interrupted"
        try:
            async with anyio.create_task_group() as watcher:
                watcher.start_soon(self._refresh)
                await in_parallel(self._outstanding(), self._plan.settings.concurrency)
                watcher.cancel_scope.cancel()
            reasons = list(self._halted.values())
            if self._shared.budget.exhausted and self.progress.done < self.progress.todo:
                reasons.append(
                    f"the budget is used up: {self._shared.budget}. Resume with a higher --max-cost."
                )
            stopped = "\n".join(reasons) or None
        finally:
            self._shared.batch.append("engine", BatchEnded(stopped))
        return stopped

    def _outstanding(self) -> Iterator[Callable[[], Awaitable[None]]]:
        """Every task once before any twice, and agents side by side, so that a partial run is a fair one."""
        groups = self._plan.groups
        digests = {key: task.folder.digest() for key, task in self._plan.tasks.items()}
        for attempt in range(1, self._plan.settings.attempts + 1):
            for task in groups[0].tasks:
                for group in groups:
                    slot = (task, group.harness, group.model, group.mode, attempt)
                    if slot not in self._settled:
                        window = self._plan.models.context_window(group.model) if group.model else None
                        about = (
                            self._run.id,
                            task,
                            digests[task, group.mode],
                            *slot[1:],
                            self._replaced.get(slot),
                        )
                        yield partial(self._attempt, EpisodeStarted(*about, context_window=window))
                    elif group.mode == "collab":  # The engine may have been killed before it was graded.
                        yield partial(self._grade, self._settled[slot])

    def _may_start(self, start: EpisodeStarted) -> bool:
        spends = start.model or (start.mode == "collab" and self._plan.settings.user_model)
        return not spends or not (start.model in self._halted or self._shared.budget.exhausted)

    async def _attempt(self, start: EpisodeStarted) -> None:
        retries, tried = self._plan.settings.retries, 0
        while self._may_start(start):
            parent, tape = self._paid_for(start.replaces)
            journal = Journal(self._writer, self._plan.secrets)
            end = await Episode(self._shared, journal, replace(start, parent=parent), tape).play()
            transient = end.error is not None and end.error.kind in RETRIED and tried < retries
            again = (transient or bool(tape and tape.diverged)) and self._may_start(start)
            if not again:
                if start.mode == "collab":
                    await self._grade(journal.id)
                self._count(start, end)
            self._update()
            self._observer.finished(journal.id, start, end, retrying=again)
            if not again:
                return
            await anyio.sleep(min(0.5 * 2**tried, 30) * transient)
            start, tried = replace(start, replaces=journal.id), tried + transient

    def _paid_for(self, episode: str | None) -> tuple[str | None, Tape | None]:
        """The earlier try with the most model replies, so that they need not be bought again."""
        best: tuple[str | None, Tape | None] = (None, None)
        while episode:
            records = list(self._log.records(episode))
            if any(isinstance(record.event, Differed) and record.event.diverged for record in records):
                break
            if (tape := Tape(records, "run")).replies > (best[1].replies if best[1] else 0):
                best = (episode, tape)
            episode = getattr(
                records[0].event, "parent", None
            )  # It may have been cut short while it replayed.
        return best

    def _count(self, start: EpisodeStarted, end: EpisodeFinished) -> None:
        if end.reward is not None:
            self.progress.passed += end.reward >= PASS
            self.progress.failed += end.reward < PASS
            self._failures[start.model] = 0
        elif error := end.error:
            self.progress.errored += 1
            self._failures[start.model] += error.kind in ("provider", "simulator")
            if error.kind == "provider_account" or self._failures[start.model] >= PROVIDER_FAILURES:
                self._halted.setdefault(start.model, error.message)

    async def _refresh(self) -> None:
        while True:
            self._update()
            await anyio.sleep(0.2)

    def _update(self) -> None:
        self.progress.live, self.progress.cost_usd = self._shared.admission.live, self._shared.budget.spent


async def in_parallel(jobs: Iterator[Callable[[], Awaitable[None]]], most: int) -> None:
    """Jobs are made only as they are needed, so memory does not grow with their number."""
    room = anyio.Semaphore(most)

    async def work(job: Callable[[], Awaitable[None]]) -> None:
        try:
            await job()
        finally:
            room.release()

    async with anyio.create_task_group() as workers:
        for job in jobs:
            await room.acquire()
            workers.start_soon(work, job)
