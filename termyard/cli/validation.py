"""The command that validates tasks."""

import shlex
import sys
from pathlib import Path
from typing import Any

from termyard.api import validation
from termyard.cli.listing import SHORT_ID
from termyard.cli.main import INCOMPLETE, OK
from termyard.cli.output import say, write, write_json
from termyard.cli.signals import interruptible
from termyard.forge.validation.trials import trial_log
from termyard.forge.validation.verdict import Validation

_WORDS = {True: "valid", False: "INVALID", None: "no verdict"}


def validate(db: str, as_json: bool, **options: Any) -> int:
    stream = sys.stderr if as_json else sys.stdout

    def show(verdict: Validation) -> None:
        write(f"{_WORDS[verdict.valid]:<12}{verdict.task}", stream)
        lines = [f"{it.check}: {it.message}" for it in verdict.problems]
        lines += [f"error, {verdict.error.kind}: {verdict.error.message}"] if verdict.error else []
        lines += [f"warning, {it.check}: {it.message}" for it in verdict.warnings]
        if verdict.trials and not verdict.valid:
            lines.append(
                "trials: " + ", ".join(f"{it.name} {it.episode[:SHORT_ID]}" for it in verdict.trials)
            )
        for line in lines:
            write("  " + line.replace("\n", "\n    "), stream)
        stream.flush()

    verdicts = interruptible(validation.validate(db=db, on_verdict=show, **options))
    counts = [sum(it.valid is valid for it in verdicts) for valid in _WORDS]
    if as_json:
        write_json(verdicts)
    else:
        write(
            f"\n{counts[0]} valid, {counts[1]} invalid" + f", {counts[2]} without a verdict" * bool(counts[2])
        )
        sys.stdout.flush()
    if any(it.trials and not it.valid for it in verdicts):
        say(f"See a trial with: termyard show EPISODE --db {shlex.quote(str(trial_log(Path(db))))}")
    return OK if counts[0] == len(verdicts) else INCOMPLETE
