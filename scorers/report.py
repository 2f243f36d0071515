"""A run's headline figures, each with the counts that it rests on."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean

from msgspec import Struct

from termyard.scorers.intervals import clustered_interval
from termyard.store.events import PASS, Group, Usage
from termyard.store.log import Episode, Log, Run


class GroupReport(Struct, frozen=True, kw_only=True):
    run: str
    harness: str
    model: str | None
    mode: str
    planned: int
    scored: int
    errored: int
    unfinished: int
    pass_rate: float | None
    """The mean, over the tasks that have a score, of the share of scored attempts that passed."""
    pass_rate_ci: tuple[float, float] | None
    pass_rate_bounds: tuple[float, float]
    """What it would be had every missing episode failed, and had every one passed."""
    mean_reward: float | None
    s_collab: float | None = None
    j_collab: float | None = None
    usage: Usage
    """Of every try, the replaced ones too."""
    end_reasons: dict[str, int]
    errors: dict[str, int]


class Report(Struct, frozen=True):
    groups: list[GroupReport]


def report(log: Log, runs: Sequence[Run]) -> Report:
    groups = []
    for run in runs:
        plan = log.plan(run)
        tries = defaultdict(list)
        for episode in log.episodes(run, replaced=True):
            tries[episode.harness, episode.model, episode.mode].append(episode)
        groups += [
            summarise(run.name, it, plan.attempts, tries[it.harness, it.model, it.mode]) for it in plan.groups
        ]
    return Report(groups)


def summarise(run: str, group: Group, attempts: int, tries: Sequence[Episode]) -> GroupReport:
    episodes = [episode for episode in tries if episode.replaced_by is None]
    rewards = defaultdict(list)
    for episode in episodes:
        if episode.status == "scored" and episode.reward is not None:
            rewards[episode.task].append(episode.reward)
    passes = [sum(reward >= PASS for reward in task) for task in rewards.values()]
    counts = [len(task) for task in rewards.values()]
    shares = [passed / count for passed, count in zip(passes, counts, strict=True)]
    errors = Counter(str(episode.error.kind) for episode in episodes if episode.error)
    planned, scored = attempts * len(group.tasks), sum(counts)
    return GroupReport(
        run=run,
        harness=group.harness,
        model=group.model,
        mode=group.mode,
        planned=planned,
        scored=scored,
        errored=errors.total(),
        unfinished=planned - scored - errors.total(),
        pass_rate=fmean(shares) if shares else None,
        pass_rate_ci=clustered_interval(shares, counts) if shares else None,
        pass_rate_bounds=(sum(passes) / planned, (sum(passes) + planned - scored) / planned),
        mean_reward=fmean(map(fmean, rewards.values())) if rewards else None,
        usage=sum((episode.usage for episode in tries), Usage()),
        end_reasons=dict(
            Counter(str(episode.end_reason) for episode in episodes if episode.status == "scored")
        ),
        errors=dict(errors),
    )
