"""Fetching recordings, and reading their commands."""

from collections.abc import Callable
from pathlib import Path

from termyard.api.options import StrPath
from termyard.forge.recordings.model import Collected, RecordedCommand


def forge_commands(
    file: StrPath, *, episode: str | None = None, run: str | None = None
) -> list[RecordedCommand]:
    """Of an asciicast, a transcript, or a log: one of its episodes, or all of a run's, one after another."""
    from termyard.forge.recordings.read import read_recordings

    return [it for found in read_recordings(Path(file), episode=episode, run=run) for it in found.commands]


async def forge_collect(
    server: str,
    *,
    out: StrPath,
    listing: str = "recent",
    limit: int = 100,
    delay: float = 2.0,
    on_saved: Callable[[str], None] | None = None,
) -> Collected:
    """Save the first `limit` recordings of an asciinema server's listing. Those already in `out` are not fetched."""
    from termyard.forge.recordings.collect import collect

    return await collect(server, Path(out), listing, limit, delay, on_saved or (lambda _: None))
