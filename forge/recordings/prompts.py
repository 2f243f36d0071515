"""What the prompts of shells look like, and where one ends on a line."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from termyard.forge.recordings.playback import Line

MAX_PROMPT = 300
_SIGNS = "$#%❯➜➤▶►λ»›→⟩✗✘✔✓⚡\ue0b0"  # noqa: RUF001
_END = re.compile(rf"(?:[{_SIGNS}]|[@~/].*>) *$|^(?:\(\S+\) )?➜ .* $")
_PROGRAM = re.compile(r"(?:>>>|\.\.\.|\w+[=(-][*!]?[#>]|irb\(.*|.*\d ?%|\s*##+) *")
_SHAPES = [
    # Where nothing but its look tells a prompt from output.
    re.compile(rf"(?:\([^()]+\) ?)?(?:{shape})(?: |$)")
    for shape in (
        r"➜  ?\S+(?: git:\(\S+\))?(?: ✗)?",
        r"\[[^\]]*@[^\]]*\] ?[$#%]",
        r"[\w.-]+@[\w.-]+(?::[^$#]*[$#]|(?: \S+){0,3}? ?[$#%>])",
        r"[\w.-]+:\S+ [\w.-]+[$#]",
        r"(?:ba|z|k)?sh-[\d.]+[$#]",
        r"(?:[\w.-]+[ :])?[~/][^\s$#%]*(?: \(\S+\))? ?\$",
        r"[~/][^\s$#%]*(?: \(\S+\))?(?: [#%]|>)",
        r" ?(?:\S+ ){0,4}?[❯λ✗]",  # noqa: RUF001
        r"[└╰]─+ ?[$#%>❯]",  # noqa: RUF001
        r"\$",
    )
]
_WEAK_SHAPES = [re.compile(rf"{shape}(?: |$)") for shape in (r"[a-zA-Z][\w.-]*[$%#]", "%", "#", ">")]
_ZSH_STATES = (
    "for|foreach|while|until|repeat|select|if|then|else|elif|elif-then|case|function|subsh|cursh|array|math|cond"
    "|quote|dquote|bquote|cmdsubst|mathsubst|braceparam|heredocd?|pipe|errpipe|cmdand|cmdor"
)
CONTINUATION = re.compile(rf"(?:(?:(?:{_ZSH_STATES}) ?)*>|∙)(?: |$)")
_FOLDER = re.compile(r"(?:^|[\s:\[(])(~[\w./+-]*|/[\w./+-]*)(?=[\s\])$#%>]|$)")


class Prompts:
    """The prompts of one recording."""

    def __init__(self, lines: Sequence[Line]) -> None:
        self._own = next(filter(None, map(_first_wait, lines)), None)
        """The first that was typed at is the shell's, whatever it looks like."""
        self._known: dict[str, None] = {}
        self._live = any(0 < len(self._waited(line.text, line) or "") < len(line.text) for line in lines)
        """If the recording shows typing, a line that only looks like a prompt is output."""
        self._shapes = _SHAPES if self._live else _shapes_in(lines)
        self._after_editor = False

    def find(self, text: str, line: Line) -> str | None:
        """The prompt that this text of the line starts with."""
        if self._after_editor and not line.edited and len(line.rests) < 2:
            return None  # This shell signals when it reads, so the output only happened to pause here.
        if found := self._waited(text, line):
            self._after_editor = line.edited
            self._known[found] = None
            if len(self._known) > 50:
                del self._known[next(iter(self._known))]
            return found
        typed = line.edited or len(line.rests) > 2
        for known in reversed(self._known):
            if _starts(text, known) and (typed or len(known.strip()) > 2):
                return known
        return _by_shape(text, self._shapes) if typed or not self._live else None

    def _waited(self, text: str, line: Line) -> str | None:
        for rest in line.rests:
            if (
                rest.strip()
                and len(rest) <= MAX_PROMPT
                and _starts(text, rest)
                and self._of_shell(rest, line)
            ):
                return rest
        return None

    def _of_shell(self, rest: str, line: Line) -> bool:
        if rest == self._own:
            return True
        if _PROGRAM.fullmatch(rest):
            return False
        if _END.search(rest):
            # Keys typed ahead can arrive with the prompt, and end in one of its signs.
            return not any(
                rest.startswith(known) and rest != known and known[-1] == " " for known in self._known
            )
        own_sign = (self._own or "").rstrip()[-1:]
        return (
            line.edited and own_sign not in ">:" and not own_sign.isalnum() and rest.endswith(f"{own_sign} ")
        )


def apart(lines: Iterable[Line]) -> Iterator[Line]:
    """Output with no final newline, and keys typed ahead, are parted from the prompt that follows them."""
    for line in lines:
        left = line.leftover
        if left.strip() and _starts(line.text.partition("\n")[0], left) and not _END.search(left):
            yield Line(left.rstrip(), exit_code=line.exit_code)
            rests = [rest.removeprefix(left) for rest in line.rests if not left.startswith(rest)]
            line = replace(line, text=line.text[len(left) :], rests=rests)
        yield line


def folder_in(prompt: str) -> str | None:
    found = _FOLDER.search(prompt)
    return found[1] if found else None


def _starts(text: str, prompt: str) -> bool:
    return text.startswith(prompt) or text == prompt.rstrip()


def _first_wait(line: Line) -> str | None:
    for rest in line.rests:
        fits = rest.strip() and len(rest) <= MAX_PROMPT and not _PROGRAM.fullmatch(rest)
        ends = _END.search(rest) or rest.strip() == ">" or (line.edited and rest.endswith(" "))
        if fits and ends and any(_starts(text, rest) for text in line.text.split("\n")):
            shape = _by_shape(rest, _SHAPES)
            return shape if shape and not _END.search(rest) else rest
    return None


def _by_shape(text: str, shapes: Sequence[re.Pattern[str]]) -> str | None:
    return next((found[0] for shape in shapes if (found := shape.match(text[:MAX_PROMPT]))), None)


def _shapes_in(lines: Sequence[Line]) -> list[re.Pattern[str]]:
    """A `$ ` in the output of a session whose prompt names a user or a folder is not a prompt."""

    def count(shapes: Sequence[re.Pattern[str]]) -> int:
        return sum(bool(_by_shape(line.text, shapes)) for line in lines)

    first = next((line.text for line in lines if _by_shape(line.text, _SHAPES)), None)
    if first is not None:
        return _SHAPES[:-1] if _by_shape(first, _SHAPES[:-1]) and count(_SHAPES[:-1]) > 1 else _SHAPES
    opening = next((line.text for line in lines if line.text), "")
    return [shape for shape in _WEAK_SHAPES if shape.match(opening) and count([shape]) > 1][:1]
