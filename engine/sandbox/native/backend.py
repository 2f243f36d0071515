"""The native back end."""

import errno
import itertools
import os
import sys
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Self

import anyio

from termyard.engine.errors import EpisodeError, SandboxError
from termyard.engine.files import is_under
from termyard.engine.sandbox import owner
from termyard.engine.sandbox.base import HOST_IMAGE, KEEPER, Image, Sandbox, Spec
from termyard.engine.sandbox.docker.recipe import image_name, name_refusals
from termyard.engine.sandbox.native import errands, jobs, layers, linux
from termyard.engine.sandbox.native.cgroups import Cgroups
from termyard.engine.sandbox.native.client import Launcher
from termyard.engine.sandbox.native.images import Roots
from termyard.engine.sandbox.native.sandbox import NativeSandbox, find_slirp
from termyard.engine.tasks.folder import Folder
from termyard.engine.tasks.model import Environment
from termyard.store.errors import InputError

if TYPE_CHECKING:
    from termyard.engine.sandbox.docker.backend import DockerBackend

_ROOT_NAMES = ("", "root", "0")
_MORE_IDS = (
    "Install uidmap and give this user ranges in /etc/subuid and /etc/subgid, or use --sandbox docker."
)
_ALLOW_NAMESPACES = (
    "It needs Linux 5.12 or newer with user namespaces allowed. On Ubuntu 24.04 and later, run "
    "`sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0`; in a container, start that with --privileged. "
    "Or start a Docker engine and use --sandbox docker."
)
_numbers = itertools.count()


