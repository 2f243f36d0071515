#!/bin/bash
set -euo pipefail
cd /app

head -n -5 share.py > fixed.py && cat >> fixed.py <<'END'
    try:
        home = os.path.realpath(root)
        file = os.path.realpath(os.path.join(home, unquote(path.removeprefix(PREFIX))))
        # A file outside has ".." as a part, so one test finds both kinds.
        if any(part.startswith(".") for part in os.path.relpath(file, home).split("/")):
            return NOT_FOUND
        with open(file, "rb") as content:
            return 200, content.read()
    except (OSError, ValueError):
        return NOT_FOUND
END

mv fixed.py share.py

python3 - > exposed.txt <<'END'
import os
from pathlib import Path
from urllib.parse import unquote, urlsplit

files = set()
for log in Path("logs").glob("access.log*"):
    for line in log.read_text().splitlines():
        _, _, method, target, _, status = line.replace('"', "").split()
        if method == "GET" and status == "200" and target.startswith("/files/"):
            name = unquote(urlsplit(target).path.removeprefix("/files/"))
            files.add(os.path.normpath(os.path.join("/app/public", name)))
print(*sorted(file for file in files if not file.startswith("/app/public/")), sep="\n")
END
