"""A task's files, on disk or in a log. Loading and running see no difference between the two."""

from collections.abc import Callable, Mapping
from pathlib import Path

from termyard.store.events import FileRecord


class Folder:
    def __init__(
        self, origin: Path, entries: Mapping[str, FileRecord], read: Callable[[FileRecord], bytes]
    ) -> None:
        self.origin = origin
        """Where the user keeps it. Only for messages and the default name: it may be gone."""
        self.entries = entries
        """By relative path, parents before children."""
        self.read = read
        """A file's content, or a link's target."""
