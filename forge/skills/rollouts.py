"""Lets agents try a draft, tells whose fault their failures are, and measures its difficulty."""

from contextlib import nullcontext
from typing import Literal

import anyio
import msgspec
from msgspec import Struct
from msgspec.structs import replace

from termyard.engine.errors import EpisodeError, RunStopped
from termyard.engine.run import batch
from termyard.engine.run.progress import Observer
from termyard.engine.run.settings import Settings
from termyard.forge.skills.design import shown
from termyard.forge.skills.learning import clip
from termyard.forge.stages.draft import Draft, on_disk, task_files
from termyard.forge.stages.job import Job, digest
from termyard.forge.stages.repair import Flaw
from termyard.forge.stages.workshop import Workshop
from termyard.forge.validation import trials
from termyard.store import events as ev
from termyard.store.log import Episode, Log

Difficulty = Literal["easy", "medium", "hard"]

EASY, HARD = 0.75, 0.25
"""A task is easy from this share of passes up, and hard from that one down."""
RETRIES = 2
_SHOWN_FAILURES = 3
_DIAGNOSE = """Agents failed a task whose reference solution passes. From what they did and what the checks \
said, tell whose fault that is. agent: their work was wrong or incomplete. task: a check refused correct work, or \
the instruction misled them. infrastructure: the machine or the network failed them."""


class Diagnosis(Struct, frozen=True):
    """Why the agents failed."""

    fault: Literal["agent", "task", "infrastructure"]
    reason: str


class Profile(Struct, frozen=True):
    passed: int
    attempts: int

    @property
    def share(self) -> float:
        return self.passed / self.attempts

    @property
    def difficulty(self) -> Difficulty:
        return "easy" if self.share >= EASY else "hard" if self.share <= HARD else "medium"


class Rollouts:
    """Each is a run named after the draft and the agents, so a resumed build pays for no episode twice."""

    def __init__(self, shop: Workshop, settings: Settings) -> None:
        self._shop, self._db = shop, trials.trial_log(shop.db)
        self._settings = replace(settings, sandbox=shop.options.sandbox)
        self._prefix = f"rollout-{digest(str(shop.out))[:8]}-"
        self._turn = (
            anyio.Lock() if shop.options.max_cost else nullcontext()
        )  # Each may use all that is left.
        self.key = digest(self._settings.deciding())
        self.agents = [*settings.harnesses, *settings.models]
        if self._db.exists():
            with Log(self._db) as log:
                for run in log.runs("WHERE name LIKE ?", f"{self._prefix}%"):
                    shop.budget.spend(run.cost_usd)

    async def profile(self, job: Job, draft: Draft) -> Profile | Flaw:
        """A fault of the infrastructure is tried again, and never counts as a failure."""
        for again in range(RETRIES + 1):
            episodes = await self._play(draft, again)
            with Log(self._db) as log:
                failures = [trials.read(log, it.harness, it) for it in episodes if (it.reward or 0) < ev.PASS]
                accounts = [_account(log, it) for it in failures[:_SHOWN_FAILURES]]
            if error := next((it.error for it in episodes if it.error), None):
                return Flaw("task fault", f"on an agent's work, the checks gave no reward: {error.message}")
            profile = Profile(len(episodes) - len(failures), len(episodes))
            if not failures:
                return profile
            material = msgspec.json.encode(shown(draft) | {"round": again, "agents": self.key}).decode()
            verdict = await job.ask(Diagnosis, _DIAGNOSE, material, logs="\n\n".join(accounts))
            if verdict.fault != "infrastructure":
                return profile if verdict.fault == "agent" else Flaw("task fault", verdict.reason)
        return Flaw("unreliable", f"the environment failed the agents {RETRIES + 1} times: {verdict.reason}")

    async def _play(self, draft: Draft, again: int) -> list[Episode]:
        """Episodes that are scored, or whose error is the task's."""
        name = f"{self._prefix}{draft.name}-{digest((task_files(draft), self.key, again))[:12]}"
        async with self._turn:
            for tried in range(RETRIES + 1):
                episodes, planned = self._episodes(name)
                if planned and planned == sum(map(_is_settled, episodes)):
                    return episodes
                if tried < RETRIES:
                    await self._go_on(name, draft, exists=bool(planned))
        if self._shop.budget.exhausted:
            raise self._out_of_money()
        errors = (it.error for it in episodes if it.error and not _is_settled(it))
        error = next(errors, ev.Failure("internal", "the agents' episodes did not finish"))
        raise EpisodeError(error.kind, error.message)

    async def _go_on(self, name: str, draft: Draft, *, exists: bool) -> None:
        shop, before = self._shop, self._cost(name) if exists else 0.0
        if shop.budget.exhausted:
            raise self._out_of_money()
        limit = shop.options.max_cost and shop.options.max_cost - (shop.budget.spent or 0) + (before or 0)
        if exists:
            await batch.resume(
                name, self._db, Observer(), trials.no_grading, {"max_cost": limit}, retry_errors=True
            )
        else:
            with on_disk(draft) as path:
                settings = replace(self._settings, tasks=(str(path),), name=name, max_cost=limit)
                await batch.start(settings, self._db, Observer(), trials.no_grading)
        after = self._cost(name)
        shop.budget.spend(None if after is None or before is None else after - before)

    def _out_of_money(self) -> RunStopped:
        return RunStopped(f"{self._shop.budget}. Run the command again with a higher --max-cost.")

    def _cost(self, name: str) -> float | None:
        with Log(self._db) as log:
            return log.run(name).cost_usd

    def _episodes(self, name: str) -> tuple[list[Episode], int]:
        if self._db.exists():
            with Log(self._db) as log:
                if name in log.run_names():
                    return log.episodes(run := log.run(name)), run.planned
        return [], 0


def _is_settled(episode: Episode) -> bool:
    return episode.status == "scored" or bool(episode.error and episode.error.kind.startswith("verifier"))


def _account(log: Log, played: trials.Played) -> str:
    events = [it.event for it in log.records_of([ev.CommandStarted, ev.CommandFinished], played.episode.id)]
    lines = [
        f"$ {it.command}" if isinstance(it, ev.CommandStarted) else clip(getattr(it, "output", ""), 600)
        for it in events
    ]
    did = clip("\n".join(lines), 8000)
    return f"An agent did this:\n{did}\nThe checks said:\n{clip(played.tests_output, 2000)}"
