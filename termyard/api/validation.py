"""The operation that shows whether tasks are sound."""

from collections.abc import Callable, Sequence
from typing import Literal, TypedDict, Unpack

from termyard.api.options import DEFAULT_DB, StrPath, as_paths
from termyard.forge.validation.verdict import Validation


class ValidateOptions(TypedDict, total=False):
    """Each is also a flag of `termyard validate`."""

    sandbox: Literal["docker", "native"] | None
    image: str | None
    network: Literal["none", "host"] | None
    include: Sequence[str]
    exclude: Sequence[str]
    env: Sequence[str]
    timeout_multiplier: float
    concurrency: int
    repeats: int | None
    cuts: int


async def validate(
    tasks: StrPath | Sequence[StrPath],
    *,
    db: StrPath = DEFAULT_DB,
    on_verdict: Callable[[Validation], None] | None = None,
    **options: Unpack[ValidateOptions],
) -> list[Validation]:
    """Try each task with its reference, with nothing, and with incomplete solutions."""
    from termyard.forge.validation import validate as forge  # It brings a bash parser.

    return await forge.validate(as_paths(tasks), db=as_paths(db)[0], on_verdict=on_verdict, **options)
