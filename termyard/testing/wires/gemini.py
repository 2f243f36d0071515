"""Google's generateContent. Its calls have no ids: results answer them in order, by name."""

import json
from collections.abc import Iterator

from termyard.store.events import Message, Tool, ToolCall, Usage
from termyard.testing.rules import SIGNATURE, Json, Numbered, arguments_object, require, text_of
from termyard.testing.script import Answer, Request

NAME = "gemini"
PATH = "/{version:v1|v1beta}/models/{model:.+}:{method:generateContent|streamGenerateContent}"


def read(body: Json) -> tuple[list[Message], list[Tool]]:
    system = body.get("systemInstruction")
    messages = [Message("system", text_of(system["parts"]))] if system else []
    waiting: list[ToolCall] = []
    for number, turn in enumerate(body["contents"]):
        require(turn["parts"], "parts must not be empty")
        require(turn.get("role", "user") in ("user", "model"), f"{turn.get('role')} is not a role")
        if turn.get("role") == "model":
            messages.append(_model(turn["parts"], number))
            waiting = list(messages[-1].tool_calls)
        else:
            messages += [_user(part, waiting) for part in turn["parts"]]
            require(not waiting, "one turn must hold the results of all calls")
    declared = [
        function for tool in body.get("tools", ()) for function in tool.get("functionDeclarations", ())
    ]
    return messages, [
        Tool(f["name"], f.get("description", ""), f.get("parametersJsonSchema") or f.get("parameters", {}))
        for f in declared
    ]


def _model(parts: list[Json], number: int) -> Message:
    called = [part for part in parts if "functionCall" in part]
    require(not called or "thoughtSignature" in called[0], "a function call lacks its thought signature")
    calls = tuple(
        ToolCall(f"call_{number}_{n}", part["functionCall"]["name"], json.dumps(part["functionCall"]["args"]))
        for n, part in enumerate(called)
    )
    text = "".join(text_of([part]) for part in parts if "text" in part and not part.get("thought"))
    thoughts = [part for part in parts if part.get("thought")]
    return Message("assistant", text, calls, native={"thinking": text_of(thoughts)} if thoughts else None)


def _user(part: Json, waiting: list[ToolCall]) -> Message:
    if "functionResponse" not in part:
        return Message("user", text_of([part]))
    result = part["functionResponse"]
    require(
        waiting and waiting[0].name == result["name"], f"the result of {result['name']} answers no open call"
    )
    output = result["response"].get("output")
    text = output if isinstance(output, str) else json.dumps(result["response"])
    return Message("tool", text, tool_call_id=waiting.pop(0).id)


def write(request: Request, answer: Answer, calls: Numbered, usage: Usage) -> Json:
    said: list[Json] = [{"text": answer.text}] if answer.text else []
    called: list[Json] = [{"functionCall": {"name": c.name, "args": arguments_object(c)}} for _, c in calls]
    for part in called[:1] or said:
        part["thoughtSignature"] = SIGNATURE
    thought = [{"text": answer.thinking, "thought": True}] if answer.thinking else []
    stop = {"length": "MAX_TOKENS", "refusal": "SAFETY", None: "STOP"}[answer.stop]
    return {
        "modelVersion": request.model,
        "candidates": [
            {"content": {"role": "model", "parts": [*thought, *said, *called]}, "finishReason": stop}
        ],
        "usageMetadata": {
            "promptTokenCount": usage.input_tokens,
            "candidatesTokenCount": usage.output_tokens,
            "cachedContentTokenCount": usage.cache_read_tokens,
            "totalTokenCount": usage.input_tokens + usage.output_tokens,
        },
    }


def stream(request: Request, reply: Json) -> Iterator[Json | str]:
    (candidate,) = reply["candidates"]
    parts = candidate["content"]["parts"]
    so_far = {"promptTokenCount": reply["usageMetadata"]["promptTokenCount"]}
    for part in parts[:-1]:
        yield reply | {
            "candidates": [{"content": {"role": "model", "parts": [part]}}],
            "usageMetadata": so_far,
        }
    yield reply | {"candidates": [candidate | {"content": {"role": "model", "parts": parts[-1:]}}]}
