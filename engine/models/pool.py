"""A run's models. Importing this imports no SDK."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, Self

import anyio
import msgspec

from termyard.engine.harness import Model
from termyard.engine.models.endpoints import Endpoints, Route, Wire
from termyard.engine.models.gate import Gate
from termyard.engine.models.prices import Tariff, tariff_of
from termyard.engine.models.provider import Provider
from termyard.engine.models.recorded import Line, Meter, RecordedModel
from termyard.store.events import ModelRole
from termyard.store.journal import Journal

_MODULES: dict[Wire, str] = {
    "openai": "chat",
    "openai-responses": "responses",
    "anthropic": "messages",
    "gemini": "gemini",
}
SHORTEST_SECRET = 8
"""A shorter key is a stand-in such as `x` or `test`. Masking it would garble ordinary text in the log."""
Account = tuple[str, str | None]
"""Rate limits belong to the account at an address, whichever wire format reaches it."""


def _account(route: Route) -> Account:
    return route.base_url, route.key_variable


class Models:
    def __init__(self, names: Sequence[str], *, endpoints: Path | None, concurrency: int) -> None:
        known = Endpoints(endpoints)
        self._routes = {name: known.route(name) for name in dict.fromkeys(names)}
        self._keys = known.keys()
        self._concurrency = concurrency
        self._tariffs: dict[str, Tariff] = {}
        self._providers: dict[tuple[Wire, str, str | None], Provider] = {}
        self._lines: dict[str, Line] = {}
        self.warnings = known.warnings
        self.secrets = {name: key for name, key in self._keys.items() if len(key) >= SHORTEST_SECRET}

    def priced(self, name: str) -> bool:
        return self._tariff(name).price is not None

    def context_window(self, name: str) -> int | None:
        return self._tariff(name).context_window

    def describe(self, name: str) -> dict[str, Any]:
        """What decides this model's replies. It holds no key and no address."""
        route = self._routes[name]
        return {"wire": route.wire, "model": route.model, "options": msgspec.to_builtins(route.options)}

    async def __aenter__(self) -> Self:
        gate_for = cache(lambda _: Gate(self._concurrency))
        try:
            for name, route in self._routes.items():
                gate = gate_for(_account(route))
                key = self._keys[route.key_variable] if route.key_variable else None
                self._lines[name] = Line(route, self._provider(route), gate, self._tariff(name), key)
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        self._lines.clear()
        with anyio.move_on_after(10, shield=True):
            while self._providers:
                await self._providers.popitem()[1].aclose()

    def __getstate__(self) -> dict[str, Any]:
        """A copy for another process has the routes and the keys, and opens connections of its own."""
        return vars(self) | {"_tariffs": {}, "_providers": {}, "_lines": {}}

    def use_gates(self, gate_for: Callable[[Account], Gate]) -> None:
        """Before the first call, put gates that other engines share in the place of its own."""
        for name, line in self._lines.items():
            self._lines[name] = replace(line, gate=gate_for(_account(line.route)))

    def bind(self, name: str, role: ModelRole, journal: Journal, meter: Meter) -> Model:
        """Call this once for each episode and role."""
        return RecordedModel(self._lines[name], role, journal, meter)

    def line(self, name: str) -> Line:
        """For a gateway, which makes its own requests."""
        return self._lines[name]

    def _tariff(self, name: str) -> Tariff:
        if name not in self._tariffs:
            self._tariffs[name] = tariff_of(self._routes[name])
        return self._tariffs[name]

    def _provider(self, route: Route) -> Provider:
        place = (route.wire, route.base_url, route.key_variable)
        if place not in self._providers:
            wire = import_module(f"termyard.engine.models.wires.{_MODULES[route.wire]}")
            # Given no key, an SDK would look for its vendor's own, and send that to another host.
            key = self._keys[route.key_variable] if route.key_variable else "none"
            self._providers[place] = wire.connect(route.base_url, key)
        return self._providers[place]
