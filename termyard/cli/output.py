"""Printing. Whatever an agent or a task wrote is untrusted, so no control character of theirs gets through."""

import io
import re
import shutil
import sys
from collections.abc import Sequence
from typing import TextIO

import msgspec

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")

for _stream in (sys.stdout, sys.stderr):
    if isinstance(_stream, io.TextIOWrapper):
        _stream.reconfigure(errors="backslashreplace")


def harmless(text: str) -> str:
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def write(text: str = "", stream: TextIO | None = None) -> None:
    print(harmless(text), file=stream or sys.stdout)


def say(text: str = "") -> None:
    """To standard error, so that standard output holds only the result."""
    write(text, sys.stderr)


def write_json(value: object) -> None:
    sys.stdout.flush()
    sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(value)) + b"\n")


def write_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """On a terminal, the last column is cut to fit."""
    cells = [
        [harmless(" ".join(("-" if cell is None else str(cell)).split())) for cell in row]
        for row in [header, *rows]
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    room = (
        max(30, shutil.get_terminal_size().columns - sum(widths[:-1]) - 2 * len(widths))
        if sys.stdout.isatty()
        else 400
    )
    for *first, last in cells:
        write("  ".join([*map(str.ljust, first, widths), shorten(last, room)]).rstrip())


def shorten(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length - 3]}..."


def dollars(cost: float | None) -> str:
    return "unknown" if cost is None else f"${cost:.4f}" if 0 < cost < 0.1 else f"${cost:.2f}"


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(int(seconds), 60)
    return f"{minutes}m{rest:02}s" if minutes < 60 else f"{minutes // 60}h{minutes % 60:02}m"