class NativeBackend:
    name = "native"

    def __init__(self, launcher: Launcher, scratch: Path, docker: "DockerBackend | None") -> None:
        self.launcher = launcher
        self.cgroups = Cgroups()
        self.disk: Path | None = owner.cache_folder()
        self._scratch = scratch
        self._roots = Roots(launcher, docker)
        self._slirp = find_slirp()
        self._host_binds = layers.host_binds()
        self._hidden: list[str] = []

    @classmethod
    async def open(cls, docker: "DockerBackend | None" = None) -> Self:
        """Raises InputError, with the mend, where native sandboxes cannot run."""
        if sys.platform != "linux" or os.uname().machine not in linux.PIVOT_ROOT:
            raise InputError("The native sandbox needs Linux on x86-64 or arm64. Use --sandbox docker.")
        scratch = owner.cache_folder() / "sandboxes" / _new_name()
        try:
            scratch.mkdir(mode=0o700, parents=True)
        except OSError as error:
            raise InputError(
                f"{scratch}: {error.strerror}. Set TERMYARD_CACHE to a folder of yours."
            ) from error
        try:
            backend = cls(await Launcher.open(scratch), scratch, docker)
        except (OSError, SandboxError) as error:
            with suppress(FileNotFoundError):
                scratch.rmdir()
            raise _cannot_start(error) from error
        try:
            await backend._set_up()
        except BaseException as error:
            with anyio.CancelScope(shield=True):
                await backend.aclose()
            if isinstance(error, SandboxError):
                raise _cannot_start(error) from error
            raise
        return backend

    def hide(self, paths: Collection[Path]) -> None:
        """Keep these out of sight, should they lie in what the `host` image shows of this machine."""
        package = Path(__file__).parents[3]
        real = {str(path.resolve()) for path in (*paths, package, owner.cache_folder())}
        self._hidden = sorted(p for p in real if any(is_under(p, shown) for shown in self._host_binds))

    def refusals(self, spec: Spec) -> list[str]:
        environment = spec.environment
        found = name_refusals(spec)
        if environment.compose:
            found.append(
                f"{environment.compose}: the native sandbox cannot run compose. Use --sandbox docker."
            )
        elif environment.image != HOST_IMAGE and not self._roots.can_provide(spec):
            found.append(
                f"the image {image_name(spec)} is not cached, and no Docker engine answers to provide it. "
                "Start one, or use --image host."
            )
        if len(set(spec.networks)) > 1 and not self._slirp:
            found.append(
                "network_mode differs between phases, and the native sandbox can switch it only with slirp4netns. "
                "Install that, or use --sandbox docker or --network none."
            )
        return found + self._user_refusals(spec.users)

    def unenforced(self, spec: Spec) -> list[str]:
        environment = spec.environment
        asked = {"memory_mb": environment.memory_mb, "cpus": environment.cpus, "the process limit": True}
        found = [
            f"{key} is not enforced: this user cannot make {controller} control groups"
            for (key, value), controller in zip(asked.items(), ("memory", "cpu", "pids"), strict=True)
            if value and not self.cgroups.enforces(controller)
        ]
        if "public" in spec.networks and not self._slirp:
            found.append(
                "episodes with a public network share this machine's ports and can reach each other's services; "
                "install slirp4netns to give each its own"
            )
        return found

    async def prepare(self, spec: Spec) -> None:
        if refusals := self._user_refusals([(await self._image(spec)).user]):
            raise EpisodeError("unsupported", refusals[0])

    async def start(self, spec: Spec) -> Sandbox:
        image, environment, name = await self._image(spec), spec.environment, _new_name()
        on_host = image is layers.HOST
        own_network = spec.networks[0] != "host" and bool(self._slirp or "public" not in spec.networks)
        folder = f"{self._scratch}/{name}"
        layout = jobs.Layout(
            folder,
            [
                f"../{_top(own_network)}",
                "../host" if on_host else os.path.relpath(self._roots.root_of(image), folder),
            ],
            (self._host_binds if on_host else {})
            | {path: str(source) for path, source in spec.binds.items()},
            self._hidden if on_host else [],
        )
        try:
            cgroups = self.cgroups.create(name, environment.cpus, environment.memory_mb)
        except OSError as error:
            self.cgroups.remove(name)
            raise SandboxError(f"cannot set the sandbox's limits: {error}") from error
        env = {"PATH": layers.DEFAULT_PATH, "HOSTNAME": jobs.HOSTNAME, **image.env, **environment.env}
        workdir = environment.workdir or image.workdir
        first = jobs.Command((*image.entrypoint, *KEEPER), image.user, workdir, env, cgroups, own_network)
        sandbox = NativeSandbox(self.launcher, self.cgroups, image, layout, first)
        try:
            await sandbox.boot()
            await sandbox.set_network(spec.networks[0])
        except BaseException:
            with anyio.CancelScope(shield=True):
                await sandbox.aclose()
            raise
        return sandbox

    async def sweep(self, *, images: bool = False) -> int:
        self.cgroups.sweep()
        owner.sweep_folders()
        cache = owner.cache_folder()
        found = [*cache.glob("sandboxes/*"), *cache.glob("images*/partial-*")]
        stale = [path for path in found if owner.is_gone(path.name.removeprefix("partial-"))]
        if images:
            if set(found) - {*stale, self._scratch}:
                raise InputError("Another termyard is running on the cached images. Let it finish first.")
            stale += cache.glob("images*")
        for path in stale:
            await self.launcher.call((), errands.remove, str(path))
        return len(stale)

    async def aclose(self) -> None:
        await self.launcher.aclose()

    async def _set_up(self) -> None:
        call = self.launcher.call
        await call((), errands.probe_scratch, str(self._scratch))
        await call((), errands.write_layer, str(self._scratch / "host"), layers.host_layer())
        for own in (True, False):
            await call(
                (), errands.write_layer, str(self._scratch / _top(own)), layers.top_layer(own_network=own)
            )
        try:
            await self._try_out()
        except SandboxError:
            self.cgroups.disable()  # Being allowed to make a group does not always allow joining it.
            await self._try_out()

    async def _try_out(self) -> None:
        environment = Environment(image=HOST_IMAGE, memory_mb=64, cpus=0.5)
        spec = Spec(folder=Folder(Path(), {}, lambda _: b""), environment=environment, networks=("none",))
        await (await self.start(spec)).aclose()

    async def _image(self, spec: Spec) -> Image:
        return layers.HOST if spec.environment.image == HOST_IMAGE else await self._roots.get(spec)

    def _user_refusals(self, users: Collection[str]) -> list[str]:
        return [
            f"the task runs as the user {user!r}, and the native sandbox has no id for a second user. {_MORE_IDS}"
            for user in users
            if not self.launcher.many_users and not set(user.split(":")) <= set(_ROOT_NAMES)
        ]


def _top(own_network: bool) -> str:
    return "own-network" if own_network else "shared-network"


def _cannot_start(error: Exception) -> InputError:
    full = any(os.strerror(number) in str(error) for number in (errno.ENOSPC, errno.EDQUOT))
    # The kernel also says "no space" when it allows no more namespaces.
    if full and isinstance(error, SandboxError):
        mend = f"Free some space under {owner.cache_folder()}, or set TERMYARD_CACHE to another folder."
    else:
        mend = _ALLOW_NAMESPACES
    return InputError(f"The native sandbox cannot start here ({error}). {mend}")


def _new_name() -> str:
    return f"{owner.this_engine()}-{next(_numbers)}"
