"""Opens a back end. Each is imported only if it is used."""

import resource
from collections.abc import AsyncIterator, Collection
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import anyio

from termyard.engine.sandbox.base import Backend
from termyard.store.errors import InputError

if TYPE_CHECKING:
    from termyard.engine.sandbox.docker.backend import DockerBackend
    from termyard.engine.sandbox.native.backend import NativeBackend


class Backends:
    """Owns those that it opens. Each raises InputError, with the mend, where it cannot run."""

    def __init__(self, stack: AsyncExitStack) -> None:
        self._stack = stack

    async def docker(self) -> "DockerBackend":
        from termyard.engine.sandbox.docker.backend import DockerBackend

        backend = await DockerBackend.open()
        self._own(backend)
        return backend

    async def docker_if_any(self) -> "DockerBackend | None":
        try:
            return await self.docker()
        except InputError:
            return None

    async def native(
        self, docker: "DockerBackend | None" = None, hidden: Collection[Path] = ()
    ) -> "NativeBackend":
        from termyard.engine.sandbox.native.backend import NativeBackend

        backend = await NativeBackend.open(docker)
        self._own(backend)
        backend.hide(hidden)
        return backend

    def _own(self, backend: Backend) -> None:
        async def close() -> None:
            with anyio.CancelScope(shield=True):
                await backend.aclose()

        self._stack.push_async_callback(close)


@asynccontextmanager
async def open_backends() -> AsyncIterator[Backends]:
    _allow_many_files()
    async with AsyncExitStack() as stack:
        yield Backends(stack)


def _allow_many_files() -> None:
    """A live episode holds a few descriptors, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 65536 if hard < 0 else min(hard, 65536)), hard))
