"""How many calls one endpoint gets at once."""

import anyio

_GROWTH = 0.125
"""Slots won by each success, so that a halved limit is back after about six rounds of calls."""


class Gate:
    """Halves on throttling, and grows back with each success. Callers are served in order of arrival."""

    def __init__(self, ceiling: int) -> None:
        self.successes = 0
        self._ceiling = ceiling
        self._limit = float(ceiling)
        self._cuts = 0
        self._slots = anyio.CapacityLimiter(ceiling)
        self._taken: list[object] = []

    @property
    def limit(self) -> int:
        return int(self._limit)

    async def enter(self) -> int:
        """Wait for a slot. Return a ticket for `throttled`."""
        slot = object()  # Not the task's own, since on a cluster another task gives it back.
        await self._slots.acquire_on_behalf_of(slot)
        self._taken.append(slot)
        return self._cuts

    def leave(self) -> None:
        self._slots.release_on_behalf_of(self._taken.pop())

    def succeeded(self) -> None:
        self.successes += 1
        self._resize(self._limit + _GROWTH)

    def throttled(self, ticket: int) -> None:
        # Calls that were already under way at the last cut say nothing about the new limit.
        if ticket == self._cuts:
            self._cuts += 1
            self._resize(self._limit / 2)

    def _resize(self, limit: float) -> None:
        self._limit = min(max(limit, 1), self._ceiling)
        if self._slots.total_tokens != self.limit:
            self._slots.total_tokens = self.limit
