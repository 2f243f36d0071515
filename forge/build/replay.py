"""Finds the commands of a recording that did its work, by running them again. It needs no model."""

import posixpath
import re
import shlex
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from termyard.engine.files import is_under
from termyard.forge.build.facts import find_facts, holds_after
from termyard.forge.recordings.model import RecordedCommand
from termyard.forge.stages.draft import WORKDIR, Draft, bad_path
from termyard.forge.stages.job import Drop, Job
from termyard.forge.stages.repair import replay_flaws
from termyard.forge.stages.trial import SCRIPTS, open_sandbox, run_script

MAX_PRUNED = 40
"""Finding out whether a command is needed takes a sandbox, so only this many are tried."""
_MAX_MENDS = 20
_LOOKS = re.compile(
    r"(?:asciinema|bat|cat|clear|date|df|du|echo|exit|file|head|history|id|la|ll|logout|ls|man|ps|pwd|reset|stat"
    r"|tail|tree|type|uname|wc|which|whoami|git (?:diff|log|show|status))(?: [^>|;&`(\n]*)?|#.*"
)
_COMPLAINT = re.compile(
    r"not found|no such|unknown (?:command|option)|denied|not permitted|cannot|can't|invalid|unterminated|usage:"
    r"|unrecognized|is not a|error|fatal|failed|missing|exists|traceback|--help",
    re.IGNORECASE,
)
_LACK = re.compile(r"command not found|No such file or directory|No module named")
_IDENTITY = re.compile(
    r"""git config (?:--\w+ )?user\.(?:name|email) (?:"[^"]*"|'[^']*'|[^\s;&]+)(?: *(?:&&|;) *)?"""
)


class Result(NamedTuple):
    code: int
    output: str
    folder: str
    paths: frozenset[str]
    """What /app held afterwards."""


async def clean_solution(
    job: Job, draft: Draft, commands: Sequence[RecordedCommand]
) -> tuple[Draft, list[str]]:
    """The draft with its solution and input files, and the paths that the solution makes and removes again."""
    draft, steps, results = await _reproduce(job, draft, _prepared(commands))
    lines = [
        step.command if result.code == 0 else f"{{ {step.command}\n}} || true"
        for step, result in zip(steps, results, strict=True)
    ]
    pairs = list(zip(steps, results, lines, strict=True))
    useful = [line for step, _, line in pairs if not _LOOKS.fullmatch(step.command)]
    failed = {line for step, result, line in pairs if result.code and _COMPLAINT.search(step.output)}
    worked = [line for line in useful if line not in failed]
    # A command can fail at its end and still leave what a later one needs.
    lines = useful if failed and await replay_flaws(job, _with(draft, worked)) else worked
    lines = await _prune(job, draft, lines)
    results = await _run(job, draft, lines)
    gone = frozenset[str]().union(*(it.paths for it in results)) - results[-1].paths
    gone -= {f"{WORKDIR}/{path}" for path in draft.files}
    return _with(draft, lines), sorted(path for path in gone if posixpath.dirname(path) not in gone)[:20]


def _with(draft: Draft, lines: Sequence[str]) -> Draft:
    return replace(draft, solution="\n".join([f"cd {WORKDIR}", *lines]))


def _prepared(commands: Sequence[RecordedCommand]) -> list[RecordedCommand]:
    """Without what was interrupted, and with what the recording's author had set up beforehand."""
    steps = [
        replace(it, command=it.command.strip())
        for it in commands
        if "^C" not in it.output and it.exit_code != 130 and not re.match(r"\s*(exit|logout)\b", it.command)
    ]
    for index, step in enumerate(steps):
        if re.fullmatch(r"cat *>>? *[^\s<]+", step.command) and step.output:
            typed = step.output.removesuffix("^D").rstrip("\n")
            steps[index] = RecordedCommand(f"{step.command} <<'END_OF_TEXT'\n{typed}\nEND_OF_TEXT")
    seen = "\n".join(f"{it.command}\n{it.output}" for it in steps)
    setup = []
    if re.search(r"\bgit\b.*\bcommit\b", seen):
        steps = [
            replace(it, command=_IDENTITY.sub("", it.command).rstrip("& ") or ":")
            if _IDENTITY.search(it.command)
            else it
            for it in steps
        ]
        setup.append("export GIT_{AUTHOR,COMMITTER}_NAME=forge GIT_{AUTHOR,COMMITTER}_EMAIL=forge@localhost")
    if "git init" in seen and re.search(r"\bmain\b(?!\.)", seen) and "master" not in seen:
        setup.append("export GIT_CONFIG_COUNT=1 GIT_CONFIG_KEY_0=init.defaultBranch GIT_CONFIG_VALUE_0=main")
    return [*map(RecordedCommand, setup), *steps]


