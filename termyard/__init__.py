"""termyard evaluates terminal agents. What this module exports is its public Python API."""

from importlib import import_module
from typing import TYPE_CHECKING

# Imported on first use, so that the command line and the sandbox launcher start quickly.
_HOMES = {
    "api.blocking": "clean demo doctor dry_run resume run",
    "api.options": "RunOptions RunResult",
    "api.reading": "TaskSummary check episode episodes events runs tasks",
    "api.analysis": "report",
    "api.machine": "Finding",
    "engine.errors": "ContextOverflow GaveUp Interrupted LineTooLong Refused",
    "engine.harness": "Capabilities CommandResult Context Harness Model Reply TaskInfo Terminal",
    "engine.run.progress": "Observer Preview Progress",
    "scorers.report": "GroupReport Report",
    "store.errors": "InputError TermyardError",
    "store.events": "Message Record Tool ToolCall Usage",
    "store.integrity": "Integrity",
    "store.log": "Episode Run",
}
__all__ = [name for names in _HOMES.values() for name in names.split()]

if TYPE_CHECKING:
    from termyard import aio as aio
    from termyard.api.analysis import report as report
    from termyard.api.blocking import clean as clean
    from termyard.api.blocking import demo as demo
    from termyard.api.blocking import doctor as doctor
    from termyard.api.blocking import dry_run as dry_run
    from termyard.api.blocking import resume as resume
    from termyard.api.blocking import run as run
    from termyard.api.machine import Finding as Finding
    from termyard.api.options import RunOptions as RunOptions
    from termyard.api.options import RunResult as RunResult
    from termyard.api.reading import TaskSummary as TaskSummary
    from termyard.api.reading import check as check
    from termyard.api.reading import episode as episode
    from termyard.api.reading import episodes as episodes
    from termyard.api.reading import events as events
    from termyard.api.reading import runs as runs
    from termyard.api.reading import tasks as tasks
    from termyard.engine.errors import ContextOverflow as ContextOverflow
    from termyard.engine.errors import GaveUp as GaveUp
    from termyard.engine.errors import Interrupted as Interrupted
    from termyard.engine.errors import LineTooLong as LineTooLong
    from termyard.engine.errors import Refused as Refused
    from termyard.engine.harness import Capabilities as Capabilities
    from termyard.engine.harness import CommandResult as CommandResult
    from termyard.engine.harness import Context as Context
    from termyard.engine.harness import Harness as Harness
    from termyard.engine.harness import Model as Model
    from termyard.engine.harness import Reply as Reply
    from termyard.engine.harness import TaskInfo as TaskInfo
    from termyard.engine.harness import Terminal as Terminal
    from termyard.engine.run.progress import Observer as Observer
    from termyard.engine.run.progress import Preview as Preview
    from termyard.engine.run.progress import Progress as Progress
    from termyard.scorers.report import GroupReport as GroupReport
    from termyard.scorers.report import Report as Report
    from termyard.store.errors import InputError as InputError
    from termyard.store.errors import TermyardError as TermyardError
    from termyard.store.events import Message as Message
    from termyard.store.events import Record as Record
    from termyard.store.events import Tool as Tool
    from termyard.store.events import ToolCall as ToolCall
    from termyard.store.events import Usage as Usage
    from termyard.store.integrity import Integrity as Integrity
    from termyard.store.log import Episode as Episode
    from termyard.store.log import Run as Run
else:

    def __getattr__(name: str) -> object:
        if name == "aio":
            return import_module("termyard.aio")
        for home, names in _HOMES.items():
            if name in names.split():
                return getattr(import_module(f"termyard.{home}"), name)
        raise AttributeError(f"module 'termyard' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
