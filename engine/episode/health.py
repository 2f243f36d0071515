"""Troubles of the machine that hit all of a batch's episodes at once: a full disk, and a Docker that is down."""

import math
import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import TypeVar

import anyio

from termyard.engine.errors import BackendDown, SandboxError

T = TypeVar("T")

PATIENCE_SEC = 120
"""For a back end that has stopped answering. Once it is used up, episodes fail at once until it is back."""
_FULL_BELOW_BYTES = 4 << 20
_LOOK_AGAIN_SEC = 0.25


class Health:
    def __init__(self, disk: Path | None, warn: Callable[[str], None]) -> None:
        self.last_full = -math.inf
        """When the disk was last seen to be full, by `time.monotonic`."""
        self._disk, self._warn = disk, warn
        self._down_since = math.inf

    def look(self) -> bool:
        """Whether the sandboxes' disk is full now."""
        with suppress(OSError):
            if self._disk and _is_full(os.statvfs(self._disk)):
                self.last_full = monotonic()
                return True
        return False

    def full_disk(self) -> SandboxError:
        return SandboxError(
            f"the disk under {self._disk} was full, so the work may have failed for want of room. Free some "
            "space, or move the sandboxes (TERMYARD_CACHE, or Docker's data-root), then resume with --retry-errors."
        )

    async def await_room(self, others_live: Callable[[], object]) -> None:
        """An episode that ends gives its room back."""
        while self.look():
            if not others_live():
                raise self.full_disk()
            self._warn(f"the disk under {self._disk} is full, so episodes wait their turn")
            await anyio.sleep(_LOOK_AGAIN_SEC)

    async def outlast_outage(self, start: Callable[[], Awaitable[T]]) -> T:
        """Otherwise a restart of Docker would use up the retries of every episode that is still to come."""
        while True:
            try:
                started = await start()
            except BackendDown:
                self._down_since = min(self._down_since, monotonic())
                if monotonic() > self._down_since + PATIENCE_SEC:
                    raise
                self._warn(f"Docker does not answer, so episodes wait for it for up to {PATIENCE_SEC} s")
                await anyio.sleep(_LOOK_AGAIN_SEC)
            else:
                self._down_since = math.inf
                return started


def _is_full(disk: os.statvfs_result) -> bool:
    """A file system that counts no blocks or no files reports 0 of them."""
    no_bytes = disk.f_blocks and disk.f_bavail * disk.f_frsize < _FULL_BELOW_BYTES
    return bool(no_bytes or (disk.f_files and not disk.f_favail))
