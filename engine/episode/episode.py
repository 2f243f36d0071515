"""Plays one episode: sandbox, then for each step the agent, the final state and the verifier, then the seal."""

import os
import traceback
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, nullcontext
from dataclasses import dataclass
from typing import Literal

import anyio
from anyio.abc import TaskGroup
from msgspec.structs import replace

from termyard.engine.episode import artifacts, setup
from termyard.engine.episode.agent import Agent
from termyard.engine.episode.allowance import Allowance, Budget
from termyard.engine.episode.blame import agents_damage
from termyard.engine.episode.context import AgentContext
from termyard.engine.errors import EpisodeError, Forfeit, RunStopped, SandboxError
from termyard.engine.files import File
from termyard.engine.harness import TaskInfo
from termyard.engine.run.admission import Admission
from termyard.engine.run.plan import Plan
from termyard.engine.run.specs import unenforced
from termyard.engine.sandbox.base import Sandbox, Spec
from termyard.engine.stored import store_files
from termyard.engine.tasks import variables
from termyard.engine.tasks.model import Network, Step
from termyard.engine.terminal.terminal import SandboxTerminal
from termyard.engine.verify import results
from termyard.engine.verify.verifier import Verification
from termyard.store import events as ev
from termyard.store.errors import LogError, first_error
from termyard.store.journal import Journal

FINAL_STATE_BYTES = 64 << 20
TEARDOWN_SEC = 120


@dataclass(frozen=True)
class Shared:
    """What all the episodes of a batch have in common."""

    plan: Plan
    batch: Journal
    admission: Admission
    budget: Budget
    warn: Callable[[str], None]


