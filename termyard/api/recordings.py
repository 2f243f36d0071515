"""Fetching recordings, and reading their commands."""

from pathlib import Path

from termyard.api.options import StrPath
from termyard.forge.recordings.model import RecordedCommand


def forge_commands(
    file: StrPath, *, episode: str | None = None, run: str | None = None
) -> list[RecordedCommand]:
    """Of an asciicast, a transcript, or a log: one of its episodes, or all of a run's, one after another."""
    from termyard.forge.recordings.read import read_recordings

    return [it for found in read_recordings(Path(file), episode=episode, run=run) for it in found.commands]
