"""Writes the terminal's bytes to the log: in few events, masked, and within bounds."""

import asyncio
import codecs
from contextlib import suppress

from termyard.engine.text import Capture
from termyard.store.errors import LogError
from termyard.store.events import Actor, Event, OutputCut, TerminalOutput
from termyard.store.journal import Journal

STRETCH_BYTES = 256 << 10
"""Logged between one command or keystroke and the next. Of any more, only the end is."""
EPISODE_BYTES = 16 << 20
_END_BYTES = 8 << 10
_GATHER_SEC = 0.05


class Recorder:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._unsure = b""
        self._gathered = bytearray()
        self._overflow = Capture(0, _END_BYTES)
        self._stretch_room, self._episode_room = STRETCH_BYTES, EPISODE_BYTES
        self._timer: asyncio.TimerHandle | None = None
        self._closed = False

    def add(self, data: bytes) -> None:
        # What may be the start of a secret or of a character waits for the rest of it.
        if self._closed:
            return
        data = self._unsure + data
        sure = _whole_characters(data, self._journal.secrets.safe_length(data))
        self._unsure = data[sure:]
        self._admit(self._journal.secrets.mask(data[:sure]))

    def append(self, actor: Actor, event: Event, cause: int | None = None) -> int:
        """Log an event after all the output that came before it."""
        self._end_stretch()
        return self._journal.append(actor, event, cause)

    def close(self) -> None:
        self._admit(self._journal.secrets.mask(self._unsure))
        self._closed = True
        self._end_stretch()

    def _admit(self, data: bytes) -> None:
        room = max(0, min(self._stretch_room, self._episode_room))
        self._gathered += data[:room]
        self._overflow.add(data[room:])
        self._stretch_room -= len(data)
        self._episode_room -= min(room, len(data))
        if self._gathered and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(_GATHER_SEC, self._flush_later)

    def _end_stretch(self) -> None:
        self._flush()
        end, omitted = self._overflow.tail, self._overflow.omitted
        if self._episode_room <= 0:
            end, omitted = b"", omitted + len(end)
        if omitted:
            self._journal.append("terminal", OutputCut(omitted))
        self._gathered += end
        self._episode_room -= len(end)
        self._flush()
        self._overflow, self._stretch_room = Capture(0, _END_BYTES), STRETCH_BYTES

    def _flush_later(self) -> None:
        with suppress(LogError):  # The next append, in the episode's own task, raises it again.
            self._flush()

    def _flush(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if data := bytes(self._gathered):
            self._gathered.clear()
            try:
                event = TerminalOutput(text=data.decode())
            except UnicodeDecodeError:
                event = TerminalOutput(binary=data)
            self._journal.append("terminal", event)


def _whole_characters(data: bytes, length: int) -> int:
    """Shorten the length so that it does not end inside a UTF-8 character."""
    end = data[max(0, length - 3) : length]
    return length - len(end) + codecs.utf_8_decode(end, "ignore", False)[1]
