"""Plays a cast, and notes beside each line what a finished screen no longer shows.

That is where the cursor rested, when a line editor was reading, and what the shell's marks said.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from unicodedata import east_asian_width
from urllib.parse import unquote

from termyard.engine.text import plain
from termyard.forge.recordings.asciicast import Cast
from termyard.forge.recordings.display import Display, Row, tamed

_MAX_RESTS = 8
_MAX_WRAPS = 50
_SIGNALS = re.compile(
    r"\x1b\](?P<osc>(?:[16]33|7);[^\x07\x1b]*)(?:\x07|\x1b\\)"
    r"|\x1b\[\?2004(?P<paste>[hl])"
    r"|\x1b\[\?(?:1049|1047|47)(?P<alternate>[hl])"
    r"|(?P<clear>\x1b\[[02]?J|\x1bc)"
)
_STRINGS = re.compile(r"\x1bk[^\x1b\n]*\x1b\\")  # A title for screen or tmux, which the emulator would print.
_DOWN = re.compile(r"\n|\x1b\[\d*B")
# After output with no final newline, zsh and fish print a sign, and wrap to a new row with blanks.
_NO_NEWLINE = re.compile(r"[%#⏎¶] {3,}$")
_ASKS_PASSWORD = re.compile(r"(?i)pass(word|phrase).{0,200}: *$")


@dataclass
class Line:
    text: str = ""
    """Wrapped rows are joined. All that a line editor held is one `Line`, with newlines in it."""
    rests: list[str] = field(default_factory=list)
    """What stood before the cursor, the first few times that the output paused here."""
    aside: str = ""
    """A prompt at the right edge."""
    leftover: str = ""
    """What stood on the row before a line editor drew on it."""
    edited: bool = False
    """A line editor read it."""
    marked: bool = False
    """A shell marked it as its command line."""
    cancelled: bool = False
    command: str | None = None
    """As the shell itself reported it."""
    cwd: str | None = None
    exit_code: int | None = None
    """Of the command that ended here."""
    full_screen: bool = False


class Playback:
    def __init__(self, cast: Cast) -> None:
        self.erased: list[str] = []
        """Lines as they stood before they were changed."""
        self.password_typed = False
        self._display = Display(*cast.size)
        self._notes: defaultdict[int, Line] = defaultdict(Line)
        self._entries: dict[int, tuple[int, Line]] = {}
        """What a line editor read, by its first row, with its last."""
        self._editor: Line | None = None
        self._editor_row = 0
        self._closing = self._alternate = False
        self._cwd: str | None = None
        self._last_seen = self._before_prompt = ""
        self._play(cast.events)

    def lines(self) -> Iterator[Line]:
        rows, number = list(self._display), 0
        while number < len(rows):
            if number in self._entries:
                last, line = self._entries[number]
            else:
                last = number
                while last + 1 < len(rows) and _wraps(rows[last]) and last + 1 not in self._entries:
                    last += 1
                text = "".join(_texts(rows[number : last + 1]))
                line = Line((_NO_NEWLINE.sub("", text) if rows[last].wrapped else text).rstrip())
                line.cancelled = number <= self._display.row <= last  # It was never entered.
            for note in filter(None, map(self._notes.get, range(number, last + 1))):
                line.rests += note.rests
                line.aside, line.cwd = line.aside or note.aside, line.cwd or note.cwd
                line.full_screen |= note.full_screen
                line.exit_code = note.exit_code if line.exit_code is None else line.exit_code
            yield line
            number = last + 1

    def _play(self, events: Sequence[tuple[str, str]]) -> None:
        output = "".join(data for code, data in events if code == "o")
        self._has_marks = bool(re.search(r"\x1b\][16]33;C", output))
        # Signals are sought in the whole output, because an event can end in the middle of one.
        signals = _SIGNALS.finditer(output)
        signal, done, end = next(signals, None), 0, 0
        for code, data in events:
            if code != "o":
                self._other_event(code, data)
                continue
            end += len(data)
            while signal and signal.start() < end:
                self._draw(output[done : signal.start()])
                self._signal(signal)
                done, signal = signal.end(), next(signals, None)
            if done <= end:
                self._draw(output[done:end])
                self._rest()
                done, self._before_prompt = end, ""
        self.erased.append(self._last_seen)
        if self._closing:
            self._close(self._display.row)
        elif self._editor:
            self._editor.cancelled = True
            self._close(self._display.row)

    def _other_event(self, code: str, data: str) -> None:
        if code == "r" and (size := re.fullmatch(r"(\d{1,9})x(\d{1,9})", data)):
            self._display.resize(int(size[1]), int(size[2]))
        elif code == "i" and self._editor:
            self._editor.cancelled = data.endswith("\x03")  # zsh shows no trace of it.
        elif (
            code == "i"
            and data.strip("\r\n\x03\x04")
            and _ASKS_PASSWORD.search(self._display.before_cursor())
        ):
            self.password_typed = True

    def _draw(self, text: str) -> None:
        text = tamed(_STRINGS.sub("", text))
        if self._alternate:
            self._notes[self._display.row].full_screen |= bool(
                plain(re.sub(r"\x1bP[^\x1b]*\x1b\\", "", text)).strip()
            )
            return
        if self._editor and self._before_prompt and plain(text).strip():
            self._editor.leftover = self._before_prompt
        done = 0
        while self._closing and (move := _DOWN.search(text, done)):
            self._display.feed(text[done : move.end()])
            done = move.end()
            if move[0] == "\n" or not self._display[self._display.row].text.strip():
                self._close(self._display.row - 1)
        self._display.feed(text[done:])

    def _signal(self, signal: re.Match[str]) -> None:
        if signal["alternate"]:
            self._alternate = signal["alternate"] == "h"
        elif self._alternate:
            return
        elif signal["clear"]:
            if signal[0].endswith(("2J", "c")) or self._display.at_home:
                self._display.save()
            self._display.feed(signal[0])
        elif signal["osc"]:
            self._mark(*signal["osc"].split(";"))
        elif not (self._editor and self._editor.marked):
            # Line editors switch bracketed paste on while they read.
            self._open(marked=False) if signal["paste"] == "h" else self._accept()

    def _mark(self, number: str, kind: str, *fields: str) -> None:
        if number == "7":
            self._cwd = unquote(re.sub(r"^[\w-]+://[^/]*", "", kind)) or None
        elif kind == "A":
            self._open(marked=self._has_marks)
        elif kind == "B":
            self._rest()
        elif kind == "C" and self._editor:
            for name, _, value in (it.partition("=") for it in fields):
                if name == "cmdline_url":
                    self._editor.command = unquote(value)
            self._accept()
        elif kind == "D" and self._editor and self._editor.marked:
            self._editor.cancelled = True  # It ended without having started.
            self._accept()
        elif kind == "D" and fields and re.fullmatch(r"[0-9]{1,3}", fields[0]):
            note = self._notes[self._display.row]
            note.exit_code = int(fields[0]) if note.exit_code is None else note.exit_code

    def _open(self, marked: bool) -> None:
        if self._closing:
            self._close(self._display.row)
        if not self._editor:
            self._editor_row = self._first_row(self._display.row, 0)
            self._editor = Line(edited=True)
            self._notes[self._display.row].rests.clear()
            self._before_prompt = self._above_cursor(self._editor_row) + self._display.before_cursor()
        if marked and not self._editor.marked:
            self._editor.leftover = self._above_cursor(self._editor_row) + self._display.before_cursor()
        self._editor.marked = marked
        self._rest()

    def _above_cursor(self, first: int) -> str:
        return "".join(self._display[it].text for it in range(first, self._display.row))

    def _accept(self) -> None:
        if not self._editor:
            return
        self._editor.cancelled |= self._display.before_cursor().endswith("^C")
        if self._display[self._display.row].text.strip():
            self._closing = True  # zsh has yet to tidy the line, and to leave it.
        else:
            self._close(self._display.row - 1)

    def _close(self, last: int) -> None:
        line, self._editor, self._closing = self._editor, None, False
        if line and last >= 0:
            first = min(self._editor_row, self._first_row(last, 0))
            rows = [self._display[number] for number in range(first, last + 1)]
            texts = zip(rows, _texts(rows), strict=True)
            line.text = "".join(text if _full(row) else f"{text.rstrip()}\n" for row, text in texts).rstrip()
            line.cwd = self._cwd
            self._entries[first] = last, line

    def _rest(self) -> None:
        display = self._display
        if self._alternate or not display.column:
            return
        number, before = display.row, display.before_cursor()
        first = self._first_row(number, self._editor_row if self._editor else 0)
        above = self._above_cursor(first)
        text, note = display[number].text, self._notes[number]
        if len(note.rests) < _MAX_RESTS and above + before not in note.rests:
            note.rests.append(above + before)
            note.cwd = self._cwd
            if not note.aside and (aside := re.fullmatch(r" {3,}(\S.*?) {0,2}", text[len(before) :])):
                note.aside = aside[1]
        seen = (above + text).rstrip()
        if not seen.startswith(self._last_seen):
            self.erased.append(self._last_seen)
        self._last_seen = seen

    def _first_row(self, number: int, floor: int) -> int:
        """Where the line that reaches this row began."""
        floor, joins = max(floor, number - _MAX_WRAPS), _full if self._editor else _wraps
        while number > floor and joins(self._display[number - 1]):
            number -= 1
        return number


def _texts(rows: Sequence[Row]) -> Iterator[str]:
    """Without the blank that is left where a wide character did not fit."""
    for row, below in zip(rows, [*rows[1:], Row("", False)], strict=False):
        padded = row.text.endswith(" ") and _is_wide(row.text[-2:-1]) and _is_wide(below.text[:1])
        yield row.text[:-1] if padded else row.text


def _is_wide(character: str) -> bool:
    return bool(character) and east_asian_width(character) == "W"


def _wraps(row: Row) -> bool:
    return row.wrapped and not _NO_NEWLINE.search(row.text)


def _full(row: Row) -> bool:
    """Line editors also go from row to row by moving the cursor, which the emulator does not count as wrapping."""
    return _wraps(row) or row.text[-1:].strip() != ""
