"""Tables with a title and notes, printed for a terminal or as Markdown."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from termyard.cli.output import write, write_table
from termyard.scorers.intervals import Span

_MARKUP = re.compile(r"[\\`*\[\]<>|&~$#!@:]|(?<![^\W_])_|_(?![^\W_])|(?<=www)\.")
_LIST_MARK = re.compile(r"^(\d*)([-+=]|(?<=\d)[.)](?= ))")


@dataclass
class Section:
    title: str
    header: Sequence[str] = ()
    rows: Sequence[Sequence[object]] = ()
    notes: Sequence[str] = ()


def write_sections(sections: Iterable[Section], *, markdown: bool = False) -> None:
    """A section with nothing in it is left out, and so is a column."""
    for index, section in enumerate(it for it in sections if it.rows or it.notes):
        if index:
            write()
        columns = zip(section.header, *section.rows, strict=True)
        table = list(zip(*(it for it in columns if any(cell is not None for cell in it[1:])), strict=True))
        (_write_markdown if markdown else _write_text)(section.title, table, dict.fromkeys(section.notes))


def percent(share: float | None) -> str | None:
    return None if share is None else f"{share:.1%}"


def span(limits: Span | None) -> str | None:
    return limits and f"{limits[0] * 100:.0f}-{limits[1]:.0%}"


def points(change: float | None) -> str | None:
    return None if change is None else f"{change * 100:+z.1f}"


def points_span(limits: Span | None) -> str | None:
    return limits and f"{points(limits[0])} to {points(limits[1])}"


def number(value: float | None) -> str | None:
    return None if value is None else f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def number_span(limits: Span | None) -> str | None:
    return limits and f"{number(limits[0])} to {number(limits[1])}"


def _write_text(title: str, table: Sequence[Sequence[object]], notes: Iterable[str]) -> None:
    write(_one_line(title))
    if table:
        write_table(list(map(str, table[0])), table[1:])
    for note in notes:
        write(_one_line(note))


def _write_markdown(title: str, table: Sequence[Sequence[object]], notes: Iterable[str]) -> None:
    write(f"## {_escaped(title)}")
    if table:
        lines = [f"| {' | '.join(map(_escaped, row))} |" for row in table]
        write("\n".join(["", lines[0], "|" + "---|" * len(table[0]), *lines[1:]]))
    for note in notes:
        write("\n" + _LIST_MARK.sub(r"\1\\\2", _escaped(note)))


def _escaped(value: object) -> str:
    """Names come from users and tasks, and must not turn into links, images, HTML or more cells."""
    return "-" if value is None else _MARKUP.sub(r"\\\g<0>", _one_line(str(value)))


def _one_line(text: str) -> str:
    return " ".join(text.split())
