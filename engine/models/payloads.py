"""What the wire formats share in writing requests and reading replies."""

import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import msgspec

from termyard.engine.harness import Reply
from termyard.engine.models.faults import Fault, http_fault
from termyard.engine.models.provider import Request
from termyard.store.events import ToolCall, Usage

Json = dict[str, Any]

_UNSENDABLE = re.compile("[\0\ud800-\udfff]")
_decode_object = msgspec.json.Decoder(Json).decode


def encode(body: Json) -> bytes:
    """JSON without NULs and lone surrogates, which some servers reject."""
    with suppress(UnicodeEncodeError):
        if b"\\u0000" not in (data := msgspec.json.encode(body)):
            return data
    return msgspec.json.encode(_mend(body))


def filled(text: str) -> str:
    """Providers reject a message that is empty or all white space."""
    return text if text and not text.isspace() else "(empty)"


def arguments_of(call: ToolCall) -> Json:
    """Empty if the model wrote something other than a JSON object, which servers do not take back."""
    try:
        return _decode_object(call.arguments)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return {}


def merge_turns(turns: Iterable[tuple[str, list[Json]]], key: str) -> list[Json]:
    """Join neighbours of one role, for formats in which the roles must alternate."""
    merged: list[Json] = []
    for role, parts in turns:
        if merged and merged[-1]["role"] == role:
            merged[-1][key].extend(parts)
        else:
            merged.append({"role": role, key: list(parts)})
    return merged


def read_reply(
    data: bytes,
    request: Request,
    parse: Callable[[Json, Request], Reply],
    unpack: Callable[[bytes], Json] | None = None,
) -> Reply:
    try:
        body = (unpack or decode)(data)
        if error := body.get("error"):  # Gateways report some failures with status 200.
            code = error.get("code") if isinstance(error, dict) else None
            status = code if isinstance(code, int) and 400 <= code < 600 else 502
            raise http_fault(status, json.dumps({"error": error}), {})
        return parse(body, request)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        start = " ".join(data[:2000].decode(errors="replace").split())
        raise Fault("transient", f"the reply is not in this wire format: {start or 'it is empty'}") from None


def broken_off(reason: object) -> Fault:
    """For a reply that is well formed, and says or shows that the provider did not finish it."""
    return Fault("transient", f"the provider broke its reply off ({reason or 'with no reason'})")


def tool_calls(request: Request, calls: Iterable[tuple[Any, Any, Any]]) -> tuple[ToolCall, ...]:
    """From each call's id, name and arguments. An id that is missing or repeated is replaced."""
    found: dict[str, ToolCall] = {}
    for given, name, arguments in calls:
        own = str(given) if given and str(given) not in found else _new_id(request, found)
        text = arguments if isinstance(arguments, str) else msgspec.json.encode(arguments or {}).decode()
        found[own] = ToolCall(own, str(name or "unnamed"), text)
    return tuple(found.values())


def tokens(input: Any, output: Any, cache_read: Any = 0, cache_write: Any = 0) -> Usage:
    read, written = count(cache_read), count(cache_write)
    return Usage(max(count(input), read + written), count(output), None, read, written)


def count(value: Any) -> int:
    return int(value) if isinstance(value, int | float) and 0 < value < 1e12 else 0


def _new_id(request: Request, found: Iterable[str]) -> str:
    # Numbered, not random, so that the same replies give the same conversation.
    taken = {*found, *(call.id for message in request.messages for call in message.tool_calls)}
    return next(name for n in range(len(taken) + 1) if (name := f"call{n:05}") not in taken)


def decode(data: bytes) -> Any:
    try:
        return _decode_object(data)
    except ValueError:  # Half a surrogate pair or a broken byte need not cost the whole reply.
        return _mend(json.loads(data.decode(errors="replace")))


def _mend(value: Any) -> Any:
    match value:
        case str():
            return _UNSENDABLE.sub("\ufffd", value)
        case list() | tuple():
            return [_mend(item) for item in value]
        case dict():
            return {_mend(key): _mend(item) for key, item in value.items()}
    return value
