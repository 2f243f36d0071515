#!/bin/bash
set -euo pipefail
cd /app

cat > router.py <<'END'
import csv
import math
import re
import sys
from collections import Counter, defaultdict


def read(path):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def words(text):
    return re.findall(r"[^\W_]+", text.lower())


tickets, counts = Counter(), defaultdict(Counter)
for row in {row["id"]: row for row in read(sys.argv[1])}.values():
    if row["queue"]:
        tickets[row["queue"]] += 1
        counts[row["queue"]].update(words(row["text"]))
vocabulary = set().union(*counts.values())


def log_score(queue, known):
    size = counts[queue].total() + len(vocabulary)
    return math.fsum([math.log(tickets[queue]), *(math.log((counts[queue][word] + 1) / size) for word in known)])


output = csv.writer(sys.stdout, lineterminator="\n")
output.writerow(["id", "queue", "probability"])
for row in read(sys.argv[2]):
    known = [word for word in words(row["text"]) if word in vocabulary]
    scores = {queue: log_score(queue, known) for queue in sorted(tickets)}
    best = max(scores, key=scores.get)
    probability = 1 / sum(math.exp(score - scores[best]) for score in scores.values())
    output.writerow([row["id"], best, f"{probability:.4f}"])
END

python3 router.py data/train.csv data/inbox.csv > routed.csv
