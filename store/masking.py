"""Keeps secrets out of the log."""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec

from termyard.store.events import Event

E = TypeVar("E", bound=Event)

# Fields that identify or classify. A secret that happens to equal a model's name must not rename the model.
_STRUCTURAL = frozenset(
    {
        "run",
        "task",
        "task_digest",
        "digest",
        "harness",
        "model",
        "mode",
        "episode",
        "replaces",
        "parent",
        "hash",
    }
    | {
        "blob",
        "kind",
        "role",
        "status",
        "reason",
        "end_reason",
        "stop_reason",
        "purpose",
        "what",
        "phase",
        "outcome",
        "groups",
        "name",
    }
)
_WRAPPABLE = 16


class Secrets:
    """Named values, each of which is written as `[secret:NAME]`."""

    def __init__(self, values: Mapping[str, str] | None = None) -> None:
        self.values = dict(values or {})
        # Longest first, so that a secret which contains another is masked whole.
        ordered = sorted(self.values.items(), key=lambda item: -len(item[1]))
        self._pairs = [(_bytes(value), f"[secret:{name}]".encode()) for name, value in ordered if value]
        self._pattern = re.compile(b"|".join(b"(%s)" % _pattern(value) for value, _ in self._pairs))
        self._longest = 3 * max((len(value) for value, _ in self._pairs), default=0)

    def mask(self, data: bytes) -> bytes:
        if not self._pairs:
            return data
        return self._pattern.sub(lambda match: self._pairs[(match.lastindex or 1) - 1][1], data)

    def mask_text(self, text: str) -> str:
        """Also mends lone surrogates, which JSON cannot hold."""
        return self.mask(_bytes(text)).decode(errors="replace")

    def mask_event(self, event: E) -> E:
        if not self._pairs and _encodable(event):
            return event
        masked: E = self._walk(event)
        return masked

    def safe_length(self, data: bytes) -> int:
        """How much of a stream can be masked now. The rest may be the start of a secret."""
        cut = len(data)
        tail = max(0, cut - self._longest)
        for value, _ in self._pairs:
            flat = _unbroken(value)
            start = data.find(value[:1], tail)
            while start != -1 and not flat.startswith(_unbroken(data[start:])):
                start = data.find(value[:1], start + 1)
            if start != -1:
                cut = min(cut, start)
        if cut < len(data):
            for match in self._pattern.finditer(data):
                if match.start() < cut < match.end():
                    return match.start()
        return cut

    def _walk(self, value: Any) -> Any:
        match value:
            case str():
                return self.mask_text(value)
            case bytes():
                return self.mask(value)
            case tuple() | list():
                return tuple(map(self._walk, value))
            case dict():
                return {self._walk(key): self._walk(item) for key, item in value.items()}
            case msgspec.Struct():
                fields = [name for name in value.__struct_fields__ if not self._spared(value, name)]
                return msgspec.structs.replace(value, **{f: self._walk(getattr(value, f)) for f in fields})
        return value

    @staticmethod
    def _spared(struct: msgspec.Struct, field: str) -> bool:
        return field in _STRUCTURAL and (field != "name" or isinstance(struct, Event))


def reveal(data: bytes, values: Mapping[str, str]) -> bytes:
    """Undo the masking of those secrets whose values are at hand."""

    def value(marker: re.Match[bytes]) -> bytes:
        return _bytes(values[name]) if (name := marker[1].decode()) in values else marker[0]

    return re.sub(rb"\[secret:([\w.]+)\]", value, data)


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _unbroken(data: bytes) -> bytes:
    return data.translate(None, b"\r\n")


def _pattern(value: bytes) -> bytes:
    """A long secret is also found where a screen wrapped it, or a terminal changed its line ends."""
    if len(value) < _WRAPPABLE:
        return re.escape(value)
    return rb"[\r\n]{0,2}".join(re.escape(bytes([byte])) for byte in _unbroken(value))


def _encodable(event: Event) -> bool:
    try:
        msgspec.json.encode(event)
    except UnicodeEncodeError:
        return False
    return True
