"""Google's generateContent."""

import json
from collections.abc import Iterator, Sequence

import aiohttp
import msgspec

from termyard.engine.harness import Reply
from termyard.engine.models.faults import Fault, connection_fault, http_fault
from termyard.engine.models.payloads import (
    Json,
    arguments_of,
    broken_off,
    count,
    encode,
    filled,
    merge_turns,
    read_reply,
    tokens,
    tool_calls,
)
from termyard.engine.models.provider import Provider, Request
from termyard.store.events import Message, StopReason

WIRE = "gemini"
_UNSIGNED = "skip_thought_signature_validator"
"""What the API takes as the signature of a call that another model made."""
_REFUSALS = ("SAFETY", "RECITATION", "BLOCKLIST", "PROHIBITED_CONTENT", "SPII", "MODEL_ARMOR")
_BAD_CALLS = ("MALFORMED_FUNCTION_CALL", "UNEXPECTED_TOOL_CALL", "TOO_MANY_TOOL_CALLS", "MALFORMED_RESPONSE")
_STOPS: dict[str | None, StopReason] = {
    "MAX_TOKENS": "length",
    "CONTINUATION": "length",
    **dict.fromkeys(_REFUSALS, "refusal"),
    **dict.fromkeys(_BAD_CALLS, "tool_calls"),
}


class _Gemini:
    def __init__(self, base_url: str, key: str) -> None:
        from google import genai
        from google.genai import types

        # The SDK's own aiohttp session has no cap on connections. One attempt also turns off its hidden retry.
        options = types.HttpOptions(base_url=base_url, retry_options=types.HttpRetryOptions(attempts=1))
        self._client = genai.Client(vertexai=False, api_key=key, http_options=options)

    async def complete(self, request: Request) -> Reply:
        from google.genai import errors, types

        # `extra_body` replaces the stand-in contents, and spares the conversation the SDK's slow conversions.
        config = types.GenerateContentConfig(
            http_options=types.HttpOptions(extra_body=msgspec.json.decode(encode(_write(request)))),
            automatic_function_calling=types.AutomaticFunctionCallingConfig(disable=True),
            should_return_http_response=True,
        )
        try:
            response = await self._client.aio.models.generate_content(
                model=request.model, contents="-", config=config
            )
        except errors.APIError as error:
            raise http_fault(error.code, json.dumps(error.details), error.response.headers) from None
        except (aiohttp.ClientError, OSError, json.JSONDecodeError, UnicodeError) as error:
            raise connection_fault(error) from None
        except ValueError as error:  # The SDK turns down some names by itself.
            raise Fault("model" if "model" in str(error) else "request", str(error)) from None
        body = response.sdk_http_response and response.sdk_http_response.body
        return read_reply((body or "").encode(), request, parse)

    async def aclose(self) -> None:
        await self._client.aio.aclose()
        self._client.close()


def connect(base_url: str, key: str) -> Provider:
    return _Gemini(base_url, key)


def _write(request: Request) -> Json:
    body = {**request.options, "contents": merge_turns(_turns(request.messages), "parts")}
    if system := [{"text": filled(m.content)} for m in request.messages if m.role == "system"]:
        body["systemInstruction"] = {"parts": system}
    if request.tools:
        declared = [
            {"name": t.name, "description": t.description, "parametersJsonSchema": t.parameters}
            for t in request.tools
        ]
        body["tools"] = [{"functionDeclarations": declared}]
    return body


def _turns(messages: Sequence[Message]) -> Iterator[tuple[str, list[Json]]]:
    asked: dict[str | None, Json] = {}
    for message in messages:
        if message.role == "assistant":
            parts = _model_parts(message)
            # A result names its function, and repeats the call's id only if the provider gave one.
            sent = [part["functionCall"] for part in parts if "functionCall" in part]
            asked = {
                call.id: {key: own[key] for key in ("id", "name") if key in own}
                for call, own in zip(message.tool_calls, sent, strict=False)
            }
            yield "model", parts
        elif message.role == "tool":
            result = {**asked.get(message.tool_call_id, {}), "response": {"output": filled(message.content)}}
            yield "user", [{"functionResponse": result}]
        elif message.role == "user":
            yield "user", [{"text": filled(message.content)}]


def _model_parts(message: Message) -> list[Json]:
    if message.native and WIRE in message.native:
        return list(message.native[WIRE])
    calls: list[Json] = [
        {"functionCall": {"name": call.name, "args": arguments_of(call)}, "thoughtSignature": _UNSIGNED}
        for call in message.tool_calls
    ]
    return calls if calls and not message.content.strip() else [{"text": filled(message.content)}, *calls]


def parse(body: Json, request: Request) -> Reply:
    usage = body.get("usageMetadata") or {}
    output = count(usage.get("candidatesTokenCount")) + count(usage.get("thoughtsTokenCount"))
    spent = tokens(usage.get("promptTokenCount"), output, usage.get("cachedContentTokenCount"))
    if (body.get("promptFeedback") or {}).get("blockReason"):
        return Reply(Message("assistant"), "refusal", spent)
    candidate = body["candidates"][0]
    parts = [part for part in (candidate.get("content") or {}).get("parts") or () if any(part.values())]
    text = "".join(part.get("text", "") for part in parts if not part.get("thought"))
    called = [part["functionCall"] for part in parts if "functionCall" in part]
    calls = tool_calls(request, ((call.get("id"), call.get("name"), call.get("args")) for call in called))
    reason = candidate.get("finishReason")
    if reason in (None, "FINISH_REASON_UNSPECIFIED", "OTHER") and not (text or calls):
        raise broken_off(reason)
    signed = text.strip() and any("thoughtSignature" in part for part in parts)
    message = Message("assistant", text, calls, native={WIRE: parts} if calls or signed else None)
    return Reply(message, _STOPS.get(reason, "tool_calls" if calls else "end"), spent)
