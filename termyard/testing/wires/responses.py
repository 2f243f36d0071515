"""The Responses API, with nothing stored."""

from itertools import groupby

from termyard.store.events import Message, Tool, ToolCall, Usage
from termyard.testing.rules import SIGNATURE, Json, Numbered, arguments_text, require, text_of
from termyard.testing.script import Answer

NAME = "openai-responses"
PATH = "/v1/responses"


def read(body: Json) -> tuple[list[Message], list[Tool]]:
    require("previous_response_id" not in body, "no response is stored here")
    messages = [Message("system", body["instructions"])] if body.get("instructions") else []
    items = [{"role": "user", "content": body["input"]}] if isinstance(body["input"], str) else body["input"]
    for by_model, group in groupby(items, _by_model):
        run = list(group)
        messages += [_assistant(run)] if by_model else map(_other, run)
    return messages, [
        Tool(t["name"], t.get("description", ""), t["parameters"]) for t in body.get("tools", ())
    ]


def _by_model(item: Json) -> bool:
    return item.get("role") == "assistant" or item.get("type") in ("reasoning", "function_call")


def _assistant(items: list[Json]) -> Message:
    require(items[-1].get("type") != "reasoning", "a reasoning item lacks the item that follows it")
    thoughts = [item for item in items if item.get("type") == "reasoning"]
    require(all(item.get("encrypted_content") == SIGNATURE for item in thoughts), "the reasoning was changed")
    calls = (
        ToolCall(i["call_id"], i["name"], i["arguments"]) for i in items if i.get("type") == "function_call"
    )
    text = "".join(text_of(item["content"]) for item in items if "role" in item)
    native = {"thinking": text_of(thoughts[0]["summary"])} if thoughts else None
    return Message("assistant", text, tuple(calls), native=native)


def _other(item: Json) -> Message:
    if item.get("type") == "function_call_output":
        return Message("tool", text_of(item["output"]), tool_call_id=item["call_id"])
    require(item["role"] in ("system", "developer", "user"), f"{item['role']} is not a role")
    return Message("user" if item["role"] == "user" else "system", text_of(item["content"]))


def write(model: str, answer: Answer, calls: Numbered, usage: Usage) -> Json:
    output: list[Json] = []
    if answer.thinking:
        summary = [{"type": "summary_text", "text": answer.thinking}]
        output.append({"type": "reasoning", "id": "rs_1", "summary": summary, "encrypted_content": SIGNATURE})
    if answer.text:
        parts = [{"type": "output_text", "text": answer.text, "annotations": []}]
        output.append(
            {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed", "content": parts}
        )
    for name, call in calls:
        output.append(
            {"type": "function_call", "call_id": name, "name": call.name, "arguments": arguments_text(call)}
        )
    reason = {"length": "max_output_tokens", "refusal": "content_filter", None: None}[answer.stop]
    return {
        "id": "resp_scripted",
        "object": "response",
        "created_at": 0,
        "model": model,
        "status": "incomplete" if reason else "completed",
        "incomplete_details": reason and {"reason": reason},
        "error": None,
        "output": output,
        "usage": {
            "input_tokens": usage.input_tokens,
            "output_tokens": usage.output_tokens,
            "total_tokens": usage.input_tokens + usage.output_tokens,
            "input_tokens_details": {
                "cached_tokens": usage.cache_read_tokens,
                "cache_write_tokens": usage.cache_write_tokens,
            },
            "output_tokens_details": {"reasoning_tokens": 0},
        },
    }
