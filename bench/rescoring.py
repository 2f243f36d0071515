"""Times `termyard score` against `inspect score` on like samples, whole process against whole process.

    python -m bench.rescoring [--episodes 2000] [--repeats 3]

Each episode and each sample is an instruction, three commands with their output, and a reply. On both sides a
scorer from a file counts the commands, and its scores are added to a fresh copy of the log. The first use
installs inspect-ai under .bench/. It exits with 1 if a target is missed.
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple

INSPECT = "inspect-ai==0.3.298"
INSPECT_VENV = Path(__file__).parents[1] / ".bench" / "inspect"
LEAST_SPEED_UP = 15
GROWTH = 10
MOST_TIME_GROWTH, MOST_MEMORY_GROWTH = 1.2 * GROWTH, 1.25

INSTRUCTION = "Count the lines of each log, and write the total to /app/total."
COMMANDS = ("ls /app/logs", "wc -l /app/logs/*", "cat /app/logs/* | wc -l > /app/total")
OUTPUT = "  120 /app/logs/api.log\n" * 8
REPLY = "The total is in /app/total."

OUR_SCORER = "def command_count(episode):\n    return len(episode.commands)\n"
THEIR_SCORER = """
from inspect_ai.scorer import Score, mean, scorer

@scorer(metrics=[mean()])
def command_count():
    async def score(state, target):
        return Score(value=sum(len(getattr(it, "tool_calls", None) or ()) for it in state.messages))
    return score
"""
# One model call for each sample, where an episode of ours logs four: the smaller log favours Inspect.
THEIR_RUN = f"""
import sys
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.model import ChatMessageAssistant, ChatMessageTool, ModelOutput, ModelUsage, get_model
from inspect_ai.solver import solver
from inspect_ai.tool import ToolCall

@solver
def scripted():
    async def solve(state, generate):
        for n, command in enumerate({COMMANDS!r}):
            call = ToolCall(str(n), "bash", dict(command=command))
            state.messages.append(ChatMessageAssistant(content="", tool_calls=[call]))
            state.messages.append(ChatMessageTool(content={OUTPUT!r}, tool_call_id=call.id, function="bash"))
        return await generate(state)
    return solve

def reply(*_):
    output = ModelOutput.from_content("mockllm/model", {REPLY!r})
    output.usage = ModelUsage(input_tokens=100, output_tokens=10, total_tokens=110)
    return output

