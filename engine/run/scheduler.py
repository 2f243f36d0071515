"""Plays a run's outstanding episodes, so many at a time."""

from collections import Counter
from collections.abc import Iterator

import anyio
from msgspec.structs import replace

from termyard.engine.episode.allowance import Budget
from termyard.engine.episode.episode import Episode, Shared
from termyard.engine.run.admission import Admission
from termyard.engine.run.plan import Plan
from termyard.engine.run.progress import Observer, Progress
from termyard.store.events import PASS, EpisodeFinished, EpisodeStarted, Warned
from termyard.store.journal import Journal
from termyard.store.writer import Writer

RETRIED = ("image", "sandbox", "setup", "provider")
"""Kinds of error that may pass."""
PROVIDER_FAILURES = 5
"""So many episodes in a row that a provider fails, retries and all, stop the work for that model."""


class Scheduler:
    def __init__(
        self, plan: Plan, writer: Writer, batch: Journal, observer: Observer, progress: Progress
    ) -> None:
        self._writer, self._observer, self._progress = writer, observer, progress
        self._warned: set[str] = set()
        self._halted: dict[str | None, str] = {}
        self._failures: Counter[str | None] = Counter()
        budget = Budget(plan.settings.max_cost, progress.cost_usd)
        self._shared = Shared(plan, batch, Admission(plan.settings.min_free_mb, self.warn), budget, self.warn)

    def warn(self, message: str) -> None:
        """Each message once."""
        if message not in self._warned:
            self._warned.add(message)
            self._shared.batch.append("engine", Warned(message))
            self._observer.warned(self._shared.plan.secrets.mask_text(message))

    async def play(self, outstanding: Iterator[EpisodeStarted]) -> str | None:
        """Return why the run stopped early, if it did."""
        async with anyio.create_task_group() as watcher:
            watcher.start_soon(self._refresh)
            async with anyio.create_task_group() as workers:
                for _ in range(min(self._shared.plan.settings.concurrency, self._progress.todo)):
                    workers.start_soon(self._work, outstanding)
            watcher.cancel_scope.cancel()
        reasons = list(self._halted.values())
        if self._shared.budget.exhausted and self._progress.done < self._progress.todo:
            reasons.append(f"the budget is used up: {self._shared.budget}. Resume with a higher --max-cost.")
        return "\n".join(reasons) or None

    async def _work(self, outstanding: Iterator[EpisodeStarted]) -> None:
        for start in outstanding:
            if self._may_start(start):
                await self._attempt(start)

    def _may_start(self, start: EpisodeStarted) -> bool:
        return start.model is None or not (start.model in self._halted or self._shared.budget.exhausted)

    async def _attempt(self, start: EpisodeStarted) -> None:
        retries = self._shared.plan.settings.retries
        for tried in range(retries + 1):
            journal = Journal(self._writer, self._shared.plan.secrets)
            end = await Episode(self._shared, journal, start).play()
            retrying = bool(
                end.error and end.error.kind in RETRIED and tried < retries and self._may_start(start)
            )
            if not retrying:
                self._count(start, end)
            self._update()
            self._observer.finished(journal.id, start, end, retrying=retrying)
            if not retrying:
                return
            await anyio.sleep(min(0.5 * 2**tried, 30))
            start = replace(start, replaces=journal.id)

    def _count(self, start: EpisodeStarted, end: EpisodeFinished) -> None:
        if end.reward is not None:
            self._progress.passed += end.reward >= PASS
            self._progress.failed += end.reward < PASS
            self._failures[start.model] = 0
        elif error := end.error:
            self._progress.errored += 1
            self._failures[start.model] += error.kind == "provider"
            if error.kind == "provider_account" or self._failures[start.model] >= PROVIDER_FAILURES:
                self._halted.setdefault(start.model, error.message)

    async def _refresh(self) -> None:
        while True:
            self._update()
            await anyio.sleep(0.2)

    def _update(self) -> None:
        self._progress.live, self._progress.cost_usd = self._shared.admission.live, self._shared.budget.spent
