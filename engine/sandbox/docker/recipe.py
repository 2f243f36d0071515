"""Names images after their content, so that each is built once. This needs no Docker library."""

import re

import msgspec
from msgspec import Struct

from termyard.engine.sandbox.base import Spec
from termyard.engine.tasks.folder import Folder
from termyard.store.codec import content_hash

REPOSITORY = "termyard-task"
_PART = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_REFERENCE = re.compile(
    rf"(?:[\w.\[\]:-]+/)?{_PART}(?:/{_PART})*(?::\w[\w.-]*)?(?:@\w+:[0-9a-fA-F]+)?", re.ASCII
)


class Recipe(Struct, frozen=True):
    context: str
    dockerfile: str
    """Like the context, relative to the task's folder."""
    options: tuple[str, ...] = ()

    def tag(self, folder: Folder) -> str:
        content = (self, folder.digest(self.context), folder.entries.get(self.dockerfile))
        return f"{REPOSITORY}:{content_hash(msgspec.json.encode(content))[:24]}"


def recipe_of(spec: Spec) -> Recipe | None:
    environment = spec.environment
    if environment.image or not environment.dockerfile:
        return None
    return Recipe(environment.context, environment.dockerfile)


def image_name(spec: Spec) -> str:
    recipe = recipe_of(spec)
    return recipe.tag(spec.folder) if recipe else str(spec.environment.image)


def name_refusals(spec: Spec) -> list[str]:
    if (image := spec.environment.image) is None or _REFERENCE.fullmatch(image):
        return []
    return [
        f"{image!r} cannot be an image's name. Write it in lower case, as in python:3.12-slim, or write host."
    ]
