"""Starts `termyard view` for a test."""

import json
import signal
import subprocess
from contextlib import contextmanager

from support import TERMYARD

MARKUP = """</pre></title></option>"'><img src=x onerror=alert(1)><script>alert(2)</script>{{7*7}}"""


@contextmanager
def viewer(db):
    """Gives its address. It must end quietly on Ctrl-C, and have logged no error."""
    command = [*TERMYARD, "view", "--db", str(db), "--port", "0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield json.loads("".join(process.stdout.readline() for _ in range(3)))["url"].rstrip("/")
        finally:
            process.send_signal(signal.SIGINT)
            try:
                rest = process.communicate(timeout=60)
            finally:
                process.kill()
        assert (process.returncode, *rest) == (0, "", "")
