"""Slow work that many episodes ask for at the same time."""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar

import anyio

from termyard.engine.errors import EpisodeError

T = TypeVar("T")


class Once(Generic[T]):
    """Keeps a result for good. A failure goes to those who were waiting for it; a later caller tries again."""

    def __init__(self) -> None:
        self.results: dict[Hashable, T] = {}
        self._failures: dict[Hashable, EpisodeError] = {}
        self._locks: dict[Hashable, anyio.Lock] = defaultdict(anyio.Lock)

    async def get(self, key: Hashable, make: Callable[[], Awaitable[T]]) -> T:
        if key in self.results:
            return self.results[key]
        known = self._failures.get(key)
        async with self._locks[key]:
            if key not in self.results:
                if (failure := self._failures.get(key)) and failure is not known:
                    raise EpisodeError(failure.kind, str(failure))
                try:
                    self.results[key] = await make()
                except EpisodeError as error:
                    self._failures[key] = error
                    raise
            return self.results[key]
