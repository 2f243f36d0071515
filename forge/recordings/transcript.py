"""A recording as a model reads it."""

from collections.abc import Sequence

from termyard.forge.recordings.model import RecordedCommand
from termyard.forge.words import clip


def transcript(commands: Sequence[RecordedCommand], output_chars: int = 40_000) -> str:
    """The commands whole, and of their outputs about so many characters in all. Every omission is marked."""
    room = max(200, output_chars // max(1, len(commands)))
    return "\n".join(
        f"$ {it.command}\n{clip(it.output, room)}".rstrip()
        + f"\n[exit code {it.exit_code}]" * bool(it.exit_code)
        for it in commands
    )
