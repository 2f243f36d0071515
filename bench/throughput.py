"""Times termyard against Harbor on one task, whole process against whole process.

    python -m bench throughput [--episodes 16] [--concurrency 16] [--repeats 3] [--image NAME]

The task, its reference solution and its test are one line each. All sides use the same folder, image and
concurrency, have no network, log as they do by default, and take turns. Harbor gets its faster compose overlay.
termyard runs as many episodes as Harbor, and also more, where start-up weighs less; the targets apply to the
larger count. The first use installs Harbor under .bench/. It exits with 1 if a target is missed.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory, mkdtemp

import termyard
from bench.rescoring import timed

HARBOR = "harbor==0.26.0"
HOME = Path(__file__).parents[1] / ".bench"
HARBOR_VENV = HOME / "harbor"
HARBOR_VARIABLES = ("HARBOR_TELEMETRY=0", "LITELLM_LOCAL_MODEL_COST_MAP=True", "HF_HUB_OFFLINE=1")
OVERLAY = "services:\n  main:\n    network_mode: none\n    stop_grace_period: 0s\n"
DOCKER_TARGET, NATIVE_TARGET = 3, 25

TASK = {
    "instruction.md": "Write hello to /tmp/greeting.\n",
    "solution/solve.sh": "#!/bin/bash\necho hello > /tmp/greeting\n",
    "tests/test.sh": "#!/bin/bash\ncat /tmp/greeting | grep -c hello > /logs/verifier/reward.txt\n",
}
TERMYARD = ("-m", "termyard")
# Only root on the engine's machine can read a container's layer. This takes everyone else's path.
TERMYARD_THROUGH_API = (
    "-c",
    "from termyard.engine.sandbox.docker import sandbox; from termyard.cli.main import main;"
    "assert sandbox._is_plain_layer; sandbox._is_plain_layer = lambda _: False; raise SystemExit(main())",
)


@dataclass
class Side:
    name: str
    play: Callable[[int], float]
    """Runs that many episodes, and returns the seconds that it took."""
    episodes: int
    target: int | None = None
    rates: list[float] = field(default_factory=list)


class Rig:
    """The task, and a fresh folder for each run of it, which is also that run's HOME."""

    def __init__(self, scratch: Path, image: str, concurrency: int) -> None:
        self._scratch, self._task, self._concurrency = scratch, scratch / "greeting", concurrency
        for name, text in (TASK | {"task.toml": f'[environment]\ndocker_image = "{image}"\n'}).items():
            (self._task / name).parent.mkdir(parents=True, exist_ok=True)
            (self._task / name).write_text(text)
        (self._task / "environment").mkdir()
        host = _docker("context", "inspect", "--format", "{{.Endpoints.docker.Host}}")
        self._env = ["env", f"PATH={os.environ['PATH']}", f"DOCKER_HOST={host}"]

    def harbor(self, count: int) -> float:
        folder = self._folder()
        (folder / "overlay.yaml").write_text(OVERLAY)
        command = [*self._env, *HARBOR_VARIABLES, str(HARBOR_VENV / "bin/harbor"), "run", "--agent", "oracle"]
        command += ["--extra-docker-compose", "overlay.yaml", "--path", *self._work(count)]
        seconds = timed(command, folder).seconds
        trials = [json.loads(path.read_text()) for path in folder.glob("jobs/*/*/result.json")]
        rewards = [(trial["verifier_result"] or {}).get("rewards") for trial in trials]
        _expect("Harbor", rewards.count({"reward": 1}), count, folder)
        return seconds

    def termyard(self, sandbox: str, program: tuple[str, str], count: int) -> float:
        folder = self._folder()
        command = [
            *self._env,
            f"TERMYARD_CACHE={HOME / 'cache'}",
            sys.executable,
            *program,
            "run",
            "-a",
            "oracle",
        ]
        command += ["--sandbox", sandbox, "--network", "none", "--retries", "0", *self._work(count)]
        seconds = timed(command, folder).seconds
        passed = sum(episode.reward == 1 for episode in termyard.episodes(db=folder / "termyard.db"))
        _expect(f"termyard on {sandbox}", passed, count, folder)
        return seconds

    def _work(self, count: int) -> list[str]:
        return [str(self._task), "-k", str(count), "-n", str(self._concurrency)]

    def _folder(self) -> Path:
        """Of the user's Docker settings it has only the plug-ins, since Harbor needs compose."""
        folder = Path(mkdtemp(dir=self._scratch))
        settings = Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker")
        (folder / ".docker").mkdir()
        if (plugins := settings.absolute() / "cli-plugins").is_dir():
            (folder / ".docker/cli-plugins").symlink_to(plugins)
        return folder


