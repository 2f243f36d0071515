"""Finds a harness by its name, file or module, and checks it before anything starts."""

import difflib
import hashlib
import importlib
import inspect
import re
import sys
import tomllib
from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import reduce
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import Any

from termyard.engine.episode.site import Resident
from termyard.engine.harness import Capabilities, Harness
from termyard.store.errors import InputError

GROUP = "termyard.harnesses"


@dataclass(frozen=True)
class HarnessKind:
    label: str
    make: Callable[[], Harness]
    capabilities: Capabilities
    digest: str
    """Of the user's files that it came from, so that a run never mixes two versions."""
    spec: str
    sources: dict[str, Path]
    """Those files: under `code` its module, and under `file` what that option names."""
    resident: bool = False
    """It is a `Resident`: a program with its own tools and model client."""


def harness_names() -> list[str]:
    return sorted(entry_points(group=GROUP).names)


def load_harness(spec: str, base: Path, copies: Mapping[str, Path] = {}) -> HarnessKind:
    """`spec` is NAME, FILE.py:CLASS or MODULE:CLASS, then any `,key=value` options. Paths start at `base`.

    `copies` stand in for its `sources`.
    """
    target, label, options = parse_spec(spec)
    named = {"code": target.rpartition(":")[0]} if ".py:" in target else {}
    named |= {"file": str(options["file"])} if "file" in options else {}
    sources = {role: copies.get(role) or base / Path(path).expanduser() for role, path in named.items()}
    try:
        cls = _import_file(sources["code"], target) if "code" in sources else _import_named(target)
        if "file" in sources:
            options["file"] = sources["file"]
        trial = cls(**deepcopy(options))
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"The harness {spec} cannot be loaded: {type(error).__name__}: {error}") from error
    if not inspect.iscoroutinefunction(getattr(trial, "turn", None)):
        raise InputError(f"The harness {spec} needs a method `async def turn(self, message, context)`.")
    if not isinstance(capabilities := getattr(trial, "capabilities", Capabilities()), Capabilities):
        raise InputError(
            f"The harness {spec}: make `capabilities` a `termyard.Capabilities(...)`, or remove it."
        )
    digest = _digest(list(sources.values()))
    if package := getattr(trial, "package", None) if isinstance(trial, Resident) else None:
        digest += f" {package}"
    return HarnessKind(
        label,
        lambda: cls(**deepcopy(options)),
        capabilities,
        digest,
        spec,
        sources,
        isinstance(trial, Resident),
    )


def parse_spec(spec: str) -> tuple[str, str, dict[str, Any]]:
    """Its target, its label and its options."""
    target, *pairs = re.split(r",\s*(?=[\w-]+=)", spec.strip())
    options = {
        key.replace("-", "_"): _scalar(value) for key, _, value in (pair.partition("=") for pair in pairs)
    }
    label = str(options.pop("label", spec if pairs or ":" in spec else spec.lower()))
    return target, label, options


def _scalar(text: str) -> Any:
    with suppress(tomllib.TOMLDecodeError):
        return tomllib.loads(f"value = {text}")["value"]
    return text


def _import_named(target: str) -> Any:
    if target.endswith(".py"):
        raise InputError(f"Name the harness's class too: -a {target}:CLASS")
    if ":" in target:
        module, _, name = target.partition(":")
        return reduce(getattr, name.split("."), importlib.import_module(module))
    points = {point.name.lower(): point for point in entry_points(group=GROUP)}
    if point := points.get(target.lower()):
        return point.load()
    near = difflib.get_close_matches(target.lower(), points, 1)
    hint = (
        f"Did you mean {near[0]}?" if near else f"Use one of {', '.join(sorted(points))}, or FILE.py:CLASS."
    )
    raise InputError(f"There is no harness named {target!r}. {hint}")


def _import_file(path: Path, target: str) -> Any:
    if not path.is_file():
        raise InputError(f"{path}: there is no such file. Check the path in -a {target}.")
    module = ModuleType(f"termyard_plugin_{_digest([path])[:12]}")
    module.__file__, sys.modules[module.__name__] = str(path), module
    if str(path.parent) not in sys.path:  # So that it can import the files beside it.
        sys.path.append(str(path.parent))
    # Not through the loader, whose cached bytecode misses an edit made within the same second.
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    name = target.rpartition(":")[2]
    if not hasattr(module, name):
        classes = [key for key, value in vars(module).items() if hasattr(value, "turn")]
        raise InputError(f"{path} has no class {name!r}. Harnesses in it: {', '.join(classes) or 'none'}.")
    return getattr(module, name)


def _digest(sources: list[Path]) -> str:
    digest = hashlib.sha256()
    for source in sources:
        for path in sorted(source.iterdir()) if source.is_dir() else [source]:
            if path.is_file():
                digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()
