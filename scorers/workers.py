"""Does the same work on many episodes, a few at once."""

from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

import anyio

from termyard.store.errors import first_error

T = TypeVar("T")
R = TypeVar("R")


async def each(items: Sequence[T], work: Callable[[T], Awaitable[R]], at_once: int) -> list[R]:
    """The results, in the order of the items. The first error ends all the work."""
    waiting = enumerate(items)
    results: dict[int, R] = {}

    async def worker() -> None:
        for place, item in waiting:
            results[place] = await work(item)

    try:
        async with anyio.create_task_group() as workers:
            for _ in range(min(at_once, len(items))):
                workers.start_soon(worker)
    except BaseExceptionGroup as group:
        raise first_error(group) from None
    return [results[place] for place in range(len(items))]
