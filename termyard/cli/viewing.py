"""The command that serves the viewer."""

import asyncio
import sys
from contextlib import suppress
from typing import Any

from termyard.api import viewing
from termyard.cli.main import OK
from termyard.cli.output import write, write_json


def view(as_json: bool, **options: Any) -> int:
    def announce(url: str) -> None:
        if as_json:
            write_json({"url": url})
        else:
            write(f"{options['db']} is at {url} until you press Ctrl-C.")
        sys.stdout.flush()

    with suppress(KeyboardInterrupt):
        asyncio.run(viewing.view(on_ready=announce, **options))
    return OK
