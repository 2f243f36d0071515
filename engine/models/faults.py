"""Tells what a failed attempt means. Providers agree on little here, so both status and wording count."""

import math
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC
from email.utils import parsedate_to_datetime
from typing import Literal

import msgspec

Kind = Literal["throttled", "unreachable", "transient", "overflow", "key", "credit", "model", "request"]

_OVERFLOW = re.compile(
    r"context[_ ]length[_ ]exceeded|maximum (context|prompt|model) length|(prompt|input) is too long"
    r"|exceed\w*[_ ](\S+ ){0,4}context[_ ](window|limit|size|length)|input token count.* exceeds"
    r"|longer than the model's context|reduce the length of the messages"
)
_CREDIT = re.compile(
    r"insufficient[_ ](quota|credit|balance|funds)|credit balance|(no|out of) credit|billing_(error|hard|not)"
    r"|api usage limits|spend(ing)?[_ ](limit|cap)"
)
_KEY = re.compile(r"api[_ ]key[_ ](not valid|invalid|expired)|(invalid|incorrect)[_ ]api[_ ]key")
_MODEL = re.compile(r"model[_ ]not[_ ](found|exist)|(unknown|invalid) model|not a valid model")
_MODERATED = re.compile(r"flagged|moderation|content[_ ]policy")
_RETRY_DELAY = re.compile(r'"retryDelay":\s*"([\d.]+)s"')
_BY_STATUS: dict[int, Kind] = {
    401: "key",
    402: "credit",
    403: "key",
    404: "model",
    408: "transient",
    409: "transient",
    413: "overflow",
}


class Fault(Exception):
    def __init__(self, kind: Kind, problem: str, retry_after: float | None = None) -> None:
        super().__init__(problem)
        self.kind: Kind = kind
        self.retry_after = retry_after


def http_fault(status: int, body: str, headers: Mapping[str, str]) -> Fault:
    delay = _retry_after({name.lower(): value for name, value in headers.items()}, body)
    return Fault(_kind(status, body[:8000].lower()), f"HTTP {status}: {_explanation(body)}", delay)


def connection_fault(error: BaseException) -> Fault:
    return Fault("unreachable", f"the connection failed: {str(error) or type(error).__name__}")


def _kind(status: int, text: str) -> Kind:
    if _CREDIT.search(text) or _quota_is_spent(text):
        return "credit"
    if status in (429, 529):
        return "throttled"
    if _OVERFLOW.search(text):
        return "overflow"
    if status >= 500:
        return "transient"
    if _KEY.search(text):
        return "key"
    if _MODEL.search(text):
        return "model"
    if status == 403 and _MODERATED.search(text):
        return "request"  # One prompt was turned down. The account is fine.
    return _BY_STATUS.get(status, "request")


def _quota_is_spent(text: str) -> bool:
    # Gemini uses these words for its limits per minute too, and names the period only in the details.
    return "exceeded your current quota" in text and ("resource_exhausted" not in text or "perday" in text)


def _explanation(body: str) -> str:
    with suppress(msgspec.DecodeError, UnicodeError):
        match msgspec.json.decode(body):
            case {"error": {"message": str(message)}} | {"error": str(message)} | {"message": str(message)}:
                body = message
    return " ".join(body.split()) or "no explanation"


def _retry_after(headers: Mapping[str, str], body: str) -> float | None:
    in_body = _RETRY_DELAY.search(body)
    stated = headers.get("retry-after", "")
    for value, unit in ((headers.get("retry-after-ms", ""), 0.001), (stated, 1), (in_body and in_body[1], 1)):
        with suppress(ValueError):
            if 0 <= (seconds := float(value or "") * unit) < math.inf:
                return seconds
    with suppress(ValueError, OverflowError):
        date = parsedate_to_datetime(stated)
        return max(0.0, date.replace(tzinfo=date.tzinfo or UTC).timestamp() - time.time())
    return None