class Episode:
    def __init__(self, shared: Shared, journal: Journal, started: ev.EpisodeStarted) -> None:
        self._shared, self._plan, self._journal, self._started = shared, shared.plan, journal, started
        self._settings, self._specs = shared.plan.settings, shared.plan.specs
        self._task = shared.plan.tasks[started.task]
        self._kind = shared.plan.harnesses[started.harness]
        self._spec = self._specs.agent(self._task)
        self._network = self._spec.networks[0]
        self._cleanup = AsyncExitStack()

    async def play(self) -> ev.EpisodeFinished:
        """However it ends, the episode is sealed and its sandboxes go. Returns once that is on disk."""
        self._journal.append("engine", self._started)
        finished = ev.EpisodeFinished("unfinished", "run_stopped", detail="the run was interrupted")
        try:
            async with anyio.create_task_group() as actors:
                finished = await self._play(actors)
                actors.cancel_scope.cancel()
        except Exception as error:
            finished = _ended_by(first_error(error))
        finally:
            try:
                self._journal.append("engine", finished)
                self._shared.batch.append("engine", ev.EpisodeSealed(self._journal.id, self._journal.hash))
            finally:
                await self._tear_down()
        await self._journal.commit()
        return self._journal.secrets.mask_event(finished)

    async def _play(self, actors: TaskGroup) -> ev.EpisodeFinished:
        for spec in self._specs.all(self._task):  # A verifier that cannot be built should cost no tokens.
            await self._plan.backend.prepare(spec)
        await self._cleanup.enter_async_context(self._shared.admission.place())
        sandbox = await self._start(self._spec, "agent")
        allowance = Allowance(
            self._settings.max_steps, Budget(self._settings.max_episode_cost), self._shared.budget
        )
        terminal = SandboxTerminal(
            sandbox,
            self._journal,
            actors,
            command_timeout=self._settings.command_timeout,
            on_failure=allowance.fail,
        )
        name = self._started.model
        model = self._plan.models.bind(name, "agent", self._journal, allowance) if name else None
        info = TaskInfo(self._task.name, self._task.mcp_servers, self._task.skills_dir)
        agent = Agent(
            self._kind, AgentContext(terminal, model, info, allowance, self._journal), terminal, self._journal
        )
        try:
            return await self._play_steps(sandbox, terminal, agent)
        except EpisodeError as error:
            if error.kind in ("sandbox", "verifier") and terminal.last_command:
                raise await agents_damage(sandbox, terminal.died_in) or error from None
            raise
        finally:
            await agent.stop()
            terminal.close()

    async def _play_steps(
        self, sandbox: Sandbox, terminal: SandboxTerminal, agent: Agent
    ) -> ev.EpisodeFinished:
        rewards: list[dict[str, float]] = []
        ending: tuple[ev.EndReason, str] = ("completed", "")
        for step in self._task.steps:
            last = step is self._task.steps[-1]
            await self._begin(step, sandbox, agent)
            await terminal.start(step.user)
            seconds = self._settings.agent_timeout or (step.timeout_sec and self._scaled(step.timeout_sec))
            reason, detail = await agent.work(step.instruction, seconds)
            if last:
                await agent.stop()
            left_running = await terminal.stop()
            terminal.append("engine", ev.AgentStopped(reason, detail, tuple(left_running)))
            ending = ending if reason == "completed" else (reason, detail)
            state = await sandbox.changes(FINAL_STATE_BYTES)
            self._journal.append(
                "engine", ev.FinalState(await store_files(self._journal, state.files), state.cut)
            )
            rewards.append(
                await self._verify(step, sandbox, state.files, services=bool(left_running), last=last)
            )
            if any(rewards[-1].get(key, -float("inf")) < least for key, least in step.min_reward.items()):
                break
        reward, by_key = results.combine(rewards, self._task.reward_strategy)
        return ev.EpisodeFinished("scored", ending[0], reward, by_key, detail=ending[1])

    async def _begin(self, step: Step, sandbox: Sandbox, agent: Agent) -> None:
        if step.name:
            self._journal.append("engine", ev.StepStarted(step.name))
        await self._switch(sandbox, self._task.environment.network)
        folder = self._task.folder
        await setup.begin_step(sandbox, folder, step, self._journal, self._spec.environment.start_timeout_sec)
        if self._kind.capabilities.solution and (solution := step.solution):
            await sandbox.write(
                [file for source, target in solution.files for file in folder.files(source, target)]
            )
            resolved = replace(solution, env=variables.resolve(solution.env, os.environ))
            agent.context.task = replace(agent.context.task, solution=resolved)
        await self._switch(sandbox, step.network)

    async def _verify(
        self, step: Step, sandbox: Sandbox, changes: Sequence[File], *, services: bool, last: bool
    ) -> dict[str, float]:
        collected = await artifacts.collect(
            sandbox, step, self._journal, in_final_state=not self._spec.environment.compose
        )
        step = replace(
            step, verifier=replace(step.verifier, timeout_sec=self._scaled(step.verifier.timeout_sec))
        )
        if (spec := self._specs.verifier(self._task, step)) is None:
            await self._switch(sandbox, step.verifier.network)
            verification = Verification(self._task.folder, step, self._journal, changes)
            return await verification.shared(sandbox, services=services, more_steps=not last)
        if last:
            await sandbox.aclose()
        apart = await self._start(spec, "verifier")
        await artifacts.restore(apart, collected)
        await apart.set_network(self._specs.network(step.verifier.network))
        rewards = await Verification(self._task.folder, step, self._journal, ()).separate(apart)
        await apart.aclose()
        return rewards

    async def _start(self, spec: Spec, purpose: Literal["agent", "verifier"]) -> Sandbox:
        backend = self._plan.backend
        # A compose project mostly waits for its services, and must not keep others waiting meanwhile.
        async with (
            nullcontext()
            if spec.environment.compose or purpose == "verifier"
            else self._shared.admission.starting
        ):
            sandbox = await backend.start(spec)
        self._cleanup.push_async_callback(sandbox.aclose)
        about = (backend.name, sandbox.image.name, sandbox.image.digest, spec.networks[0])
        self._journal.append("engine", ev.SandboxStarted(purpose, *about, tuple(unenforced(backend, spec))))
        await setup.settle(sandbox, spec, self._journal)
        return sandbox

    async def _switch(self, sandbox: Sandbox, policy: Network) -> None:
        if (network := self._specs.network(policy)) != self._network:
            await sandbox.set_network(network)
            self._network = network
            self._journal.append("engine", ev.NetworkChanged(network))

    def _scaled(self, seconds: float) -> float:
        return seconds * self._settings.timeout_multiplier

    async def _tear_down(self) -> None:
        with anyio.move_on_after(TEARDOWN_SEC, shield=True):
            try:
                await self._cleanup.aclose()
            except SandboxError as error:
                self._shared.warn(f"a sandbox could not be removed ({error}); run `termyard clean` later")


def _ended_by(error: BaseException) -> ev.EpisodeFinished:
    match error:
        case LogError():
            raise error
        case Forfeit():
            return ev.EpisodeFinished("scored", error.reason, 0.0, {"reward": 0.0}, detail=str(error))
        case RunStopped():
            return ev.EpisodeFinished("unfinished", "run_stopped", detail=str(error))
        case EpisodeError():
            failure = ev.Failure(error.kind, str(error))
        case OSError():
            failure = ev.Failure("sandbox", f"this machine ran short of something: {error}")
        case _:
            failure = ev.Failure(
                "internal", f"{error!r}\n{''.join(traceback.format_exception(error, limit=-6))}"
            )
    return ev.EpisodeFinished("error", "error", error=failure)
