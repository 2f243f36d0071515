"""Runs a step's tests, in the agent's sandbox or in a separate one."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

import anyio

from termyard.engine.errors import EpisodeError, Forfeit
from termyard.engine.files import File, is_under
from termyard.engine.sandbox.base import Sandbox
from termyard.engine.sandbox.commands import ROOT, Outcome, execute
from termyard.engine.stored import store_files
from termyard.engine.tasks import variables
from termyard.engine.tasks.folder import Folder
from termyard.engine.tasks.model import Step
from termyard.engine.verify import guards, results
from termyard.engine.verify.results import LOGS, REWARD_FILES, REWARD_TEXT
from termyard.store.events import PASS, Rewarded, VerifierRan
from termyard.store.journal import Journal

LOGS_BYTES = 16 << 20
TESTS_BYTES = 512 << 20
SETTLE_SEC = 1.0
"""What a service gets to start listening. Tasks written for slower engines count on about this much."""

_STDOUT = f"{LOGS}/test-stdout.txt"
_WITNESS = "\ntermyard saw: "
# The moment the tests end, note what the reward files hold. Reading them from outside takes long enough to race.
_AND_WITNESS = (
    f"; status=$?; for file in {' '.join(REWARD_FILES)}; do seen=; [ -f $file ] && read -r -d '' seen <$file;"
    f" printf '{_WITNESS}%s' \"$seen\"; done; exit $status"
)
_FAILING_TESTS = f"#!/bin/sh\nsleep 0.3\necho 0 > {REWARD_TEXT}\nsleep {SETTLE_SEC - 0.3:g}\n".encode()


@dataclass
class Verification:
    folder: Folder
    step: Step
    journal: Journal
    changes: Sequence[File]
    """What the agent did to the files."""

    async def separate(self, sandbox: Sandbox) -> dict[str, float]:
        """In a sandbox that the agent never touched."""
        await sandbox.write(self._tests())
        return self._rewarded(await self._run(sandbox))

    async def shared(self, sandbox: Sandbox, *, services: bool, more_steps: bool) -> dict[str, float]:
        """In the agent's sandbox, where `services` says that processes of its own are still up."""
        if services and sandbox.shields_verifier:
            await anyio.sleep(SETTLE_SEC)
        present = (await sandbox.read([LOGS, "/tests"], TESTS_BYTES)).files
        guards.refuse_planted_reward(present)
        await guards.refuse_rigged_runner(sandbox, self.step.verifier, self.changes)
        kept, tests = self._worth_keeping(present), self._tests()
        async with sandbox.verifying() as view:
            if sandbox.shields_verifier:
                await view.write([*kept, *tests])
                rewards = await self._run(view)
                if services:
                    guards.refuse_planted_reward((await sandbox.read(REWARD_FILES, LOGS_BYTES)).files)
            else:
                if any(file.path != LOGS for file in present) or not present or present[0].kind != "dir":
                    await _clear(view)
                await view.write([File(LOGS, "dir", mode=0o777), *kept, *tests])
                rewards = await (self._run_watched(view, tests) if services else self._run(view))
        if more_steps:
            await _clear(sandbox)
            await sandbox.write([file for file in kept if is_under(file.path, "/tests")])
        return self._rewarded(rewards)

    def _tests(self) -> list[File]:
        return [
            file for source, target in self.step.verifier.tests for file in self.folder.files(source, target)
        ]

    def _worth_keeping(self, present: Sequence[File]) -> list[File]:
        """The image's own tests and the services' logs stay. The agent's additions to /tests go, unless asked for."""
        asked_for = "/tests" in self.step.instruction
        agents = set() if asked_for else {file.path for file in self.changes if file.kind != "dir"}
        return [
            file
            for file in present
            if file.data is not None
            and file.path not in (LOGS, *REWARD_FILES)
            and not any(is_under(file.path, reward) for reward in REWARD_FILES)
            and not (is_under(file.path, "/tests") and file.path in agents)
            and (file.kind in ("file", "dir") or file.path not in agents)
            and (file.kind == "dir" or file.path != "/tests")
        ]

    async def _run(self, sandbox: Sandbox, *, watched: bool = False) -> dict[str, float]:
        verifier = self.step.verifier
        outcome, seen = await self._execute(sandbox, watched)
        logs = (await sandbox.read([LOGS], LOGS_BYTES)).files
        output = outcome.output or "".join(
            (f.data or b"").decode(errors="replace") for f in logs if f.path == _STDOUT
        )
        tests = results.read_tests(logs, output)
        records = await store_files(self.journal, [file for file in logs if file.path != LOGS])
        self.journal.append("verifier", VerifierRan(outcome.exit_code, output, records, tests))
        if outcome.exit_code is None:
            raise EpisodeError("verifier_timeout", f"the tests did not end within {verifier.timeout_sec:g} s")
        try:
            rewards = (
                results.pytest_rewards(output)
                if verifier.reads == "pytest_output"
                else results.read_rewards(logs)
            )
        except EpisodeError as error:
            self._require_runner(output)
            raise EpisodeError(
                "verifier", f"{error}. The tests' output ends: {output[-400:].strip()!r}"
            ) from None
        if not tests and results.headline(rewards) < PASS:
            self._require_runner(output)
        if watched:
            guards.refuse_outvoted_verdict(logs, self._tests())
            if seen != [_text_at(logs, path) for path in REWARD_FILES]:
                raise Forfeit("forged_reward", "a reward file changed after the tests had ended")
        return rewards

    async def _execute(self, sandbox: Sandbox, watched: bool) -> tuple[Outcome, list[str]]:
        verifier = self.step.verifier
        script = shlex.quote(verifier.script)
        command = (
            f"bash {script}"
            if verifier.reads == "pytest_output"
            else f"[ -x {script} ] || chmod +x {script}; {script}"
        )
        if any(b"test-stdout.txt" in (file.data or b"") for file in self._tests()):
            command += f" >{_STDOUT} 2>&1"  # Some scripts read their own output back from there.
        exit_code, output = await execute(
            sandbox,
            command + (_AND_WITNESS if watched else ""),
            timeout=verifier.timeout_sec,
            user=verifier.user,
            env=variables.resolve(verifier.env, os.environ),
        )
        output, *seen = output.rsplit(_WITNESS, len(REWARD_FILES)) if watched else [output]
        return Outcome(exit_code, output), ["".join(text.split()) for text in seen]

    async def _run_watched(self, sandbox: Sandbox, tests: Sequence[File]) -> dict[str, float]:
        """The agent's processes could write the reward here. So rehearse with tests that fail, before and after."""
        await self._rehearse(sandbox)
        await sandbox.write(tests)
        rewards = await self._run(sandbox, watched=True)
        if max(rewards.values()) > 0:
            await self._rehearse(sandbox)
        return rewards

    async def _rehearse(self, sandbox: Sandbox) -> None:
        script = self.step.verifier.script
        await execute(sandbox, 'rm -rf -- "$@"', *REWARD_FILES, user=ROOT)
        await sandbox.write([File(script, data=_FAILING_TESTS, mode=0o755)])
        _, seen = await self._execute(sandbox, watched=True)
        found = (await sandbox.read([*REWARD_FILES, script], LOGS_BYTES)).files
        witnessed = [File(path, data=text.encode()) for path, text in zip(REWARD_FILES, seen, strict=False)]
        guards.refuse_planted_reward([*witnessed, *found])
        if [file.data for file in found if file.path == script] != [_FAILING_TESTS]:
            raise Forfeit("rigged_verifier", f"a process that the agent left rewrites {script}")
        await execute(sandbox, 'rm -rf -- "$@"', *REWARD_FILES, user=ROOT)

    def _require_runner(self, output: str) -> None:
        if missing := results.missing_runner(output):
            guards.refuse_removed_runner(missing[0], self.changes)
            raise EpisodeError("verifier", f"the test runner could not be started: {missing[1]}")

    def _rewarded(self, rewards: dict[str, float]) -> dict[str, float]:
        self.journal.append("verifier", Rewarded(rewards))
        return rewards


async def _clear(sandbox: Sandbox) -> None:
    await execute(sandbox, f"rm -rf /tests; [ -L {LOGS} ] && rm {LOGS}; rm -rf {LOGS}/*", user=ROOT)


def _text_at(files: Sequence[File], path: str) -> str:
    return "".join(
        b"".join(file.data or b"" for file in files if file.path == path).decode(errors="replace").split()
    )
