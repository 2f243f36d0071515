"""Anthropic's Messages API."""

import json
import re
from collections.abc import Iterator

from termyard.store.events import Message, Tool, ToolCall, Usage
from termyard.testing.rules import SIGNATURE, Json, Numbered, arguments_object, require, text_of
from termyard.testing.script import Answer

NAME = "anthropic"
PATH = "/v1/messages"


def read(body: Json) -> tuple[list[Message], list[Tool]]:
    require(isinstance(body.get("max_tokens"), int), "max_tokens is required")
    messages = [Message("system", text_of(body["system"]))] if "system" in body else []
    marks = 0
    for turn in body["messages"]:
        content = turn["content"]
        blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
        require(blocks, "content must not be empty")
        require(turn["role"] in ("user", "assistant"), f"{turn['role']} is not a role")
        marks += sum("cache_control" in block for block in blocks)
        messages += [_assistant(blocks)] if turn["role"] == "assistant" else _user(blocks)
    require(marks <= 4, "at most 4 blocks may have cache_control")
    return messages, [
        Tool(t["name"], t.get("description", ""), t["input_schema"]) for t in body.get("tools", ())
    ]


def _assistant(blocks: list[Json]) -> Message:
    require(blocks[-1]["type"] != "thinking", "the last block of a turn cannot be thinking")
    thoughts = [block for block in blocks if block["type"] == "thinking"]
    require(all(block["signature"] == SIGNATURE for block in thoughts), "the thinking's signature is invalid")
    uses = [block for block in blocks if block["type"] == "tool_use"]
    require(all(isinstance(use["input"], dict) for use in uses), "a tool's input must be an object")
    require(all(re.fullmatch(r"[A-Za-z0-9_-]+", use["id"]) for use in uses), "a tool_use id is malformed")
    return Message(
        "assistant",
        "".join(text_of([block]) for block in blocks if block["type"] == "text"),
        tuple(ToolCall(use["id"], use["name"], json.dumps(use["input"])) for use in uses),
        native={"thinking": thoughts[0]["thinking"]} if thoughts else None,
    )


def _user(blocks: list[Json]) -> Iterator[Message]:
    for block in blocks:
        if block["type"] == "tool_result":
            yield Message("tool", text_of(block["content"]), tool_call_id=block["tool_use_id"])
        else:
            yield Message("user", text_of([block]))


def write(model: str, answer: Answer, calls: Numbered, usage: Usage) -> Json:
    blocks: list[Json] = []
    if answer.thinking:
        blocks.append({"type": "thinking", "thinking": answer.thinking, "signature": SIGNATURE})
    if answer.text:
        blocks.append({"type": "text", "text": answer.text})
    for name, call in calls:
        blocks.append({"type": "tool_use", "id": name, "name": call.name, "input": arguments_object(call)})
    stops = {"length": "max_tokens", "refusal": "refusal", None: "tool_use" if calls else "end_turn"}
    return {
        "id": "msg_scripted",
        "type": "message",
        "role": "assistant",
        "model": model,
        "content": blocks,
        "stop_reason": stops[answer.stop],
        "usage": {
            "input_tokens": usage.input_tokens - usage.cache_read_tokens - usage.cache_write_tokens,
            "output_tokens": usage.output_tokens,
            "cache_read_input_tokens": usage.cache_read_tokens,
            "cache_creation_input_tokens": usage.cache_write_tokens,
        },
    }
