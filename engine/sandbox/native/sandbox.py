"""One native sandbox."""

import copy
import os
import shutil
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Self

import anyio

from termyard.engine.errors import SandboxError
from termyard.engine.files import File, Snapshot
from termyard.engine.sandbox.base import COLUMNS, ROWS, Death, Image, Network, Process
from termyard.engine.sandbox.native import client, errands, jobs
from termyard.engine.sandbox.native.cgroups import Cgroups
from termyard.engine.sandbox.native.client import Job, Launcher, NativeProcess
from termyard.engine.sandbox.processes import Stop


def find_slirp() -> str | None:
    """slirp4netns, which connects a private network namespace to the outside without privileges."""
    return shutil.which("slirp4netns") if os.access("/dev/net/tun", os.R_OK | os.W_OK) else None


class NativeSandbox:
    def __init__(
        self, launcher: Launcher, cgroups: Cgroups, image: Image, layout: jobs.Layout, first: jobs.Command
    ) -> None:
        self.image = image
        self.workdir = first.workdir
        self._launcher = launcher
        self._cgroups = cgroups
        self._layout = layout
        self._command = first
        self._init: Job | None = None
        self._uplink: tuple[Job, int] | None = None

    async def boot(self) -> None:
        with anyio.CancelScope(shield=True):  # Until the reply comes, nothing could kill the new process.
            init = self._init = await self._launcher.start("new", (), jobs.boot, self._layout, self._command)
            await init.result()
        # While it is still a copy of the launcher, the kernel lets nobody enter its namespaces.
        with open(init.handles.pop(), "rb", buffering=0) as closes_at_exec:
            await anyio.wait_readable(closes_at_exec)

    async def spawn(
        self, argv: Sequence[str], *, user: str | None = None, env: Mapping[str, str] = {}, tty: bool = False
    ) -> Process:
        command = self._command._replace(
            argv=argv,
            user=user or self._command.user,
            env={**self._command.env, **env},
            window=(ROWS, COLUMNS) if tty else None,
        )
        job = await self._launcher.start("inside", self._handle(), jobs.spawn, command)
        try:
            await job.result()
        except BaseException:
            job.close()
            raise
        return NativeProcess(job)

    async def write(self, files: Sequence[File]) -> None:
        await self._launcher.call(self._handle(), errands.write, self._command.verifier, list(files))

    async def read(self, paths: Sequence[str], limit: int) -> Snapshot:
        return await self._launcher.call(
            self._handle(), errands.read, self._command.verifier, list(paths), limit
        )

    async def changes(self, limit: int) -> Snapshot:
        return await self._launcher.call((), errands.changes, self._layout.folder, limit)

    async def stop(self, order: Stop) -> list[str]:
        return await self._launcher.call(self._handle(), errands.stop, order)

    async def set_network(self, network: Network) -> None:
        if network != "public":
            await self._disconnect()
        elif self._command.own_network and not self._uplink:
            await self._connect()

    async def death(self) -> Death | None:
        if not (self._init and self._init.exit.done()):
            return None
        name = os.path.basename(self._layout.folder)
        return Death(self._init.exit.result(), self._cgroups.ran_out_of_memory(name))

    async def shield(self) -> Self:
        await self._launcher.call(self._handle(), errands.shield)
        view = copy.copy(self)
        view._command = self._command._replace(verifier=True)
        return view

    async def unshield(self) -> None:
        await self._launcher.call(self._handle(), errands.unshield)

    def service(self, name: str | None) -> Self:
        if name is not None:
            raise SandboxError(f"there is no service {name!r}: the task has no compose file")
        return self

    async def aclose(self) -> None:
        init, self._init = self._init, None
        if init is None:
            return
        await self._disconnect()
        with closing(init):
            if init.handles:
                client.kill(init)
            await init.wait()
        self._cgroups.remove(os.path.basename(self._layout.folder))
        await self._launcher.call((), errands.remove, self._layout.folder)

    def _handle(self, index: int = 0) -> list[int]:
        if not self._init or not self._init.handles:
            raise SandboxError("the sandbox was removed")
        return [self._init.handles[index]]

    async def _connect(self) -> None:
        (their_leash, leash), (ready, their_ready) = os.pipe(), os.pipe()
        with open(ready, "rb", buffering=0) as signal:
            try:
                handles = [*self._handle(1), their_leash, their_ready]
                self._uplink = (
                    await self._launcher.start("beside", handles, jobs.connect, find_slirp()),
                    leash,
                )
            finally:
                os.close(their_leash)
                os.close(their_ready)
            await anyio.wait_readable(signal)
            if not signal.read(1):
                raise SandboxError("slirp4netns could not connect the sandbox; try --network host")

    async def _disconnect(self) -> None:
        if self._uplink:
            (slirp, leash), self._uplink = self._uplink, None
            os.close(leash)
            with closing(slirp):
                await slirp.wait()
