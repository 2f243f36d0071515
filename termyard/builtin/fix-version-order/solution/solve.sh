#!/bin/bash
set -euo pipefail
cd /app

head -n -1 versions.py > fixed.py && cat >> fixed.py <<'END'
    parts = prerelease.split(".") if prerelease else []
    ranks = [(0, int(part), "") if part.isdigit() else (1, 0, part) for part in parts]
    return int(major), int(minor), int(patch), not parts, tuple(ranks)


def is_stable(tag):
    return VERSION.fullmatch(tag)[4] is None
END

mv fixed.py versions.py

python3 - <<'END'
from pathlib import Path

code = Path("latest.py").read_text()
code = code.replace("import is_version", "import is_stable, is_version")
option = 'parser.add_argument("--stable", action="store_true", help="leave out pre-releases")'
code = code.replace("arguments = ", option + "\narguments = ")
stable = "if arguments.stable:\n    tags = [tag for tag in tags if is_stable(tag)]"
Path("latest.py").write_text(code.replace("if not tags:", stable + "\nif not tags:"))
END
