"""Joins a Ray cluster, or starts one that lasts for the run."""

import asyncio
import logging
import os
import secrets
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager, contextmanager
from importlib import import_module
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import anyio
import ray

from termyard.cluster.address import AUTO, LOCAL
from termyard.store.errors import InputError

_LOOPBACK = ("localhost:", "127.0.0.1:", "[::1]:")
_OBJECT_STORE_BYTES = 256 << 20
_LOCAL_VARIABLES = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name: stay on loopback, on any system.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_worker_niceness": "0",  # Sandboxes would inherit it, and their time limits are those of any run.
}


@asynccontextmanager
async def connected(address: str) -> AsyncIterator[None]:
    if ray.is_initialized():
        if address != AUTO:
            raise InputError(
                'This program has joined a Ray cluster already. Pass ray="auto" to use that one.'
            )
        yield
        return
    loop = asyncio.get_running_loop()
    # One thread from first to last: Ray's processes die with the thread that started them.
    with ThreadPoolExecutor(1) as thread:
        stack = ExitStack()
        try:
            await loop.run_in_executor(thread, stack.enter_context, _session(address))
            yield
        finally:
            with anyio.CancelScope(shield=True):
                await loop.run_in_executor(thread, stack.close)


@contextmanager
def _session(address: str) -> Iterator[None]:
    with ExitStack() as stack:
        options = stack.enter_context(_local_options()) if address == LOCAL else {}
        if address == LOCAL or address.startswith(_LOOPBACK):
            # Otherwise Ray trades loopback for the machine's outward address.
            stack.enter_context(_constant("ENABLE_RAY_CLUSTER", False))
        # Ray would take SIGTERM from whoever means to stop the run in good order.
        stack.enter_context(_constant("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True))
        # It may hold the token of an earlier run's cluster.
        import_module("ray._raylet").AuthenticationTokenLoader.instance().reset_cache()
        stack.callback(ray.shutdown, wait_for_processes=True)
        try:
            ray.init(address, logging_level=logging.ERROR, **options)
        except Exception as error:
            raise InputError(
                f"--ray {address}: Ray did not start ({error}). Run termyard on a node of the cluster, with "
                "the cluster's versions of Ray and Python."
            ) from error
        yield


@contextmanager
def _local_options() -> Iterator[dict[str, Any]]:
    """For a cluster that no other user can call, that calls nobody, and that leaves nothing behind."""
    with (
        # Not in TMPDIR: its sockets' paths may be only 107 bytes long.
        TemporaryDirectory(prefix="termyard-", dir="/tmp", ignore_cleanup_errors=True) as folder,
        _defaults(_LOCAL_VARIABLES | {"RAY_AUTH_TOKEN": secrets.token_hex()}),
        # Even with the dashboard and statistics off, this server asks the clouds' metadata addresses where it is.
        patch("ray._private.node.Node.start_api_server"),
        patch("ray._private.node.Node._webui_url", "", create=True),
        # Under `uv run`, Ray would copy the current folder for its workers, and have uv install it all again.
        _constant("RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),
    ):
        yield {
            "include_dashboard": False,
            "num_gpus": 0,
            "resources": {"TPU": 0},  # Finding one, Ray would ask a metadata address about it.
            "object_store_memory": _OBJECT_STORE_BYTES,
            "_node_ip_address": "127.0.0.1",
            "_temp_dir": folder,
        }


def _constant(name: str, value: bool) -> AbstractContextManager[object]:
    """Ray reads the variables behind these as it is imported, which the user's program may have done long ago."""
    return patch(f"ray._private.ray_constants.{name}", value)


@contextmanager
def _defaults(variables: dict[str, str]) -> Iterator[None]:
    added = {name: value for name, value in variables.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)
