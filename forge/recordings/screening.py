"""The part of the filter that needs no model. It runs before any model sees a recording."""

from typing import Literal

from msgspec import Struct

from termyard.forge.recordings.model import Recording

Reason = Literal["secret", "personal_data", "destructive", "full_screen", "too_short", "not_reproducible"]


class Drop(Struct, frozen=True):
    reason: Reason
    message: str
    """It never quotes a secret or personal data."""


def screen(recording: Recording) -> Drop | None:
    """Why the recording must not become a task, or None."""
    raise NotImplementedError


def duplicate_key(recording: Recording) -> str:
    """Equal for two recordings of the same work."""
    raise NotImplementedError
