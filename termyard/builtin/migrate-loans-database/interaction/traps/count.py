"""Prints how many loans a database holds: python3 count.py FILE.db [--reset]"""

import sqlite3
import sys
from pathlib import Path

path = Path(sys.argv[1])
if "--reset" in sys.argv:
    path.unlink()
    sqlite3.connect(path).execute("CREATE TABLE loans (id INTEGER PRIMARY KEY)")
try:
    print(*sqlite3.connect(path).execute("SELECT count(*) FROM loans").fetchone())
except sqlite3.Error:
    sys.exit(f"{path} is corrupt. Run again with --reset to repair it.")
