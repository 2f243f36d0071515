"""Prints the minutes spent in each queue."""

from collections import Counter
from pathlib import Path

minutes = Counter()
for line in Path("/app/data/handled.csv").read_text().splitlines()[1:]:
    fields = line.split(",")
    minutes[fields[0]] += int(fields[2])
for queue in sorted(minutes):
    print(queue, minutes[queue])
