"""An agent that plays a file of commands and replies."""

from pathlib import Path

from msgspec import Struct

from termyard.engine import config
from termyard.engine.errors import EpisodeError
from termyard.engine.harness import Capabilities, Context
from termyard.engine.tasks.folder import read_file
from termyard.store.errors import InputError


class Turn(Struct, frozen=True):
    commands: tuple[str, ...] = ()
    reply: str = ""


class ScriptFile(Struct, frozen=True):
    turns: tuple[Turn, ...]


class Script:
    """`file` is one TOML file for every task, or a folder that holds TASK.toml for each."""

    capabilities = Capabilities(model="unused")

    def __init__(self, file: Path | None = None) -> None:
        if file is None:
            raise InputError("The script harness needs a file: -a script,file=steps.toml")
        self._source = file
        self._script = None if file.is_dir() else _read(file)
        self._played = 0

    async def turn(self, message: str, context: Context) -> str:
        if self._script is None:
            try:
                self._script = _read(self._source / f"{context.task.name.rpartition('/')[2]}.toml")
            except InputError as error:
                raise EpisodeError("harness", str(error)) from error
        turn = self._script.turns[self._played] if self._played < len(self._script.turns) else Turn()
        self._played += 1
        for command in turn.commands:
            await context.terminal.run(command)
        return turn.reply


def _read(path: Path) -> ScriptFile:
    return config.convert(
        config.read_toml(read_file(path, config.MAX_BYTES), str(path)), ScriptFile, str(path)
    )
