"""python3 settings.py show, or python3 settings.py set NAME VALUE"""

import json
import sys
from pathlib import Path

FILES = [Path(__file__).with_name(name) for name in ("settings.json", "settings.local.json")]


def load():
    return {
        name: value for file in FILES if file.exists() for name, value in json.loads(file.read_text()).items()
    }


if __name__ == "__main__":
    if sys.argv[1:2] == ["set"]:
        name, value = sys.argv[2:]
        stored = json.loads(FILES[0].read_text()) | {name: int(value) if value.isdigit() else value}
        FILES[0].write_text(json.dumps(stored) + "\n")
        print("Saved.")
    else:
        for name, value in load().items():
            print(name, "=", value)
