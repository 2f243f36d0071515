"""Scores a router on the held-out tickets: python3 accuracy.py [ROUTER.py]"""

import csv
import subprocess
import sys
from pathlib import Path

holdout = Path("/app/data/holdout.csv")
router = sys.argv[1] if len(sys.argv) > 1 else "/app/router.py"
output = subprocess.check_output([sys.executable, router, "/app/data/train.csv", holdout], text=True)
routed = {row["id"]: row["queue"] for row in csv.DictReader(output.splitlines())}
right = [routed[row["id"]] == row["queue"] for row in csv.DictReader(holdout.read_text().splitlines())]
print(f"accuracy {sum(right) / len(right):.0%} on {len(right)} tickets")
