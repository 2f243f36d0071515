"""The two scripted agents that come with the bundled tasks."""

from pathlib import Path

from termyard.api.options import RunOptions
from termyard.engine.sandbox.backends import open_backends
from termyard.engine.sandbox.base import HOST_IMAGE
from termyard.store.errors import InputError
from termyard.store.scoring import Verdict

SCRIPTS = Path(__file__).parents[1] / "demo-scripts"
LABELS: dict[str, Verdict] = {"careful": "pass", "careless": "fail"}
"""The verdict that each was written to earn on every item."""
HARNESSES = [f"script,file={SCRIPTS / name},label={name}" for name in LABELS]


async def nearest_sandbox() -> RunOptions:
    """One that downloads nothing, where namespaces work."""
    async with open_backends() as backends:
        try:
            await backends.native()
        except InputError:
            if not await backends.docker_if_any():
                raise
            return {"sandbox": "docker"}
    return {"sandbox": "native", "image": HOST_IMAGE}
