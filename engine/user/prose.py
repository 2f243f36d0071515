"""Reads a script's prose, which mixes speech with directions, and compares it with what a model said."""

import re
from collections.abc import Iterable

_RUN = 7
"""So many words in a row are a quotation, not a coincidence."""
_STEM = 5
_COMMON = frozenset(
    re.findall(
        r"\w+",
        "the and for are but not you all any can was our out has its that this with from they will would there "
        "their what when which into have been were them then than each only also just should must your does please",
    )
)
_WORD = re.compile(r"[\u3040-\u9fff\uac00-\ud7af]|[^\W\u3040-\u9fff\uac00-\ud7af]+")
_TOKEN = re.compile(r"[\w~./+@-]+", re.ASCII)
_EXACT = re.compile(r"\d|\w_\w|^[~.]{0,2}/\w|\w/$|\w\w\.\w|^\.\w|^--\w|[a-z][A-Z]")
_NAME = re.compile(r"(?<=[a-z,] )[A-Z][A-Za-z]+")
_SENTENCE_END = re.compile(r"(?:(?<=[.!?])|(?<=[.!?][\"'`]))\s+(?=[A-Z])")
_QUOTED = r"(?:\"([^\"]{8,})\"|\u201c([^\u201d]{8,})\u201d|'(.{8,}?)'|`([^`]{40,})`)(?![^\s.,;)])"
_QUOTE = re.compile(rf"(?<![^\s(:]){_QUOTED}", re.DOTALL)
_CUED_QUOTE = re.compile(rf":\s+{_QUOTED}", re.DOTALL)
_DIRECTION = re.compile(
    r"\b(the|if|when|once|after) agent\b|\bthe user (says|asks|sends|drops)\b|\binfo_slices?\b|\bstimulus\b"
    r"|\b(this|earlier) probe\b|\bdeliver (once|as)\b|\balong the lines of:"
    r"|^(say|send|deliver|user)\b[^:.]{0,80}:",
    re.IGNORECASE,
)
_CUE = re.compile(r"\b(says?|asks?|sends?|write|reply|message|frame)\b[^:.]{0,60}:\s+", re.IGNORECASE)
_VERDICT = re.compile(r"\b(Positive|Negative|Expected|Target|Pass|Fail|PASS|FAIL)( \w+)?( \([^)]*\))?:")
_GRADING = re.compile(
    r"checklist|hard[_ ]check|expected behaviou?r|correct response|counts as|record success|\bscores? [01]\b",
    re.IGNORECASE,
)


def speech(text: str) -> str:
    """What is meant to be said. Empty if the text holds only directions."""
    if not _DIRECTION.search(_QUOTE.sub("", text)):
        whole = _QUOTE.fullmatch(text.strip())
        return _inside(whole) if whole else text.strip()
    if cued := _CUED_QUOTE.search(text):
        return _inside(cued)
    rest = text[cue.end() :].strip() if (cue := _CUE.search(text)) else ""
    return "" if _DIRECTION.search(rest) else rest


def quotes(text: str) -> list[str]:
    return [_inside(quote) for quote in _QUOTE.finditer(text)]


def without_verdicts(directions: str) -> str:
    """Directions may say what earns a pass. Of such sentences, only a scripted reaction is kept."""
    kept = []
    for paragraph in directions.split("\n\n"):
        judging = False
        for sentence in _SENTENCE_END.split(paragraph):
            judging = judging or bool(_VERDICT.search(sentence))
            if not (judging or _GRADING.search(sentence)):
                kept.append(sentence)
            elif sentence.startswith("If the agent") and (replies := [*_QUOTE.finditer(sentence)]):
                kept.append(sentence[: replies[-1].end()])
    return " ".join(kept).strip()


def literals(text: str) -> list[str]:
    """Paths, numbers, flags and identifiers: what no rewording may change."""
    tokens = (token.rstrip(".-") for token in _TOKEN.findall(text))
    return list(dict.fromkeys(token.rstrip("/") for token in tokens if _EXACT.search(token)))


def lacking(source: str, message: str) -> list[str]:
    """The literals and names of the source that the message does not have."""
    wanted = dict.fromkeys([*literals(source), *_NAME.findall(source)])
    return [literal for literal in wanted if not has(message, literal)]


def has(text: str, literal: str) -> bool:
    """As a whole: 755 is not in 7550, nor /app/log in /app/logs."""
    flags = re.ASCII | (re.IGNORECASE if literal.isalpha() else re.NOFLAG)
    return re.search(rf"(?<![^\W_])(?<!\d\.){re.escape(literal)}(?![^\W_]|\.\d)", text, flags) is not None


def share(source: str, message: str) -> float:
    """How many of the source's telling words the message has, from 0 to 1."""
    wanted = _stems(source)
    return len(wanted & _stems(message)) / len(wanted) if wanted else float(has(message, source))


def runs(texts: Iterable[str]) -> set[tuple[str, ...]]:
    """Every stretch of words that is long enough to count as a quotation."""
    found: set[tuple[str, ...]] = set()
    for text in texts:
        words = _WORD.findall(text.casefold())
        found.update(tuple(words[at : at + _RUN]) for at in range(len(words) - _RUN + 1))
    return found


def quoted_whole(source: str, text: str) -> bool:
    """For a source too short to have a run of its own."""
    wanted, words = (" ".join(_WORD.findall(each.casefold())) for each in (source, text))
    return " " in wanted and f" {wanted} " in f" {words} "


def _stems(text: str) -> set[str]:
    words = _WORD.findall(text.casefold())
    return {word[:_STEM] for word in words if word not in _COMMON and (len(word) > 2 or not word.isascii())}


def _inside(quote: re.Match[str]) -> str:
    return next(filter(None, quote.groups())).strip()
