"""The operation that records a person's decisions on tasks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from termyard.api.options import StrPath, as_paths
from termyard.forge.review import Desk, Review
from termyard.store.errors import InputError


def forge_review(
    folder: StrPath, *, accept: str | Sequence[str] = (), reject: str | Sequence[str] = (), note: str = ""
) -> list[Review]:
    """Accept and reject tasks by name or glob, bring the verified subset up to date, and list every task."""
    with open_desk(folder) as desk:
        accepted, rejected = desk.matching(as_paths(accept)), desk.matching(as_paths(reject))
        desk.decide([name for name in accepted if name not in rejected], "accepted", note)
        desk.decide(rejected, "rejected", note)
        return desk.reviews()


@contextmanager
def open_desk(folder: StrPath) -> Iterator[Desk]:
    try:
        desk = Desk(Path(folder).expanduser())
        try:
            yield desk
        finally:
            desk.update_verified()
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(
            f"{error.filename or folder}: {error.strerror}. Mend that, and review again."
        ) from None