def main() -> int:
    arguments = _parser().parse_args()
    _docker("compose", "version")
    if not _docker("image", "ls", "--quiet", arguments.image):
        _docker("pull", arguments.image)
    _install_harbor(arguments.python)
    with TemporaryDirectory() as scratch:
        sides = _sides(Rig(Path(scratch), arguments.image, arguments.concurrency), arguments)
        # Untimed: this compiles bytecode, and exports the image for the native sandbox.
        for play in dict.fromkeys(side.play for side in sides):
            play(1)
        for repeat in range(arguments.repeats):
            for side in sides[::-1] if repeat % 2 else sides:
                seconds = side.play(side.episodes)
                side.rates.append(side.episodes / seconds)
                print(f"{side.name}: {side.episodes} episodes in {seconds:.1f} s", file=sys.stderr)
    print(
        f"Median (lowest-highest) of {arguments.repeats}, {arguments.concurrency} at once, "
        f"on {arguments.image}, {os.cpu_count()} cores. Every episode passed."
    )
    return int(not _report(sides))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for flag, default, text in (
        ("--episodes", 16, "for every side"),
        ("--docker-episodes", 32, "the larger count on Docker"),
        ("--native-episodes", 256, "the larger count on native"),
        ("--concurrency", 16, "for every side"),
        ("--repeats", 3, "of each row"),
    ):
        parser.add_argument(
            flag, type=_count, default=default, metavar="N", help=f"{text} (default: {default})"
        )
    parser.add_argument("--image", default="python:3.12-slim", help="needs bash (default: %(default)s)")
    parser.add_argument("--python", help="Python 3.12 or newer, for Harbor (default: from PATH or pyenv)")
    return parser


def _count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def _sides(rig: Rig, arguments: argparse.Namespace) -> list[Side]:
    """Harbor comes first."""
    equal = arguments.episodes
    sides = [Side(f"{HARBOR}, with overlay", rig.harbor, equal)]
    for sandbox, larger, target in (
        ("docker", max(equal, arguments.docker_episodes), DOCKER_TARGET),
        ("native", max(equal, arguments.native_episodes), NATIVE_TARGET),
    ):
        name, play = f"termyard, {sandbox}", partial(rig.termyard, sandbox, TERMYARD)
        if larger > equal:
            sides.append(Side(name, play, equal))
        sides.append(Side(name, play, larger, target))
        if sandbox == "docker" and os.geteuid() == 0:
            play = partial(rig.termyard, sandbox, TERMYARD_THROUGH_API)
            sides.append(Side(f"{name}, state by API", play, equal))
    return sides


def _report(sides: list[Side]) -> bool:
    """Each ratio is to Harbor's rate in the same round. Return whether every target was met."""
    print(f"{'':<32}{'episodes':>8}  {'episodes/s':<22}{'times Harbor':<20}target")
    met = True
    for side in sides:
        ratios = [ours / theirs for ours, theirs in zip(side.rates, sides[0].rates, strict=True)]
        reached = median(ratios) >= (side.target or 0)
        verdict = f"{side.target}, {'met' if reached else 'missed'}" if side.target else ""
        print(
            f"{side.name:<32}{side.episodes:>8}  {_spread(side.rates, 2):<22}{_spread(ratios, 1):<20}{verdict}"
        )
        met &= reached
    return met


def _spread(values: list[float], digits: int) -> str:
    return f"{median(values):.{digits}f} ({min(values):.{digits}f}-{max(values):.{digits}f})"


def _expect(side: str, passed: int, count: int, folder: Path) -> None:
    if passed != count:
        said = (folder / "output").read_text()[-3000:]
        sys.exit(f"{said}\n{side} passed {passed} of {count} episodes, so the timing means nothing.")


def _docker(*arguments: str) -> str:
    if not shutil.which("docker"):
        sys.exit("This benchmark needs a Docker engine, the `docker` command and its compose plug-in.")
    done = subprocess.run(["docker", *arguments], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"`docker {' '.join(arguments)}` failed: {done.stderr.strip()}")
    return done.stdout.strip()


def _install_harbor(python: str | None) -> None:
    if not (HARBOR_VENV / "bin/pip").exists():
        subprocess.run([_python_for_harbor(python), "-m", "venv", HARBOR_VENV], check=True)
    subprocess.run([HARBOR_VENV / "bin/pip", "install", "--quiet", HARBOR], check=True)


def _python_for_harbor(chosen: str | None) -> str:
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    usual = [
        "python3.12",
        *map(str, sorted(pyenv.glob("versions/3.12*/bin/python"))),
        "python3.13",
        sys.executable,
    ]
    probe = "import sys; sys.exit(sys.version_info < (3, 12))"
    for python in filter(None, map(shutil.which, [chosen] if chosen else usual)):
        if subprocess.run([python, "-c", probe], capture_output=True).returncode == 0:
            return python
    sys.exit("Harbor needs Python 3.12 or newer. Install it, or name it with --python.")


if __name__ == "__main__":
    sys.exit(main())
