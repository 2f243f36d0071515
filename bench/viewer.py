"""Times the pages of `termyard view` on a log and on one ten times as large, and a very long episode.

A time is that of a whole HTTP request. The lists and the episode's page keep nothing between requests. The search
index and the leaderboard's figures are made on first use, by a pass over the run, which is timed apart.
With `chromium` and playwright, the long episode is also opened in a browser.
"""

import asyncio
import json
import random
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple
from urllib.request import ProxyHandler, build_opener

from bench.measure import Figure, expect, options, report
from termyard.store import events as ev
from termyard.store.journal import Journal, new_id
from termyard.store.scoring import Check, ScoreRecorded
from termyard.store.writer import open_writer

GROWTH, MOST_TIME_GROWTH = 10, 3
MOST_WAIT_MS = 1000
REQUESTS = 5
AGENTS = {"mock/small": (0.4, 0.002), "mock/large": (0.7, 0.02)}
"""The chance of a pass, and the cost of a call."""
SCENARIOS = ("1.4.2", "2.1.1", "3.1.1", "4.2.1", "5.3.1")
OUTPUT = "  120 /app/logs/api.log\n" * 8
_DIRECT = build_opener(ProxyHandler({}))


class Written(NamedTuple):
    run: str
    episode: str
    long_episode: str


def main() -> int:
    given = options(__doc__, episodes=2000, events=10_000).parse_args()
    sizes = (given.episodes, given.episodes * GROWTH)
    with TemporaryDirectory() as scratch, ExitStack() as servers:
        paths = [Path(scratch, f"{size}.db") for size in sizes]
        with ProcessPoolExecutor(2) as pool:
            logs = list(pool.map(write_log, paths, sizes, [given.events] * 2))
        sites = [(servers.enter_context(_viewer(path)), log) for path, log in zip(paths, logs, strict=True)]
        for size, (url, log) in zip(sizes, sites, strict=True):
            _first_uses(url, log, size)

        def one_round() -> Iterator[Figure]:
            yield from _pages(sites, sizes)
            yield from _long_episode(*sites[1], given.events)

        return report(one_round, given.repeats)


def _first_uses(url: str, log: Written, size: int) -> None:
    page, leaderboard = _get(f"{url}runs/{log.run}")
    expect("Episodes on the leaderboard", f"of {size:,} episodes" in page, True)
    page, index = "data-pending", 0.0
    while "data-pending" in page:
        page, more = _get(f"{url}runs/{log.run}/episodes?q=logs")
        index += more
    print(
        f"{size} episodes, first use: the leaderboard {leaderboard:.0f} ms, the search index {index:.0f} ms"
    )


def _pages(sites: list[tuple[str, Written]], sizes: tuple[int, int]) -> Iterator[Figure]:
    listed = "runs/{0.run}/episodes"
    pages = {
        "runs": ("runs", 1),
        "episodes": (listed, 50),
        "episodes that failed": (f"{listed}?status=failed", 50),
        "episodes of a task": (f"{listed}?task=task-7", 20),
        "episodes with an error": (f"{listed}?error=provider", 20),
        "episodes that failed an item": (f"{listed}?failed=2.1.1/item", 50),
        "episodes by three filters": (f"{listed}?task=task-7&status=passed&failed=any", 1),
        "search for a common word": (f"{listed}?q=logs", 50),
        "search for a rare word": (f"{listed}?q=needle", 1),
        "one episode": ("episodes/{0.episode}", 5),
        "leaderboard, again": ("runs/{0.run}", 4),
    }
    for name, (path, least) in pages.items():
        addresses = [url + path.format(log) for url, log in sites]
        for address in addresses:
            expect(f"{name}: it has its rows", _get(address)[0].count("stop") >= least, True)
        times = [[_get(address)[1] for address in addresses] for _ in range(REQUESTS)]
        small, large = map(median, zip(*times, strict=True))
        yield Figure(f"{name}: ms at {sizes[1]}", large)
        yield Figure(f"  times that at {sizes[0]}", large / small, most=MOST_TIME_GROWTH)


def _long_episode(url: str, log: Written, events: int) -> Iterator[Figure]:
    address, name = f"{url}episodes/{log.long_episode}", f"episode of {events} events"
    page, first = _get(address)
    last = max(map(int, re.findall(r"\?page=(\d+)", page)), default=1)
    playback, whole = _get(f"{address}/playback")
    expect("The long episode is long", len(json.loads(playback)["times"]) >= events, True)
    yield Figure(f"{name}, first page: ms", first, most=MOST_WAIT_MS)
    yield Figure("  last page: ms", _get(f"{address}?page={last}")[1], most=MOST_WAIT_MS)
    yield Figure("  its recording: ms", whole, most=MOST_WAIT_MS)
    if (chromium := shutil.which("chromium")) and find_spec("playwright"):
        yield from _in_browser(chromium, address)


