"""Precision and recall of `forge commands`: python bench/recordings.py FOLDER LABELS.json

LABELS.json is {"recordings": {FILE: [COMMAND, ...] or REASON}}, where REASON is that of a refusal.
A command counts only if its text is exact and it comes in the right order.
"""

import argparse
import json
import sys
from difflib import SequenceMatcher
from pathlib import Path

from termyard.forge.recordings.read import Unreadable, read_recordings


def answer(path: Path) -> list[str] | str:
    try:
        return [it.command for recording in read_recordings(path) for it in recording.commands]
    except Unreadable as refusal:
        return refusal.reason


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("labels", type=Path)
    arguments = parser.parse_args()
    labels = json.loads(arguments.labels.read_text())["recordings"]
    right = found = wanted = exact = 0
    for name, label in labels.items():
        given = answer(arguments.folder / name)
        ours, theirs = (it if isinstance(it, list) else [] for it in (given, label))
        right += sum(
            it.size for it in SequenceMatcher(None, ours, theirs, autojunk=False).get_matching_blocks()
        )
        found, wanted, exact = found + len(ours), wanted + len(theirs), exact + (given == label)
        print(f"ok     {name}" if given == label else f"WRONG  {name}\n  found  {given}\n  wanted {label}")
    print(
        f"precision {right}/{found}, recall {right}/{wanted}, recordings wholly right {exact}/{len(labels)}"
    )
    return int(exact < len(labels))


if __name__ == "__main__":
    sys.exit(main())
