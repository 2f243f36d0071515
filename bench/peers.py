"""Installs the programs that termyard is measured against, under .bench/."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from uv import find_uv_bin

HOME = Path(__file__).parents[1] / ".bench"
HARBOR, INSPECT = "harbor==0.26.0", "inspect-ai==0.3.298"
_HARBOR_VARIABLES = ("HARBOR_TELEMETRY=0", "LITELLM_LOCAL_MODEL_COST_MAP=True", "HF_HUB_OFFLINE=1")


def harbor() -> list[str]:
    """The words that start it, after `env`."""
    return [*_HARBOR_VARIABLES, str(_install(HARBOR, _newer_python()) / "harbor")]


def inspect() -> Path:
    """The folder of its programs."""
    return _install(INSPECT, sys.executable)


def _install(package: str, python: str) -> Path:
    venv, uv = HOME / package.replace("==", "-"), [find_uv_bin(), "--quiet"]
    if not (venv / "installed").exists():
        subprocess.run([*uv, "venv", "--clear", "--python", python, venv], check=True)
        subprocess.run([*uv, "pip", "install", "--compile-bytecode", "--python", venv, package], check=True)
        (venv / "installed").touch()
    return venv / "bin"


def _newer_python() -> str:
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    usual = [sys.executable, "python3.12", "python3.13", *sorted(pyenv.glob("versions/3.12*/bin/python"))]
    probe = "import sys; sys.exit(sys.version_info < (3, 12))"
    for python in filter(None, (shutil.which(str(name)) for name in usual)):
        if subprocess.run([python, "-c", probe], capture_output=True).returncode == 0:
            return python
    sys.exit("Harbor needs Python 3.12 or newer. Put one on the PATH as python3.12.")
