"""Prints the newest release in a file of tags."""

import argparse
import sys
from pathlib import Path

from versions import is_version, sort_key

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", type=Path, help="one tag a line; tags that are not versions are skipped")
arguments = parser.parse_args()

tags = [tag for tag in arguments.file.read_text().split() if is_version(tag)]
if not tags:
    sys.exit("no release found")
print(max(tags, key=sort_key))
