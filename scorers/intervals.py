"""Confidence intervals for a pass rate. Attempts at one task are not independent, so tasks are the clusters."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, variance

_Z = NormalDist().inv_cdf(0.975)


def clustered_interval(shares: Sequence[float], attempts: Sequence[int]) -> tuple[float, float]:
    """A 95% interval for the mean of per-task pass shares: Wilson's, at the effective sample size.

    That size is how many independent attempts would give the variance seen between tasks (after Korn and
    Graubard). It is at least the number of tasks, and at most what the attempts would give were all independent.
    """
    tasks, rate = len(shares), fmean(shares)
    size = float(tasks)
    if tasks > 2 and 0 < rate < 1:
        independent = tasks**2 / math.fsum(1 / count for count in attempts)
        spread = variance(shares) / tasks
        seen = min(independent, rate * (1 - rate) / spread) if spread else independent
        size = max(size, seen * (_Z / _student(tasks - 1)) ** 2)
    return wilson(rate, size)


def wilson(rate: float, size: float) -> tuple[float, float]:
    pull = _Z**2 / size
    centre = (rate + pull / 2) / (1 + pull)
    half = _Z * math.sqrt(rate * (1 - rate) / size + pull / (4 * size)) / (1 + pull)
    return (0.0 if rate == 0 else centre - half), (1.0 if rate == 1 else centre + half)


def _student(freedom: int) -> float:
    """Student's t at 0.975, by its expansion around the normal: within 1% from 2 degrees of freedom on."""
    z = _Z
    terms = (
        z,
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return math.fsum(term / freedom**power for power, term in enumerate(terms))
