"""The commands that show one episode."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from textwrap import indent
from typing import Any

import msgspec

from termyard.api import reading
from termyard.cli.main import OK
from termyard.cli.output import dollars, duration, shorten, write, write_json, write_table
from termyard.store import collab
from termyard.store import events as ev
from termyard.store.codec import type_name
from termyard.store.scoring import Check

_SHOWN_LINES = 30
_SHOWN_FILES = 15


def events(episode: str, db: str, as_json: bool) -> int:
    records = reading.events(episode, db=db)
    if as_json:
        write_json(list(map(_flat, records)))
        return OK
    rows = [
        [
            it.seq,
            f"{it.time - records[0].time:.3f}",
            it.actor,
            type_name(it.event),
            it.cause,
            _brief(it.event),
        ]
        for it in records
    ]
    write_table(["seq", "time", "actor", "type", "cause", "body"], rows)
    return OK


def show(episode: str, db: str, as_json: bool) -> int:
    about = reading.episode(episode, db=db)
    records = reading.events(about.id, db=db)
    if as_json:
        write_json(msgspec.to_builtins(about) | {"events": list(map(_flat, records))})
        return OK
    agent = " with ".join(filter(None, [about.harness, about.model]))
    write(f"Episode {about.id}: {about.task}, by {agent}, {about.mode}, attempt {about.attempt}")
    if about.parent:
        write(f"It starts from the recorded steps of {about.parent}.")
    verdicts = _by_evidence(about.checks)
    for record in records:
        for heading, body in _describe(record.event):
            if heading:
                write(f"[{record.seq}] {heading}")
            if body.strip():
                write(indent(body.rstrip().lstrip("\n"), "    "))
        for check in verdicts.pop(record.seq, ()):
            write(f"  >> {_verdict(check)}")
    for check in (check for rest in verdicts.values() for check in rest):
        write(f"  >> {_verdict(check)}")
    if about.reverified:
        write(f"Verified again since: the reward is now {about.reward:g}.")
    if about.finished is None:
        write("unfinished: it was interrupted, or is still running")
    usage = about.usage
    took = duration(records[-1].time - about.started)
    write(
        f"{took}, {usage.input_tokens} tokens in, {usage.output_tokens} out, cost {dollars(usage.cost_usd)}"
    )
    return OK


def _by_evidence(checks: Sequence[Check]) -> dict[int, list[Check]]:
    """Each verdict stands after the last event that it cites."""
    placed = defaultdict(list)
    for check in checks:
        placed[max(check["cites"], default=0)].append(check)
    return placed


def _verdict(check: Check) -> str:
    cites = f", events {', '.join(map(str, check['cites']))}" * bool(check["cites"])
    item = f"{check['scenario']} {check['item']}"
    return f"{check['verdict'].upper()} {item} ({check['decided_by']}{cites}): {check['reason']}"


def describe(it: ev.Differed) -> str:
    what = it.what.replace("_", " ")
    verb = "diverged" if it.diverged else "differed, without diverging,"
    return f"It {verb} at the parent's event {it.parent_seq}: the {what} was {it.recorded!r}, and is now {it.now!r}."


def _flat(record: ev.Record) -> dict[str, Any]:
    return {"seq": record.seq, "time": record.time, "actor": record.actor, "cause": record.cause} | dict(
        msgspec.to_builtins(record.event)
    )


def _brief(event: ev.Event) -> str:
    body = msgspec.to_builtins(event)
    del body["type"]
    return shorten(msgspec.json.encode(body).decode(), 400)


def _describe(event: ev.Event) -> Iterator[tuple[str, str]]:
    """A heading and a body, for the events that tell the story."""
    yield from _conversation(event)
    yield from _simulation(event)
    yield from _machinery(event)


def _conversation(event: ev.Event) -> Iterator[tuple[str, str]]:
    match event:
        case ev.UserSaid():
            notes = ["interruption"] * (event.phase == "interruption")
            notes += [
                *(f"slice {name}" for name in event.slices),
                *(f"probe {name}" for name in event.probes),
            ]
            yield f"user ({', '.join(notes)}):" if notes else "user:", event.text
        case ev.AgentReplied() if event.text:
            yield "agent:", event.text
        case ev.ModelReplied() if event.message.tool_calls and event.message.content:
            yield "model:", event.message.content
        case ev.ModelRetried():
            yield f"model retried after {event.wait_sec:g} s:", event.problem
        case ev.KeysSent():
            yield f"typed {shorten(event.keys, 300)!r}", ""
        case ev.CommandStarted():
            first, _, rest = event.command.partition("\n")
            yield f"$ {first}", _excerpt(rest)
        case ev.CommandHeld():
            yield f"held back: {event.command}", ""
        case ev.CommandFinished():
            ending = (
                "timed out"
                if event.timed_out
                else "stopped"
                if event.exit_code is None
                else f"exit code {event.exit_code}"
            )
            yield "", _excerpt(event.output) + f"\n({ending})" * (event.exit_code != 0)
        case ev.ShellEnded():
            yield "the shell ended, and was replaced", ""


def _simulation(event: ev.Event) -> Iterator[tuple[str, str]]:
    match event:
        case collab.ProbeTriggered():
            yield f"probe {event.scenario} triggered ({event.trigger})", ""
        case collab.UserActed():
            yield f"the user ran: {event.command}", _excerpt(event.output)
        case collab.SimulatorFault():
            yield "the simulated user went wrong:", event.problem
        case collab.ConversationEnded():
            owed = ", ".join([*event.owed_slices, *event.undelivered_probes])
            yield f"conversation ended: {event.reason}", f"never said: {owed}" * bool(owed)
        case collab.HardCheckRan():
            yield (
                f"hard check {event.check}: {shorten(event.command, 200)}",
                _excerpt(event.stdout + event.stderr),
            )
        case ev.Differed():
            yield describe(event), ""


def _machinery(event: ev.Event) -> Iterator[tuple[str, str]]:
    match event:
        case ev.SandboxStarted():
            yield (
                f"{event.purpose}'s sandbox: {event.backend}, image {event.image}, network {event.network}",
                "",
            )
        case ev.StepStarted():
            yield f"step {event.name}", ""
        case ev.HookRan():
            yield f"{event.purpose}: {event.command} (exit code {event.exit_code})", _excerpt(event.output)
        case ev.AgentStopped():
            left = f"left running: {', '.join(event.left_running)}" * bool(event.left_running)
            yield f"agent stopped: {event.reason}", f"{event.detail}\n{left}".strip()
        case ev.FinalState():
            yield "changed files:", f"{_files(event.files)}\n{event.cut or ''}"
        case ev.VerifierRan():
            tests = "\n".join(f"{test.status}: {test.name}" for test in event.tests)
            failed = not tests or any(test.status == "failed" for test in event.tests)
            yield "verifier:", f"{_excerpt(event.output) * failed}\n{tests}".strip()
        case ev.EpisodeFinished(error=ev.Failure(kind, message)):
            yield f"error: {kind}", message
        case ev.EpisodeFinished():
            reward = "" if event.reward is None else f", reward {event.reward:g}"
            yield f"{event.status}{reward} ({event.end_reason})", event.detail


def _files(files: Sequence[ev.FileRecord]) -> str:
    lines = [f"{'-' if file.kind == 'deleted' else '+'} {file.path}" for file in files if file.kind != "dir"]
    more = [f"and {len(lines) - _SHOWN_FILES} more"] * (len(lines) > _SHOWN_FILES)
    return "\n".join(lines[:_SHOWN_FILES] + more) or "none"


def _excerpt(text: str) -> str:
    lines = [shorten(line, 300) for line in text.rstrip().split("\n")]
    if (extra := len(lines) - _SHOWN_LINES) > 1:
        lines[_SHOWN_LINES // 2 : -_SHOWN_LINES // 2] = [
            f"[{extra} more lines: see `termyard events --json`]"
        ]
    return "\n".join(lines)
