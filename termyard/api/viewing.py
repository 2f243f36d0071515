"""The operation that serves the viewer."""

from collections.abc import Callable
from pathlib import Path

import anyio

from termyard.api.options import DEFAULT_DB, StrPath

DEFAULT_PORT = 8377


async def view(
    *, db: StrPath = DEFAULT_DB, port: int = DEFAULT_PORT, on_ready: Callable[[str], None] = print
) -> None:
    """Serve the log to this machine, until cancelled. `on_ready` gets the address. The port 0 is any free one."""
    from termyard.viewer.server import serve

    async with serve(Path(db), port) as url:
        on_ready(url)
        await anyio.sleep_forever()
