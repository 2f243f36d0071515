"""OpenAI's Responses API, without state at the provider: reasoning travels with the conversation."""

from termyard.engine.harness import Reply
from termyard.engine.models.payloads import Json, broken_off, filled, tokens, tool_calls
from termyard.engine.models.provider import Provider, Request
from termyard.engine.models.wires.sdk import SdkProvider, client_settings
from termyard.store.events import Message, StopReason

WIRE = "openai-responses"


def connect(base_url: str, key: str) -> Provider:
    import openai

    client = openai.AsyncOpenAI(**client_settings(openai, base_url, key))
    return SdkProvider(openai, client, "/responses", _write, parse)


def _write(request: Request) -> Json:
    body = {
        "store": False,
        "include": ["reasoning.encrypted_content"],
        **request.options,
        "model": request.model,
        "input": [item for message in request.messages for item in _items(message)],
    }
    if request.tools:
        # Strict mode, the default here, would make every optional argument required.
        body["tools"] = [
            {"type": "function", "name": t.name, "description": t.description, "parameters": t.parameters}
            | {"strict": False}
            for t in request.tools
        ]
    return body


def _items(message: Message) -> list[Json]:
    if message.native and WIRE in message.native:
        return list(message.native[WIRE])
    text = filled(message.content)
    if message.role == "tool":
        return [{"type": "function_call_output", "call_id": message.tool_call_id, "output": text}]
    calls = [
        {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": call.arguments}
        for call in message.tool_calls
    ]
    return (
        calls if calls and not message.content.strip() else [{"role": message.role, "content": text}, *calls]
    )


def parse(body: Json, request: Request) -> Reply:
    if body.get("status") in ("failed", "cancelled", "in_progress", "queued"):
        raise broken_off(body["status"])
    items = body["output"]
    parts = [part for item in items if item["type"] == "message" for part in item.get("content") or ()]
    text = "".join(part.get("text") or part.get("refusal") or "" for part in parts)
    called = [item for item in items if item["type"] == "function_call"]
    calls = tool_calls(request, ((c.get("call_id"), c.get("name"), c.get("arguments")) for c in called))
    for item, call in zip(called, calls, strict=True):
        item["call_id"] = call.id
    cut = (body.get("incomplete_details") or {}).get("reason")
    stop: StopReason = "tool_calls" if calls else "end"
    if cut == "content_filter" or any(part.get("type") == "refusal" for part in parts):
        stop = "refusal"
    elif body.get("status") == "incomplete":
        stop = "length"
    usage = body.get("usage") or {}
    cache = usage.get("input_tokens_details") or {}
    return Reply(
        Message("assistant", text, calls, native=_native(items) if calls or text.strip() else None),
        stop,
        tokens(
            usage.get("input_tokens"),
            usage.get("output_tokens"),
            cache.get("cached_tokens"),
            cache.get("cache_write_tokens"),
        ),
    )


def _native(items: list[Json]) -> Json | None:
    # The provider rejects reasoning that it would have to look up, or that nothing follows.
    kept = [i for i in items if i["type"] != "reasoning" or i.get("encrypted_content") or i.get("content")]
    while kept[-1]["type"] == "reasoning":
        kept.pop()
    return {WIRE: kept} if any(item["type"] == "reasoning" or item.get("phase") for item in kept) else None
