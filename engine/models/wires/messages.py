"""Anthropic's Messages API, with prompt caching."""

import re

from termyard.engine.harness import Reply
from termyard.engine.models.payloads import (
    Json,
    arguments_of,
    broken_off,
    count,
    filled,
    merge_turns,
    tokens,
    tool_calls,
)
from termyard.engine.models.provider import Provider, Request
from termyard.engine.models.wires.sdk import SdkProvider, client_settings
from termyard.store.events import Message, StopReason

WIRE = "anthropic"
MAX_TOKENS = 16384
"""The format demands a limit on the reply."""
_THINKING = ("thinking", "redacted_thinking")
_NOT_IN_ID = re.compile(r"[^A-Za-z0-9_-]")
_STOPS: dict[str | None, StopReason] = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "pause_turn": "length",
    "refusal": "refusal",
}


def connect(base_url: str, key: str) -> Provider:
    import anthropic

    client = anthropic.AsyncAnthropic(**client_settings(anthropic, base_url, key), open_telemetry=False)
    return SdkProvider(anthropic, client, "/v1/messages", _write, parse)


def _write(request: Request) -> Json:
    system = [_text(m.content) for m in request.messages if m.role == "system"]
    spoken = (m for m in request.messages if m.role != "system")
    turns = merge_turns(
        (("assistant" if m.role == "assistant" else "user", _blocks(m)) for m in spoken), "content"
    )
    body = {"max_tokens": MAX_TOKENS, **request.options, "model": request.model, "messages": turns}
    if system:
        body["system"] = system
    if request.tools:
        body["tools"] = [
            {"name": t.name, "description": t.description, "input_schema": t.parameters}
            for t in request.tools
        ]
    if "cache_control" not in request.options:
        # The first mark serves every episode. The second lets the next call reuse this one.
        for blocks in filter(None, (system, turns and turns[-1]["content"])):
            blocks[-1] = {**blocks[-1], "cache_control": {"type": "ephemeral"}}
    return body


def _blocks(message: Message) -> list[Json]:
    if message.native and WIRE in message.native:
        return list(message.native[WIRE])
    if message.role == "tool":
        answered = _id(message.tool_call_id or "")
        return [{"type": "tool_result", "tool_use_id": answered, "content": filled(message.content)}]
    calls = [
        {"type": "tool_use", "id": _id(call.id), "name": call.name, "input": arguments_of(call)}
        for call in message.tool_calls
    ]
    return calls if calls and not message.content.strip() else [_text(message.content), *calls]


def _text(text: str) -> Json:
    return {"type": "text", "text": filled(text)}


def _id(name: str) -> str:
    return _NOT_IN_ID.sub("_", name)


def parse(body: Json, request: Request) -> Reply:
    usage = body.get("usage") or {}
    read, written = (
        count(usage.get("cache_read_input_tokens")),
        count(usage.get("cache_creation_input_tokens")),
    )
    spent = tokens(
        count(usage.get("input_tokens")) + read + written, usage.get("output_tokens"), read, written
    )
    if body.get("stop_reason") == "schema_enforcement_failed":
        return Reply(Message("assistant"), "tool_calls", spent)
    text = "".join(block["text"] for block in body["content"] if block["type"] == "text")
    # Blank text, and thinking that nothing follows, would be rejected when sent back.
    blocks = [block for block in body["content"] if block["type"] != "text" or block["text"].strip()]
    while blocks and blocks[-1]["type"] in _THINKING:
        blocks.pop()
    used = [block for block in blocks if block["type"] == "tool_use"]
    calls = tool_calls(request, ((use.get("id"), use.get("name"), use.get("input")) for use in used))
    if not (body.get("stop_reason") or text or calls):
        raise broken_off(None)
    for use, call in zip(used, calls, strict=True):
        use["id"] = _id(call.id)
    native = {WIRE: blocks} if any(block["type"] in _THINKING for block in blocks) else None
    stop = _STOPS.get(body.get("stop_reason"), "tool_calls" if calls else "end")
    return Reply(Message("assistant", text, calls, native=native), stop, spent)