def _in_browser(chromium: str, address: str) -> Iterator[Figure]:
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as browser:
        page = browser.new_page()
        page.goto(address.partition("episodes/")[0] + "runs")  # The browser's own start is not the page's.
        began = time.perf_counter()
        page.goto(address)
        yield Figure("  in Chromium, until it is loaded: ms", _since(began), most=MOST_WAIT_MS)
        page.wait_for_selector("#terminal button:enabled")
        yield Figure("  until the terminal is ready: ms", _since(began), most=3 * MOST_WAIT_MS)
        began = time.perf_counter()
        page.evaluate("location.hash = document.querySelectorAll('.command-started')[20].id")
        page.wait_for_selector(".ap-line:has-text('part-20.log')")
        yield Figure("  a jump to a command: ms", _since(began), most=MOST_WAIT_MS)


@contextmanager
def _viewer(db: Path) -> Iterator[str]:
    command = [sys.executable, "-m", "termyard", "view", "--db", str(db), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            yield re.findall(r"http://\S+", process.stdout.readline())[0]
        finally:
            process.terminate()


def _get(url: str) -> tuple[str, float]:
    began = time.perf_counter()
    with _DIRECT.open(url) as response:
        return response.read().decode(), _since(began)


def _since(began: float) -> float:
    return 1000 * (time.perf_counter() - began)


def write_log(path: Path, count: int, events: int) -> Written:
    """One run of two models in both modes. A larger one has more tasks, and more attempts at each."""
    attempts = 5 if count <= 2000 else 20
    tasks = tuple(f"task-{n}" for n in range(count // attempts // (2 * len(AGENTS))))
    groups = tuple(ev.Group("shell", model, mode, tasks) for model in AGENTS for mode in ("exec", "collab"))
    chance, run, ids = random.Random(count), new_id(), []

    async def write() -> None:
        async with open_writer(path) as writer:
            batch, scores = Journal(writer), Journal(writer)
            for task in tasks:
                batch.append("engine", ev.TaskStored(task, task, task, None, ()))
            batch.append("engine", ev.RunPlanned(run, f"bench-{count}", {}, {}, groups, attempts))
            for attempt, task, group in product(range(1, attempts + 1), tasks, groups):
                ids.append((journal := Journal(writer)).id)
                start = ev.EpisodeStarted(run, task, task, "shell", group.model, group.mode, attempt)
                journal.append("engine", start)
                reply = "The needle is found." if len(ids) == 2 else "The total is in /app/total."
                _play(journal, start, events // 4 if len(ids) == 1 else 3, reply, chance)
                batch.append("engine", ev.EpisodeSealed(journal.id, journal.hash))
                if group.mode == "collab":
                    scores.append(
                        "scorer", ScoreRecorded(journal.id, "collab", "1", {}, None, "", _checks(chance))
                    )
                await writer.make_room()

    asyncio.run(write())
    return Written(run, ids[-1], ids[0])


def _play(
    journal: Journal, start: ev.EpisodeStarted, commands: int, reply: str, chance: random.Random
) -> None:
    skill, cost = AGENTS[start.model or ""]
    journal.append("user", ev.UserSaid("Count the lines of the logs, and write the total to /app/total."))
    for number in range(commands):
        command, usage = f"wc -l /app/logs/part-{number}.log", ev.Usage(900, 40, cost)
        journal.append(
            "model", ev.ModelReplied("agent", "mock", ev.Message("assistant"), "tool_calls", usage)
        )
        started = journal.append("agent", ev.CommandStarted(command))
        journal.append("terminal", ev.TerminalOutput(f"$ {command}\n{OUTPUT}".replace("\n", "\r\n")))
        journal.append("terminal", ev.CommandFinished(0, OUTPUT), started)
    journal.append("agent", ev.AgentReplied(reply))
    if chance.random() < 0.02:
        finish = ev.EpisodeFinished("error", "error", error=ev.Failure("provider", "It answered 503."))
    else:
        finish = ev.EpisodeFinished("scored", "completed", float(chance.random() < skill))
    journal.append("engine", finish)


def _checks(chance: random.Random) -> list[Check]:
    return [
        Check(
            scenario=scenario,
            item="item",
            verdict="fail" if chance.random() < 0.25 else "pass",
            decided_by="rule",
            reason="By chance.",
            cites=[4],
            agreement=None,
        )
        for scenario in SCENARIOS
    ]


if __name__ == "__main__":
    sys.exit(main())
