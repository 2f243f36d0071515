"""Keeps 500 native episodes alive at once. Each makes ten calls to a model that takes five seconds.

Memory is the peak of the summed proportional set sizes, read every three seconds. The engine's side is the engine
and all its Python helper processes. The sandboxes' side is their shells.
"""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from bench.measure import Figure, expect, options, report
from bench.rig import ON_HOST, model, open_rig
from termyard.testing import ScriptedServer

CALLS = 10


class Peaks:
    def __init__(self) -> None:
        self.engine = self.sandboxes = 0.0
        self.done = threading.Event()

    def follow(self, pid: int) -> None:
        threading.Thread(target=self._watch, args=(pid,), daemon=True).start()

    def _watch(self, pid: int) -> None:
        while not self.done.wait(3):
            sizes, python = {True: 0.0, False: 0.0}, os.path.realpath(sys.executable)
            for process in _family(pid):
                with suppress(OSError, IndexError):
                    pss = int((process / "smaps_rollup").read_text().split("Pss:")[1].split()[0])
                    sizes[os.readlink(process / "exe") == python] += pss / 1024
            self.engine, self.sandboxes = max(self.engine, sizes[True]), max(self.sandboxes, sizes[False])


def _family(pid: int) -> Iterator[Path]:
    yield (process := Path(f"/proc/{pid}"))
    with suppress(OSError):
        for thread in os.listdir(process / "task"):
            for child in (process / "task" / thread / "children").read_text().split():
                yield from _family(int(child))


def main() -> int:
    given = options(__doc__, episodes=500, model_seconds=5).parse_args()
    count = given.episodes

    def one_round() -> Iterator[Figure]:
        peaks = Peaks()
        with ScriptedServer(model(CALLS - 1, given.model_seconds)) as server:
            flags = (*ON_HOST, "-m", "openai/m", "-n", count)
            seconds = rig.play(count, *flags, env=server.env, started=peaks.follow).cost.seconds
        peaks.done.set()
        expect("model calls", len(server.requests), count * CALLS)
        yield Figure("most calls waiting for the model at once", server.peak_in_flight)
        yield Figure("time, over the model's alone", seconds / (CALLS * given.model_seconds), most=1.4)
        yield Figure("the engine and its helper processes: MB", peaks.engine, most=600)
        yield Figure("the sandboxes' shells: MB", peaks.sandboxes)

    with open_rig() as rig:
        rig.play(1, *ON_HOST)
        return report(one_round, given.repeats)


if __name__ == "__main__":
    sys.exit(main())
