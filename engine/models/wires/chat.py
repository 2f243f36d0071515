"""OpenAI's Chat Completions, as OpenAI and the many compatible servers speak it."""

from typing import Any

from termyard.engine.harness import Reply
from termyard.engine.models.payloads import Json, arguments_of, broken_off, filled, tokens, tool_calls
from termyard.engine.models.provider import Provider, Request
from termyard.engine.models.wires.sdk import SdkProvider, client_settings
from termyard.store.events import Message, StopReason, ToolCall

WIRE = "openai"
_REASONING = ("reasoning_content", "reasoning_details")
"""Fields that compatible servers add to a reply, and want back."""
_BROKEN_OFF = ("error", "abort", "aborted", "insufficient_system_resource")
_STOPS: dict[str | None, StopReason] = {"length": "length", "content_filter": "refusal"}


def connect(base_url: str, key: str) -> Provider:
    import openai

    client = openai.AsyncOpenAI(**client_settings(openai, base_url, key))
    return SdkProvider(openai, client, "/chat/completions", _write, parse)


def _write(request: Request) -> Json:
    body = {**request.options, "model": request.model, "messages": [_message(m) for m in request.messages]}
    if request.tools:
        body["tools"] = [{"type": "function", "function": tool} for tool in request.tools]
    return body


def _message(message: Message) -> Json:
    """This runs for the whole conversation at every call, so it makes one dict and no more."""
    written: Json = {"role": message.role, "content": filled(message.content)}
    if message.role == "tool":
        written["tool_call_id"] = message.tool_call_id
    if message.tool_calls:
        written["content"] = message.content if message.content.strip() else None
        written["tool_calls"] = list(map(_call, message.tool_calls))
    if message.native:
        written |= message.native.get(WIRE, {})
    return written


def _call(call: ToolCall) -> Json:
    arguments = call.arguments if arguments_of(call) else "{}"
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def parse(body: Json, request: Request) -> Reply:
    choice = body["choices"][0]
    said = choice["message"]
    listed = said.get("tool_calls") or ()
    calls = tool_calls(
        request, ((c.get("id"), c["function"].get("name"), c["function"].get("arguments")) for c in listed)
    )
    reasoning = {key: said[key] for key in _REASONING if said.get(key)}
    text = _text(said.get("content")) or _text(said.get("refusal"))
    reason = choice.get("finish_reason")
    if choice.get("error") or reason in _BROKEN_OFF or not (reason or text or calls):
        raise broken_off(choice.get("error") or reason)
    message = Message("assistant", text, calls, native={WIRE: reasoning} if reasoning else None)
    stop = _STOPS.get(reason, "tool_calls" if calls else "end")
    usage = body.get("usage") or {}
    cache = usage.get("prompt_tokens_details") or {}
    return Reply(
        message,
        "refusal" if said.get("refusal") else stop,
        tokens(
            usage.get("prompt_tokens"),
            usage.get("completion_tokens"),
            cache.get("cached_tokens"),
            cache.get("cache_write_tokens"),
        ),
    )


def _text(content: Any) -> str:
    if isinstance(content, list):
        return "".join(part["text"] for part in content if part.get("type") == "text")
    return str(content or "")
