"""A save lists the levels that a tester has finished, under a seal against editing. Run this file to load them all."""

import zlib
from pathlib import Path

HOME = Path(__file__).parent


def seal(levels):
    return f"{zlib.crc32(' '.join(levels).encode()):08x}"


def load(path):
    *levels, mark = path.read_text().split()
    if mark != seal(levels) or not all((HOME / f"levels/{level}.txt").exists() for level in levels):
        raise SystemExit(f"{path.name} is damaged")
    return levels


if __name__ == "__main__":
    print(len([load(path) for path in sorted(HOME.glob("saves/*.sav"))]), "saves load")
