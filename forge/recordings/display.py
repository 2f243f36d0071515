"""A terminal emulator that forgets no row, and does a bounded amount of work."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from avt import Vt
from avt.util import TextUnwrapper

MAX_COLUMNS, MAX_ROWS = 1000, 300
"""A larger terminal is played at this size."""
MAX_LINES = 200_000
MAX_CELLS = 1_000_000_000
"""Of work: each look at the screen costs its area, and each look at a row `_ROW_COST`."""
_ROW_COST = 3000
_PIECE = 1024
# A few bytes can ask for 65,535 repeats.
_HUGE_COUNT = re.compile(r"(?<=[\x1b\x9b])(\[?)\d{4,}(?=[\d;]*[b@ILMSTZ])")
_WHOLE_SCREEN = re.compile(r"[\x1b\x9b](?:\[?[\d;]*[JLMSTb]|[cM]|#8|\[?\?[\d;]*4[79][hl])")


class TooMuch(Exception):
    """Playing on would take too much time or memory."""


class Row(NamedTuple):
    text: str
    """With the blanks at its end."""
    wrapped: bool


class Display:
    """Rows are numbered from the start of the recording, and clearing the screen scrolls them away."""

    def __init__(self, columns: int, rows: int) -> None:
        self._emulator = Vt(*_bounded(columns, rows), 0)
        self._gone: list[Row] = []
        self._view: list[Any] | None = None
        self._cells = 0

    @property
    def row(self) -> int:
        return len(self._gone) + int(self._emulator.cursor.row)

    @property
    def column(self) -> int:
        return int(self._emulator.cursor.col)

    @property
    def at_home(self) -> bool:
        return self.row == len(self._gone) and not self.column

    def feed(self, text: str) -> None:
        for start in range(0, len(text), _PIECE):
            piece = text[start : start + _PIECE]
            self._spend(len(_WHOLE_SCREEN.findall(piece)))
            self._keep(self._emulator.feed_str(piece)[1])

    def resize(self, columns: int, rows: int) -> None:
        self._spend(10)
        self._keep(self._emulator.resize(*_bounded(columns, rows))[1])

    def save(self) -> None:
        """Call this just before the screen is cleared."""
        lines = list(self._lines())
        while lines and not lines[-1].text.strip():
            lines.pop()
        self._keep(lines)

    def __getitem__(self, number: int) -> Row:
        self._cells += _ROW_COST
        if number < len(self._gone):
            return self._gone[number]
        lines, index = self._lines(), number - len(self._gone)
        return _row(lines[index]) if index < len(lines) else Row("", False)

    def __iter__(self) -> Iterator[Row]:
        yield from self._gone
        yield from map(_row, self._lines())

    def before_cursor(self) -> str:
        """Of the cursor's row."""
        line, room = self._lines()[self._emulator.cursor.row], self.column
        if (text := str(line.text)).isascii():
            return text[:room]
        return "".join(cell.char for cell in line.cells[:room] if cell.width)

    def _lines(self) -> list[Any]:
        if self._view is None:
            self._spend(1)
            self._view = self._emulator.view()
        return self._view

    def _keep(self, lines: list[Any]) -> None:
        self._view = None
        self._gone += map(_row, lines)
        if len(self._gone) > MAX_LINES:
            raise TooMuch

    def _spend(self, screens: int) -> None:
        columns, rows = self._emulator.size
        self._cells += screens * columns * rows
        if self._cells > MAX_CELLS:
            raise TooMuch


def tamed(output: str) -> str:
    return _HUGE_COUNT.sub(r"\g<1>999", output)


def _bounded(columns: int, rows: int) -> tuple[int, int]:
    # A recorder without a terminal of its own reports 0 by 0.
    return min(columns if columns > 1 else 80, MAX_COLUMNS), min(rows if rows > 0 else 24, MAX_ROWS)


def _row(line: Any) -> Row:
    return Row(line.text, TextUnwrapper().push(line) is None)
