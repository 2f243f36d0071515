"""Keeps secrets out of the log."""

import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, Literal, TypeVar, get_args, get_origin, get_type_hints, is_typeddict

import msgspec

from termyard.store.collab import RubricSet
from termyard.store.events import Event, TestResult, Tool, ToolCall

E = TypeVar("E", bound=Event)

# Fields that other records refer to. A secret that happens to equal a model's name must not rename the model.
_NAMES = frozenset(
    {"run", "task", "harness", "model", "mode", "groups", "episode", "replaces", "parent"}
    | {"hash", "blob", "digest", "task_digest", "fingerprint", "scorer", "scorer_version"}
    | {"id", "name", "scenario", "item", "check", "hard_check", "slices", "probes", "evidence_from"}
)
_FREE_THROUGHOUT = (Tool, ToolCall, TestResult, RubricSet)
"""Despite what their fields are called."""
_WRAPPABLE = 16
_LINE_ENDS = b"\r\n"
_pack = msgspec.msgpack.Encoder().encode


class Secrets:
    """Named values, each of which is written as `[secret:NAME]`."""

    def __init__(self, values: Mapping[str, str] | None = None) -> None:
        self.values = dict(values or {})
        pairs = [(_bytes(value), f"[secret:{name}]".encode()) for name, value in self.values.items() if value]
        # A marker that holds a secret stands for itself, so that masking twice does no harm.
        pairs += [(marker, marker) for _, marker in pairs if any(value in marker for value, _ in pairs)]
        # Longest first, so that a secret which contains another is masked whole.
        self._pairs = sorted(pairs, key=lambda pair: -len(pair[0]))
        self._pattern = re.compile(b"|".join(b"(%s)" % _pattern(value) for value, _ in self._pairs))
        self._flat = [_unbroken(value) for value, _ in self._pairs]
        self._longest = 3 * max((len(value) for value, _ in self._pairs), default=0)

    def mask(self, data: bytes) -> bytes:
        if not (self._pairs and self._may_be_in(data)):
            return data
        return self._pattern.sub(lambda match: self._pairs[(match.lastindex or 1) - 1][1], data)

    def mask_text(self, text: str) -> str:
        """Also mends lone surrogates, which JSON cannot hold."""
        return self.mask(_bytes(text)).decode(errors="replace")

    def mask_event(self, event: E) -> E:
        try:
            # Unlike JSON, MessagePack holds text and bytes as they are, so one search covers every field.
            if not self._may_be_in(_pack(event)):
                return event
        except (UnicodeEncodeError, OverflowError):
            pass
        masked: E = self._walk(event)
        return masked

    def safe_length(self, data: bytes) -> int:
        """How much of a stream can be masked now. The rest may be the start of a secret."""
        cut = len(data)
        tail = max(0, cut - self._longest)
        for (value, _), flat in zip(self._pairs, self._flat, strict=True):
            for first in {value[:1], flat[:1] or value[:1]}:
                start = data.find(first, tail)
                while start != -1 and not flat.startswith(_unbroken(data[start:])):
                    start = data.find(first, start + 1)
                if start != -1:
                    cut = min(cut, start)
        if cut < len(data):
            for match in self._pattern.finditer(data):
                if match.start() < cut < match.end():
                    return match.start()
        return cut

    def _may_be_in(self, data: bytes) -> bool:
        """Far quicker than the pattern, and never wrong when it says no."""
        find = data.translate(None, _LINE_ENDS).find
        for flat in self._flat:  # noqa: SIM110  This runs for every event, and `any` takes twice as long.
            if find(flat) >= 0:
                return True
        return False

    def _walk(self, value: Any, shape: type | None = None) -> Any:
        """`shape` is the TypedDict that the dicts within follow, if any."""
        match value:
            case str():
                return self.mask_text(value)
            case bytes():
                return self.mask(value)
            case tuple():
                return tuple(self._walk(item, shape) for item in value)
            case list():
                return [self._walk(item, shape) for item in value]
            case dict() if shape:
                return self._walk_fields(value, shape)
            case dict():
                return {self._walk(key): self._walk(item) for key, item in value.items()}
            case msgspec.Struct():
                return type(value)(**self._walk_fields(msgspec.structs.asdict(value), type(value)))
        return value

    def _walk_fields(self, fields: dict[str, Any], cls: type) -> dict[str, Any]:
        free = _free_fields(cls)
        return {
            name: (self if name in free else _NO_SECRETS)._walk(value, free.get(name))
            for name, value in fields.items()
        }


_NO_SECRETS = Secrets()


@cache
def _free_fields(cls: type) -> dict[str, type | None]:
    """The fields that hold neither a name nor one of a few fixed words, each with its TypedDict if it has one."""
    free = {}
    for name, hint in get_type_hints(cls).items():
        parts = list(_parts(hint))
        is_name = name in _NAMES and cls not in _FREE_THROUGHOUT
        if not is_name and not any(get_origin(part) is Literal for part in parts):
            free[name] = next(filter(is_typeddict, parts), None)
    return free


def _parts(hint: Any) -> Iterator[Any]:
    yield hint
    for argument in get_args(hint):
        yield from _parts(argument)


def reveal(data: bytes, values: Mapping[str, str]) -> bytes:
    """Undo the masking of those secrets whose values are at hand."""

    def value(marker: re.Match[bytes]) -> bytes:
        return _bytes(values[name]) if (name := marker[1].decode()) in values else marker[0]

    return re.sub(rb"\[secret:([\w.]+)\]", value, data)


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _unbroken(data: bytes) -> bytes:
    return data.translate(None, _LINE_ENDS)


def _pattern(value: bytes) -> bytes:
    """A long secret is also found where a screen wrapped it, or a terminal changed its line ends."""
    if len(_unbroken(value)) < _WRAPPABLE:
        return re.escape(value)
    *inner, (last, _) = re.findall(rb"([^\r\n])([\r\n]*)", value)
    wrapped = b"".join(re.escape(byte) + rb"[\r\n]{0,%d}" % (2 + 2 * len(ends)) for byte, ends in inner)
    # The exact form first, so that line ends around it are part of what `reveal` puts back.
    exact = b"" if value == value.strip(b"\r\n") else re.escape(value) + b"|"
    return exact + wrapped + re.escape(bytes(last))
