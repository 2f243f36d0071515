"""Measures the steps of other episodes while one floods its terminal, against while it sleeps.

A step runs from one model call to the next, with an instant model. Only those during the flood count.
"""

import sys
from collections.abc import Iterator
from itertools import pairwise
from statistics import median

import termyard
from bench.measure import Figure, options, report
from bench.rig import ON_HOST, SOLUTION, model, open_rig
from termyard.store.events import CommandFinished, CommandStarted, ModelRequested
from termyard.testing import Call, ScriptedServer, play


def main() -> int:
    given = options(__doc__, others=8, steps=60).parse_args()

    def median_step(command: str) -> float:
        flooder, other = (
            play(Call("bash", {"command": f"{SOLUTION}; timeout 4 {command}"})),
            model(given.steps),
        )
        flags = [f"-mopenai/{name}" for name in ("flooder", *range(given.others))]
        with ScriptedServer(lambda it: (flooder if it.model == "flooder" else other)(it)) as server:
            db = rig.play(1, *ON_HOST, *flags, env=server.env).db
        logs = {it.model: termyard.events(it.id, db=db) for it in termyard.episodes(db=db)}
        edges = (CommandStarted, CommandFinished)
        began, ended = (it.time for it in logs.pop("openai/flooder") if isinstance(it.event, edges))
        return median(
            end - start
            for records in logs.values()
            for start, end in pairwise(it.time for it in records if isinstance(it.event, ModelRequested))
            if began <= start and end <= ended
        )

    def one_round() -> Iterator[Figure]:
        yield Figure("median step with no flood: ms", 1000 * (calm := median_step("sleep 9")))
        for command in ("cat /dev/zero", "yes"):
            yield Figure(f"  times that, beside `{command}`", median_step(command) / calm, most=2)

    with open_rig() as rig:
        return report(one_round, given.repeats)


if __name__ == "__main__":
    sys.exit(main())
