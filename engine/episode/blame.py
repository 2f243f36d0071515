"""Tells damage that the agent clearly caused from a failure of ours. What is unclear stays an error."""

import re
from contextlib import suppress

from termyard.engine.errors import Forfeit, SandboxError
from termyard.engine.files import File, is_under
from termyard.engine.sandbox.base import Sandbox

_VITAL = re.compile(
    r"/usr|(/usr)?/(bin|lib|lib64)|(/usr)?/bin/(bash|sh|dash)|/etc(/passwd)?|.*/(libc|ld-linux[^/]*)\.so[.\d]*"
)
_SHELL = re.compile(r"(/usr(/local)?)?/s?bin/(bash|sh|dash)")
_KILLS_INIT = re.compile(r"\bkill\b[^;&|\n]* -?1\b|\b(pkill|killall5?|reboot|poweroff|halt|shutdown)\b")
_LISTING_BYTES = 8 << 20


async def agents_damage(sandbox: Sandbox, died_in: str | None) -> Forfeit | None:
    """`died_in` is the agent's command that was running when its terminal closed."""
    with suppress(SandboxError):
        if died_in and (death := await sandbox.death()):
            if death.out_of_memory:
                return Forfeit(
                    "sandbox_damaged", f"`{died_in[:200]}` used up the memory, which ended the sandbox"
                )
            if _KILLS_INIT.search(died_in):
                return Forfeit("sandbox_damaged", f"`{died_in[:200]}` ended the sandbox")
        latest = {file.path: file for file in (await sandbox.changes(_LISTING_BYTES)).files}
        for path, file in latest.items():
            if file.kind == "deleted" and (_VITAL.fullmatch(path) or is_under(sandbox.workdir, path)):
                return Forfeit("sandbox_damaged", f"the agent deleted {path}, without which nothing runs")
            if _SHELL.fullmatch(path) and _is_no_program(file):
                return Forfeit("sandbox_damaged", f"the agent broke {path}, without which nothing runs")
        workdir = await sandbox.read([sandbox.workdir], 0)
        if not (workdir.files or workdir.gaps or await sandbox.death()):
            return Forfeit("sandbox_damaged", f"the agent deleted {sandbox.workdir}, in which the tests run")
    return None


def _is_no_program(file: File) -> bool:
    return file.kind == "file" and not (
        file.mode & 0o111 and (file.data is None or file.data.startswith(b"\x7fELF"))
    )
