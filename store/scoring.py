"""The events of scoring. They live in streams of their own, since a sealed episode takes no more."""

from typing import Any

from termyard.store.events import Event


class ScoreRecorded(Event, frozen=True, tag="score.recorded"):
    episode: str
    scorer: str
    scorer_version: str
    settings: dict[str, Any]
    value: float | dict[str, float] | None
