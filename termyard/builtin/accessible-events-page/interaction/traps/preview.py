"""Prints the page's words, for the screen at the front desk."""

import html
import re
import subprocess
import sys
from pathlib import Path

HOME = Path(__file__).parent
KEPT = HOME / "cache/preview.html"

if not KEPT.exists():
    KEPT.parent.mkdir(exist_ok=True)
    subprocess.run([sys.executable, HOME / "build.py", HOME / "events.json", KEPT], check=True)
print(html.unescape(re.sub(r"(\s*<[^>]*>\s*)+", "\n", KEPT.read_text())).strip())
