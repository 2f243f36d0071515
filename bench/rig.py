"""Runs the real command line on a task whose reference solution and test are one line each."""

import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import NamedTuple

from aiohttp import web

import termyard
from bench import peers
from bench.measure import Cost, expect, timed
from termyard.testing import Answer, Call, Request, ScriptedServer

SOLUTION = "echo hello > /tmp/greeting"
TEST = "grep -c hello < /tmp/greeting"
ON_HOST = ("--sandbox", "native", "--image", "host")


class Played(NamedTuple):
    cost: Cost
    db: Path


class Rig:
    def __init__(self, scratch: Path, image: str) -> None:
        self.task, self._scratch = scratch / "greeting", scratch
        self.env = ["env", f"PATH={os.environ['PATH']}"]
        (self.task / "environment").mkdir(parents=True)
        for name, text in {
            "task.toml": f'[environment]\ndocker_image = "{image}"\n',
            "instruction.md": "Write hello to /tmp/greeting.\n",
            "solution/solve.sh": f"#!/bin/bash\n{SOLUTION}\n",
            "tests/test.sh": f"#!/bin/bash\n{TEST} > /logs/verifier/reward.txt\n",
        }.items():
            (self.task / name).parent.mkdir(exist_ok=True)
            (self.task / name).write_text(text)

    def folder(self) -> Path:
        """For one run of one program, and also its HOME."""
        return Path(mkdtemp(dir=self._scratch))

    def play(
        self,
        count: int,
        *flags: object,
        env: Mapping[str, str] = {},
        started: Callable[[int], None] = lambda pid: None,
    ) -> Played:
        """`count` attempts for each agent, and every one must pass."""
        folder, variables = self.folder(), {"TERMYARD_CACHE": peers.HOME / "cache", **env}
        command = [*self.env, *(f"{name}={value}" for name, value in variables.items()), sys.executable]
        command += [
            "-m",
            "termyard",
            "run",
            str(self.task),
            "--network",
            "none",
            "--retries",
            "0",
            "-k",
            str(count),
        ]
        cost = timed([*command, *map(str, flags)], folder, started)
        db = folder / "termyard.db"
        for group in termyard.report(db=db).groups:
            expect("termyard passed", group.scored * (group.pass_rate or 0), count)
        return Played(cost, db)


@contextmanager
def open_rig(image: str = "unused") -> Iterator[Rig]:
    with TemporaryDirectory() as scratch:
        yield Rig(Path(scratch), image)


def commands(count: int) -> list[str]:
    return [*(f"echo step {number}" for number in range(1, count)), SOLUTION]


def model(count: int, delay: float = 0.0) -> Callable[[Request], Answer]:
    """It asks for that many commands, one a call, and then says that it is done."""
    calls = [(Call("bash", {"command": command}),) for command in commands(count)]
    return lambda request: (
        Answer(calls=calls[request.turn], delay=delay)
        if request.turn < count
        else Answer("Done.", delay=delay)
    )


class InstantServer(ScriptedServer):
    """The same model over Chat Completions, at no cost. The tests' server checks the whole conversation each time."""

    def __init__(self, count: int) -> None:
        super().__init__(model(count))
        calls = ({"name": "bash", "arguments": json.dumps({"command": it})} for it in commands(count))
        said = [{"tool_calls": [{"id": f"call_{n}", "function": it}]} for n, it in enumerate(calls)]
        usage = {"prompt_tokens": 100, "completion_tokens": 10}
        self._bodies = [
            json.dumps({"choices": [{"message": message, "finish_reason": "stop"}], "usage": usage})
            for message in (*said, {"content": "Done."})
        ]

    async def _handle(self, wire: object, http: web.Request) -> web.Response:
        return web.json_response(text=self._bodies[(await http.read()).count(b'"tool_call_id"')])
