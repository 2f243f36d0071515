"""Where things lie in a chart, as a share of its width. The templates draw them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from termyard.viewer.standings import Line

_WIDE = 30
"""Costs that differ by a greater factor get a logarithmic axis."""


class CostChart(NamedTuple):
    points: list[tuple[Line, float]]
    ticks: list[tuple[float, float]]
    """A cost, and its place."""
    logarithmic: bool
    left_out: list[Line]


def cost_chart(lines: Sequence[Line]) -> CostChart:
    """It has no points if nothing was paid for."""
    scored = [(line, line.cost_per_episode) for line in lines if line.group.pass_rate is not None]
    known = [(line, cost) for line, cost in scored if cost is not None]
    unknown = [line for line, cost in scored if cost is None]
    costs = [cost for _, cost in known]
    if not any(costs):
        return CostChart([], [], False, unknown)
    logarithmic = 0 < min(costs) < max(costs) / _WIDE
    ticks = _decades(min(costs), max(costs)) if logarithmic else _steps(max(costs))
    scale = math.log if logarithmic else float

    def place(cost: float) -> float:
        return (scale(cost) - scale(ticks[0])) / (scale(ticks[-1]) - scale(ticks[0]))

    points = [(line, place(cost)) for line, cost in known]
    return CostChart(points, [(tick, place(tick)) for tick in ticks], logarithmic, unknown)


def _decades(low: float, high: float) -> list[float]:
    return [10.0**power for power in range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)]


def _steps(high: float) -> list[float]:
    """Round numbers from 0 to just past `high`, at most five of them."""
    unit = 10.0 ** math.floor(math.log10(high / 4))
    step = next(unit * it for it in (1, 2, 5, 10, 20) if unit * it * 4 > high)
    return [step * count for count in range(int(high / step) + 2)]