async def _reproduce(
    job: Job, draft: Draft, steps: list[RecordedCommand]
) -> tuple[Draft, list[RecordedCommand], list[Result]]:
    """Run the commands until each does as it did, supplying the folders and files that the recording shows."""
    for _ in range(_MAX_MENDS):
        results = await _run(job, draft, [step.command for step in steps])
        for index, (step, result) in enumerate(zip(steps, results, strict=False)):
            if _agrees(step, result):
                continue
            if (path := _shown_file(step, result)) and path not in draft.files:
                draft = replace(draft, files=draft.files | {path: step.output.rstrip("\n") + "\n"})
            elif folder := re.match(r"cd +([^\s;&|-][^;&|]*?) *(?:&&|;|$)", step.command):
                if steps[index - 1].command == f"mkdir -p {folder[1]}":
                    raise _failure(step, result)
                steps.insert(index, RecordedCommand(f"mkdir -p {folder[1]}"))
            elif _LOOKS.fullmatch(step.command):
                continue
            elif job.shop.options.network == "host" and not draft.online:
                draft = replace(draft, online=True)
            else:
                raise _failure(step, result)
            break
        else:
            if len(results) < len(steps):
                raise Drop(
                    "replay failed", f"`{steps[len(results)].command[:200]}` ends the shell or never ends"
                )
            return draft, steps, results
    raise Drop("replay failed", f"it needs more than {_MAX_MENDS} files or folders that it does not make")


def _agrees(step: RecordedCommand, result: Result) -> bool:
    complained = bool(_COMPLAINT.search(step.output))
    if _LACK.search(result.output) and not complained:
        return False
    if result.code == 0 or step.exit_code:
        return True
    return step.exit_code is None and (complained or step.output.split() == result.output.split())


def _shown_file(step: RecordedCommand, result: Result) -> str | None:
    if not (step.output and (name := re.fullmatch(r"cat +([\w./][\w./-]*)", step.command))):
        return None
    path = posixpath.normpath(posixpath.join(result.folder, name[1]))
    inside = path.removeprefix(f"{WORKDIR}/")
    return inside if is_under(path, WORKDIR) and not bad_path(inside) else None


def _failure(step: RecordedCommand, result: Result) -> Drop:
    said = re.sub(rf"{SCRIPTS}/\S+ (?:eval: )?line \d+: ", "", result.output[-300:]).strip()
    return Drop(
        "replay failed",
        f"`{step.command[:200]}` worked in the recording, but not here ({said or f'exit code {result.code}'}). "
        "Name an image that has what it needs with --image, or a model with -m.",
    )


async def _run(job: Job, draft: Draft, commands: Sequence[str]) -> list[Result]:
    """In one shell. There are fewer results than commands if one of them ends it."""
    folder = f"{SCRIPTS}/results"
    listing = f"find {WORKDIR} -maxdepth 6 -name .git -prune -o -print | head -n 5000"
    lines = [
        f"eval {shlex.quote(command)} >{folder}/{n}.out 2>&1\n{{ echo $?; pwd; {listing}; }} >{folder}/{n}"
        for n, command in enumerate(commands)
    ]
    async with open_sandbox(job, draft) as sandbox:
        await run_script(job, sandbox, "\n".join([f"mkdir {folder}", *lines]), "replay.sh")
        files = (await sandbox.read([folder], 32 << 20)).files
    texts = {posixpath.basename(it.path): (it.data or b"").decode(errors="replace") for it in files}
    results = []
    while len(rows := texts.get(str(len(results)), "").splitlines()) > 1 and rows[0].isdigit():
        results.append(
            Result(int(rows[0]), texts.get(f"{len(results)}.out", ""), rows[1], frozenset(rows[2:]))
        )
    return results


async def _prune(job: Job, draft: Draft, lines: list[str]) -> list[str]:
    """Leave out each command without which the end state means the same."""
    if flaws := await replay_flaws(job, _with(draft, lines)):
        raise Drop(*flaws[0])
    if not (facts := await find_facts(job, _with(draft, lines))):
        raise Drop("nothing to test", "its commands leave no lasting change that is the same each time")
    paths = _blurred(await holds_after(job, _with(draft, lines), facts))
    for index in reversed(range(min(len(lines), MAX_PRUNED))):
        fewer = lines[:index] + lines[index + 1 :]
        if paths and _blurred(await holds_after(job, _with(draft, fewer), facts)) == paths:
            lines = fewer
    return lines


def _blurred(paths: frozenset[str] | None) -> set[str]:
    """Without what differs from run to run: a repository's inner files, and numbers in names."""
    return {re.sub(r"\d+", "0", path) for path in paths or () if "/.git/" not in path}
