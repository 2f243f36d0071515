"""Times `termyard score` against `inspect score` on like samples, whole process against whole process.

Each episode and each sample is an instruction, three commands with their output, and a reply. On both sides a
scorer from a file counts the commands, and its scores are added to a fresh copy of the log.
"""

import asyncio
import json
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import termyard
from bench import peers
from bench.measure import Cost, Figure, expect, options, report, timed
from termyard.store import events as ev
from termyard.store.journal import Journal, new_id
from termyard.store.writer import open_writer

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


def main() -> int:
    given = options(__doc__, episodes=2000).parse_args()
    count, programs = given.episodes, peers.inspect()

    def theirs() -> Cost:
        command = [programs / "inspect", "score", "copy.eval", "--scorer", "theirs.py@command_count"]
        cost = _on_a_copy([*command, "--action", "append", "--overwrite", "--display", "none"], log, scratch)
        timed([programs / "python", "-c", THEIR_CHECK, "copy.eval"], scratch)
        expect("Inspect's scores", int((scratch / "output").read_text().split()[-1]), count * len(COMMANDS))
        return cost

    def ours(size: int) -> Cost:
        command = [sys.executable, "-m", "termyard", "score", "--scorer", "ours.py:command_count"]
        cost = _on_a_copy([*command, "--db", "copy.db"], scratch / f"{size}.db", scratch)
        expect("our scores", _total_score(scratch / "copy.db"), size * len(COMMANDS))
        return cost

    def one_round() -> Iterator[Figure]:
        inspect, few, many = theirs(), ours(count), ours(10 * count)
        yield Figure(f"{peers.INSPECT}, {count} samples: seconds", inspect.seconds)
        yield Figure(f"termyard, {count} episodes: seconds", few.seconds)
        yield Figure("  times as fast", inspect.seconds / few.seconds, least=15)
        yield Figure(f"{10 * count} episodes over {count}: time", many.seconds / few.seconds, most=12)
        yield Figure(f"{10 * count} episodes over {count}: memory", many.megabytes / few.megabytes, most=1.25)

    with TemporaryDirectory() as folder:
        scratch = Path(folder)
        (scratch / "theirs.py").write_text(THEIR_SCORER)
        (scratch / "ours.py").write_text(OUR_SCORER)
        for size in (count, 10 * count):
            _write_log(scratch / f"{size}.db", size)
        timed([programs / "python", "-c", THEIR_RUN, str(count)], scratch)
        (log,) = (scratch / "logs").glob("*.eval")
        return report(one_round, given.repeats)


def _on_a_copy(command: list[str | Path], log: Path, scratch: Path) -> Cost:
    shutil.copy(log, scratch / f"copy{log.suffix}")
    os.sync()  # Or the first commit would pay for writing the copy out.
    return timed(command, scratch)


def _total_score(path: Path) -> int:
    return sum(episode.scores["command_count"] for episode in termyard.episodes(db=path))


def _write_log(path: Path, count: int) -> None:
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
