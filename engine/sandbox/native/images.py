"""Docker images as cached root file systems. Once one is cached, it runs without Docker."""

import errno
import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from termyard.engine.errors import EpisodeError
from termyard.engine.sandbox import owner
from termyard.engine.sandbox.base import Image, Spec
from termyard.engine.sandbox.docker.recipe import image_name
from termyard.engine.sandbox.native import errands
from termyard.engine.sandbox.native.client import Launcher
from termyard.engine.sandbox.once import Once
from termyard.store.codec import content_hash

if TYPE_CHECKING:
    from termyard.engine.sandbox.docker.backend import DockerBackend


class Roots:
    def __init__(self, launcher: Launcher, docker: "DockerBackend | None") -> None:
        # Owners are stored as mapped ids, so a root made under one mapping is wrong under the other.
        self.folder = owner.cache_folder() / ("images" if launcher.many_users else "images-one-user")
        self._launcher = launcher
        self._docker = docker
        self._images: Once[Image] = Once()
        self._exports: Once[None] = Once()

    def can_provide(self, spec: Spec) -> bool:
        return self._docker is not None or self._remembered(spec) is not None

    def root_of(self, image: Image) -> Path:
        return self.folder / str(image.digest).removeprefix("sha256:")

    async def get(self, spec: Spec) -> Image:
        return await self._images.get(image_name(spec), lambda: self._provide(spec))

    async def _provide(self, spec: Spec) -> Image:
        if (docker := self._docker) is None:
            if image := self._remembered(spec):
                return image
            raise EpisodeError("image", f"{image_name(spec)} is not cached, and no Docker engine answers")
        image = await docker.images.get(spec)
        await self._exports.get(image.digest, lambda: self._export(docker, image))
        note = self._note(spec)
        draft = note.with_name(f"partial-{owner.this_engine()}-{note.name}")
        draft.write_bytes(msgspec.json.encode(image))
        draft.replace(note)
        return image

    async def _export(self, docker: "DockerBackend", image: Image) -> None:
        root = self.root_of(image)
        if root.exists():
            return
        self.folder.mkdir(mode=0o700, exist_ok=True)
        draft = self.folder / f"partial-{owner.this_engine()}-{root.name}"
        await self._launcher.call((), errands.remove, str(draft))
        with tempfile.TemporaryFile(dir=self.folder) as archive:
            await docker.export(image, archive)
            archive.seek(0)
            await self._launcher.call_apart([archive.fileno()], errands.extract, str(draft))
        try:
            os.rename(draft, root)
        except OSError as error:
            if error.errno != errno.ENOTEMPTY:  # Another engine was quicker.
                raise
            await self._launcher.call((), errands.remove, str(draft))

    def _note(self, spec: Spec) -> Path:
        return self.folder / f"{content_hash(image_name(spec).encode())[:32]}.json"

    def _remembered(self, spec: Spec) -> Image | None:
        with suppress(OSError, msgspec.DecodeError):
            image = msgspec.json.decode(self._note(spec).read_bytes(), type=Image)
            if self.root_of(image).exists():
                return image
        return None