count = int(sys.argv[1])
task = Task(dataset=[Sample({INSTRUCTION!r}) for _ in range(count)], solver=scripted())
model = get_model("mockllm/model", custom_outputs=[reply() for _ in range(count)])
(log,) = eval(task, model=model, log_dir="logs", display="none", log_realtime=False)
assert log.status == "success", log.error
"""
THEIR_CHECK = """
import sys
from inspect_ai.log import read_eval_log
(result,) = read_eval_log(sys.argv[1], header_only=True).results.scores
print(round(result.scored_samples * result.metrics["mean"].value))
"""


class Cost(NamedTuple):
    seconds: float
    megabytes: float


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--episodes", type=int, default=2000)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    count, repeats = arguments.episodes, arguments.repeats
    _install_inspect()
    with TemporaryDirectory() as scratch:
        theirs = _inspect(Path(scratch), count, repeats)
        ours, larger = (_termyard(Path(scratch), size, repeats) for size in (count, count * GROWTH))
    print(f"Median of {repeats}, on {os.cpu_count()} cores at load {os.getloadavg()[0]:.1f}")
    for name, size, cost in (
        (INSPECT, count, theirs),
        ("termyard", count, ours),
        ("termyard", count * GROWTH, larger),
    ):
        print(f"{name:<22}{size:>7} episodes{cost.seconds:>8.2f} s{cost.megabytes:>7.0f} MB at peak")
    speed_up = theirs.seconds / ours.seconds
    slower, bigger = larger.seconds / ours.seconds, larger.megabytes / ours.megabytes
    print(f"Speed-up: {speed_up:.1f}x (target: at least {LEAST_SPEED_UP})")
    print(f"Time for {GROWTH}x the episodes: {slower:.1f}x (target: at most {MOST_TIME_GROWTH:g})")
    print(f"Memory for {GROWTH}x the episodes: {bigger:.2f}x (target: at most {MOST_MEMORY_GROWTH:g})")
    return int(speed_up < LEAST_SPEED_UP or slower > MOST_TIME_GROWTH or bigger > MOST_MEMORY_GROWTH)


def _install_inspect() -> None:
    if not (INSPECT_VENV / "bin/pip").exists():
        subprocess.run([sys.executable, "-m", "venv", INSPECT_VENV], check=True)
    subprocess.run([INSPECT_VENV / "bin/pip", "install", "--quiet", INSPECT], check=True)


def _inspect(scratch: Path, count: int, repeats: int) -> Cost:
    python = str(INSPECT_VENV / "bin/python")
    (scratch / "theirs.py").write_text(THEIR_SCORER)
    timed([python, "-c", THEIR_RUN, str(count)], scratch)
    (log,) = (scratch / "logs").glob("*.eval")
    command = [str(INSPECT_VENV / "bin/inspect"), "score", "copy.eval", "--scorer", "theirs.py@command_count"]
    cost = _repeat(
        [*command, "--action", "append", "--overwrite", "--display", "none"], log, scratch, repeats
    )
    timed([python, "-c", THEIR_CHECK, "copy.eval"], scratch)
    _expect(int((scratch / "output").read_text().split()[-1]), count)
    return cost


def _termyard(scratch: Path, count: int, repeats: int) -> Cost:
    log = scratch / f"{count}.db"
    (scratch / "ours.py").write_text(OUR_SCORER)
    # In another process, since a child's peak memory starts at that of its parent.
    with ProcessPoolExecutor(1) as pool:
        pool.submit(_write_log, log, count).result()
        command = [
            sys.executable,
            "-m",
            "termyard",
            "score",
            "--db",
            "copy.db",
            "--scorer",
            "ours.py:command_count",
        ]
        cost = _repeat(command, log, scratch, repeats)
        _expect(pool.submit(_total_score, scratch / "copy.db").result(), count)
    return cost


def _expect(total: int, count: int) -> None:
    if total != count * len(COMMANDS):
        sys.exit(f"The scores add up to {total}, not {count * len(COMMANDS)}, so the timing means nothing.")


def _repeat(command: list[str], log: Path, scratch: Path, repeats: int) -> Cost:
    costs = []
    for _ in range(repeats):
        shutil.copy(log, scratch / f"copy{log.suffix}")
        os.sync()  # Or the first commit would pay for writing the copy out.
        costs.append(timed(command, scratch))
    return Cost(*map(median, zip(*costs, strict=True)))


def timed(command: list[str], scratch: Path) -> Cost:
    """With no variable but a scratch HOME, so that neither side can find a key or a setting."""
    with (scratch / "output").open("w") as output:
        started = time.perf_counter()
        process = subprocess.Popen(
            command,
            cwd=scratch,
            env={"HOME": str(scratch)},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"{command[0]} failed:\n{(scratch / 'output').read_text()[-3000:]}")
    return Cost(seconds, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10))


def _total_score(path: Path) -> int:
    import termyard

    return sum(episode.scores["command_count"] for episode in termyard.episodes(db=path))


def _write_log(path: Path, count: int) -> None:
    import asyncio
    import json

    from termyard.store import events as ev
    from termyard.store.journal import Journal, new_id
    from termyard.store.writer import open_writer

    def think(journal: Journal, heard: ev.Message, said: ev.Message) -> None:
        asked = journal.append("agent", ev.ModelRequested("agent", "mock", 0, (heard,)))
        journal.append("model", ev.ModelReplied("agent", "mock", said, "end", ev.Usage(100, 10)), asked)

    def play(journal: Journal) -> None:
        journal.append("user", ev.UserSaid(INSTRUCTION))
        heard = ev.Message("user", INSTRUCTION)
        for number, command in enumerate(COMMANDS):
            call = ev.ToolCall(str(number), "bash", json.dumps({"command": command}))
            think(journal, heard, ev.Message("assistant", tool_calls=(call,)))
            started = journal.append("agent", ev.CommandStarted(command))
            journal.append("terminal", ev.TerminalOutput(OUTPUT))
            journal.append("terminal", ev.CommandFinished(0, OUTPUT), started)
            heard = ev.Message("tool", OUTPUT, tool_call_id=call.id)
        think(journal, heard, ev.Message("assistant", REPLY))
        journal.append("agent", ev.AgentReplied(REPLY))
        journal.append("engine", ev.AgentStopped("completed"))
        journal.append("engine", ev.EpisodeFinished("scored", "completed", 1.0, {"reward": 1.0}))

    async def write() -> None:
        async with open_writer(path) as writer:
            batch, run, tasks = Journal(writer), new_id(), tuple(f"task-{n}" for n in range(100))
            groups = (ev.Group("shell", "mock", "exec", tasks),)
            batch.append("engine", ev.RunPlanned(run, "bench", {}, {}, groups, -(-count // len(tasks))))
            for number in range(count):
                attempt, task = divmod(number, len(tasks))
                journal = Journal(writer)
                journal.append(
                    "engine", ev.EpisodeStarted(run, tasks[task], "", "shell", "mock", "exec", attempt + 1)
                )
                play(journal)
                batch.append("engine", ev.EpisodeSealed(journal.id, journal.hash))
                await writer.make_room()

    asyncio.run(write())


if __name__ == "__main__":
    sys.exit(main())
