"""The steps of an ATIF trajectory as an episode's events. No I/O."""

import shlex
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any, NamedTuple

import msgspec

from termyard.engine.text import Capture
from termyard.exchange.atif import Call, Metrics, Result, Step, text_of
from termyard.store import events as ev

SHELL_TOOLS = frozenset(
    {"bash", "bash_command", "exec_command", "execute_bash", "run_shell_command", "shell", "shell_command", "terminal"}
)  # fmt: skip


class Entry(NamedTuple):
    time: float
    actor: ev.Actor
    event: ev.Event
    cause: int | None


class Draft:
    """An episode's events, gathered in full before the first is written. Its clock never runs backwards."""

    def __init__(self, start: float, end: float) -> None:
        self.entries: list[Entry] = []
        self._now, self._end = start, end

    def move_to(self, moment: datetime | str | None) -> None:
        with suppress(ValueError, OverflowError):
            if moment := datetime.fromisoformat(moment) if isinstance(moment, str) else moment:
                self._now = max(self._now, min(moment.timestamp(), self._end))

    def add(self, actor: ev.Actor, event: ev.Event, cause: int | None = None) -> int:
        self.entries.append(Entry(self._now, actor, event, cause))
        return len(self.entries)

    def add_command(self, command: str, output: str, exit_code: int | None, cause: int | None = None) -> None:
        capture = Capture()
        capture.add(output.encode(errors="replace"))
        started = self.add("agent", ev.CommandStarted(command), cause)
        self.add("terminal", ev.CommandFinished(exit_code, capture.text(), False, capture.omitted), started)


def tell(draft: Draft, steps: Sequence[Step], model: str, total: ev.Usage | None) -> None:
    """`total` is what the agent is known to have used in all, which may be more than its steps show."""
    calls = [step for step in steps if step.source == "agent" and step.llm_call_count != 0]
    usages = _shares([step.metrics or Metrics() for step in calls], total)
    kept, new = 0, list[ev.Message]()
    for step, following in zip(steps, [*steps[1:], None], strict=False):
        draft.move_to(step.timestamp)
        text, cause = text_of(step.message), None
        message = ev.Message("assistant" if step.source == "agent" else step.source, text, _calls(step))
        if step.source == "agent" and step.llm_call_count != 0:
            known = (step.model_name or model, usages.pop(0))
            cause = _model_call(draft, kept, new, message, *known)
            kept, new = kept + len(new) + 1, []
        else:
            new.append(message)
        if step.source == "user":
            draft.add("user", ev.UserSaid(text, "dialogue" if kept else "instruction"))
        _actions(draft, step, cause)
        for result in step.results:
            call = result.source_call_id
            new.append(ev.Message("tool" if call else "user", text_of(result.content), tool_call_id=call))
        if step.source == "agent" and text and (following is None or following.source == "user"):
            draft.add("agent", ev.AgentReplied(text), cause)
    if total and total != ev.Usage() and not calls:
        _model_call(draft, 0, [], ev.Message("assistant"), model, total)


def _model_call(
    draft: Draft, kept: int, new: list[ev.Message], reply: ev.Message, model: str, usage: ev.Usage
) -> int:
    asked = draft.add("agent", ev.ModelRequested("agent", model, kept, tuple(new)))
    stop: ev.StopReason = "tool_calls" if reply.tool_calls else "end"
    return draft.add("model", ev.ModelReplied("agent", model, reply, stop, usage), asked)


def _shares(metrics: list[Metrics], total: ev.Usage | None) -> list[ev.Usage]:
    columns = (
        _fitted([it.prompt_tokens or 0 for it in metrics], total and total.input_tokens),
        _fitted([it.completion_tokens or 0 for it in metrics], total and total.output_tokens),
        _fitted([it.cost_usd for it in metrics], total and total.cost_usd),
        _fitted([it.cached_tokens or 0 for it in metrics], total and total.cache_read_tokens),
    )
    return [ev.Usage(*row) for row in zip(*columns, strict=True)]


def _fitted(parts: list[Any], total: Any) -> list[Any]:
    """Make numbers add up to a known total. What they lack, such as a sub-agent's share, goes to the last."""
    if total is None or not parts:
        return parts
    fitted = []
    for part in parts[:-1]:
        fitted.append(min(part or 0, total))
        total -= fitted[-1]
    return [*fitted, total]


def _calls(step: Step) -> tuple[ev.ToolCall, ...]:
    return tuple(
        ev.ToolCall(it.tool_call_id, it.function_name, msgspec.json.encode(it.arguments).decode())
        for it in step.tool_calls or ()
    )


def _actions(draft: Draft, step: Step, cause: int | None) -> None:
    """Results that name no call, such as one screen after several commands, go to the last command."""
    calls = [it for it in step.tool_calls or () if it.function_name.lower() in SHELL_TOOLS]
    last = next(filter(_command, reversed(calls)), None)
    for call in calls:
        ids = (call.tool_call_id, None) if call is last else (call.tool_call_id,)
        results = [_outcome(it) for it in step.results if it.source_call_id in ids]
        if command := _command(call):
            output = "\n".join(text for text, _ in results)
            draft.add_command(command, output, results[-1][1] if results else None, cause)
        elif keys := call.arguments.get("keystrokes"):
            draft.add("agent", ev.KeysSent(str(keys)), cause)


def _command(call: Call) -> str | None:
    match call.arguments:
        case {"keystrokes": str(keys)} if keys.endswith("\n"):
            return keys.strip("\n")
        case {"command": str(command)} | {"cmd": str(command)}:
            return command
        case {"command": [_, "-c" | "-lc", str(command)]}:
            return command
        case {"command": list(words)}:
            return shlex.join(map(str, words))
    return None


def _outcome(result: Result) -> tuple[str, int | None]:
    """The output, and the exit code where the trajectory has it as data."""
    text, said = text_of(result.content), None
    with suppress(ValueError, RecursionError):
        said = msgspec.json.decode(text)
    match result.extra, said:
        case {"exit_code": int(code)}, _:
            return text, int(code)
        case _, {"returncode": int(code), "output": str(output)}:
            return output, int(code)
    return text, None
