"""An episode's events as an ATIF trajectory. No I/O."""

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any, Literal

import msgspec

from termyard.exchange.atif import Call, Json, Metrics, Observation, Result, Step, Trajectory
from termyard.store import events as ev
from termyard.store.log import Episode

_VERSION = "ATIF-v1.7"
"""The first in which a step can say that no model took part."""


def trajectory(episode: Episode, records: Iterable[ev.Record], engine_version: str) -> Trajectory:
    story = _Story(engine_version)
    for record in records:
        story.hear(record)
    if not story.steps:  # ATIF wants one.
        story.add("system", episode.error.message if episode.error else "The agent never started.")
    usage = episode.usage_by_role.get("agent", ev.Usage())
    totals = {f"total_{key}": value for key, value in msgspec.to_builtins(_metrics(usage)).items()}
    agent = {"name": episode.harness, "version": story.version, "model_name": episode.model}
    return Trajectory(
        schema_version=_VERSION,
        session_id=episode.id,
        agent={key: value for key, value in agent.items() if value is not None} | story.tools,
        steps=story.finish(),
        final_metrics=totals | {"total_steps": len(story.steps)},
        extra={"termyard": msgspec.to_builtins(episode)},
    )


class _Story:
    """A model's reply is a step. So is a command that no tool call stands for, as of an agent without a model."""

    def __init__(self, version: str) -> None:
        self.version, self.tools = version, Json()
        self.steps: list[Step] = []
        self._time = 0.0
        self._reply: Step | None = None
        self._unanswered: dict[str, Step] = {}
        self._running: dict[int | None, Result] = {}
        self._seen: list[tuple[Step, Result]] = []

    def add(self, source: Literal["system", "user", "agent"], message: str, **fields: Any) -> Step:
        stamp = datetime.fromtimestamp(self._time, UTC).isoformat()
        self.steps.append(step := Step(len(self.steps) + 1, source, message, stamp, **fields))
        return step

    def hear(self, record: ev.Record) -> None:
        self._time = record.time
        match event := record.event:
            case ev.ProgramStarted(package_version=str(version)) | ev.EpisodeImported(agent_version=version):
                self.version = version
            case ev.UserSaid():
                self._reply = None
                about = {"phase": event.phase, "slices": event.slices, "probes": event.probes}
                self.add("user", event.text, extra=None if event.phase == "instruction" else about)
            case ev.ModelRequested(role="agent"):
                self._requested(event)
            case ev.ModelReplied(role="agent"):
                self._replied(event)
            case ev.AgentReplied(text) if text and not (self._reply and self._reply.message == text):
                self.add("agent", text, llm_call_count=0)
            case ev.CommandStarted(command) if record.actor == "agent":
                self._running[record.seq] = self._command(command, record.seq)
            case ev.CommandHeld(command):
                self._command(command, record.seq).extra = {"held": True}
            case ev.CommandFinished(exit_code, output) if result := self._running.pop(record.cause, None):
                result.content, result.extra = output, {"exit_code": exit_code}

    def finish(self) -> list[Step]:
        """Where the model never got the results of its calls, what the commands printed stands in."""
        open_steps = {step.step_id for step in self._unanswered.values()}
        for step, result in self._seen:
            if step.step_id in open_steps:
                _observe(step, result)
        return self.steps

    def _requested(self, event: ev.ModelRequested) -> None:
        if event.tools and not self.tools:
            functions = [{"type": "function", "function": msgspec.to_builtins(it)} for it in event.tools]
            self.tools = {"tool_definitions": functions}
        for message in event.messages:
            if message.role == "system" and self.steps and self.steps[0].source != "system":
                self.steps.insert(0, Step(0, "system", message.content, self.steps[0].timestamp))
                for number, step in enumerate(self.steps, 1):
                    step.step_id = number
            elif asked := self._unanswered.pop(message.tool_call_id or "", None):
                _observe(asked, Result(message.tool_call_id, message.content))

    def _replied(self, event: ev.ModelReplied) -> None:
        calls = [Call(it.id, it.name, _arguments(it)) for it in event.message.tool_calls]
        self._reply = step = self.add("agent", event.message.content, tool_calls=calls or None)
        step.model_name, step.metrics, step.llm_call_count = event.model, _metrics(event.usage), 1
        self._unanswered |= {call.tool_call_id: step for call in calls}

    def _command(self, command: str, seq: int) -> Result:
        if self._reply and self._reply.tool_calls:
            self._seen.append((self._reply, result := Result()))
        else:
            call = Call(f"command_{seq}", "bash", {"command": command})
            step = self.add("agent", "", tool_calls=[call], llm_call_count=0)
            _observe(step, result := Result(call.tool_call_id))
        return result


def _observe(step: Step, result: Result) -> None:
    step.observation = Observation([*step.results, result])


def _metrics(usage: ev.Usage) -> Metrics:
    return Metrics(usage.input_tokens, usage.output_tokens, usage.cache_read_tokens, usage.cost_usd)


def _arguments(call: ev.ToolCall) -> Json:
    try:
        return msgspec.json.decode(call.arguments, type=Json)
    except (msgspec.DecodeError, RecursionError):
        return {"unparsed": call.arguments}
