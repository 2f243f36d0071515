"""Finds recordings and reads them, whatever their form."""

from pathlib import Path

from termyard.forge.recordings.model import Provenance, RecordedCommand, Recording, Unreadable

__all__ = ["Provenance", "RecordedCommand", "Recording", "Unreadable", "find_recordings", "read_recordings"]


def find_recordings(path: Path) -> list[Path]:
    """The file itself, or the recordings at any depth of a folder, in order."""
    if not path.is_dir():
        return [path]
    return sorted(
        file for file in path.rglob("*") if file.suffix.lower() == ".cast" or file.name == "recording.txt"
    )


def read_recordings(path: Path, *, episode: str | None = None, run: str | None = None) -> list[Recording]:
    """The one recording in a file, or those of a log's episodes. Raises `Unreadable`, which is an `InputError`."""
    raise NotImplementedError
