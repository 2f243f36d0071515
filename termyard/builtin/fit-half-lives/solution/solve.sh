#!/bin/bash
set -euo pipefail
cd /app

cat > halflife.py <<'END'
import configparser
import csv
import math
import statistics
import sys
from pathlib import Path


def read(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def points(run, tau, background):
    for row in read(run):
        live, counts = float(row["live_s"]), float(row["counts"])
        start = float(row["start_s"]) if "start_s" in row else 60 * float(row["start_min"])
        net = counts / (live - counts * tau) - background
        if net > 0 and not row["flag"]:
            yield start + live / 2, math.log(net), (net * live) ** 2 / counts


def half_life(kept):
    if len(kept) < 3:
        return ""
    times, _, weights = zip(*kept)
    centre = statistics.fmean(times, weights)
    slope = sum(w * (t - centre) * y for t, y, w in kept) / sum(w * (t - centre) ** 2 for t, _, w in kept)
    return f"{-math.log(2) / slope:.2f}"


folder = Path(sys.argv[1])
settings = configparser.ConfigParser()
settings.read(folder / "detector.ini")
tau = settings.getfloat("detector", "dead_time_us") / 1e6
blanks = read(folder / "background.csv")
background = sum(float(row["counts"]) for row in blanks) / sum(float(row["live_s"]) for row in blanks)
print("sample,half_life_s")
for run in sorted(folder.glob("runs/*.csv")):
    print(run.stem, half_life(list(points(run, tau, background))), sep=",")
END

python3 halflife.py data > half-lives.csv
