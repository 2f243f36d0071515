import os
import subprocess
import tempfile
from contextlib import ExitStack
from functools import cache

import pytest
from hypothesis import settings
from support import DOCKER_IMAGE, Yard, need

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

PROVIDER_VARIABLES = ("OPENAI_", "ANTHROPIC_", "GEMINI_", "GOOGLE_")


@pytest.fixture(autouse=True, scope="session")
def own_environment():
    """No test sees this machine's model settings or fills its cache."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(PROVIDER_VARIABLES)]:
            patch.delenv(name)
        patch.setenv("TERMYARD_CACHE", f"{tempfile.gettempdir()}/termyard-tests-{os.getuid()}")
        yield


@cache
def docker_problem():
    try:
        found = subprocess.run(["docker", "image", "inspect", DOCKER_IMAGE], capture_output=True, timeout=60)
    except OSError:
        return "there is no docker command"
    return found.returncode and f"no Docker engine with the image {DOCKER_IMAGE} (see TERMYARD_TEST_IMAGE)"


@cache
def native_problem():
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    from termyard import InputError
    from termyard.engine.sandbox.backends import open_backends

    async def try_out():
        async with open_backends() as backends:
            await backends.native()

    with ThreadPoolExecutor(1) as pool:
        error = pool.submit(asyncio.run, try_out()).exception()
    if error and not isinstance(error, InputError):
        raise error
    return error and str(error)


@pytest.fixture
def native(tmp_path):
    need(not native_problem(), native_problem())
    return Yard(tmp_path, "native", "host")


@pytest.fixture
def docker(tmp_path):
    need(not docker_problem(), docker_problem())
    return Yard(tmp_path, "docker", None)


@pytest.fixture
def docker_api(docker, monkeypatch):
    """Docker as a user other than root has it."""
    monkeypatch.setenv("TERMYARD_DOCKER_API", "1")
    return docker


@pytest.fixture(params=["native", "docker"])
def yard(request):
    """The test runs once on each back end."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def serve(monkeypatch):
    """Starts a scripted model server, and points every provider at it."""
    from termyard.testing import ScriptedServer

    def start(respond):
        server = servers.enter_context(ScriptedServer(respond))
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        return server

    with ExitStack() as servers:
        yield start
