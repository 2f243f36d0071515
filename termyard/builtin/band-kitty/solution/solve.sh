#!/bin/bash
set -euo pipefail
cd /app

cat > kitty.py <<'END'
"""Says who owes whom: python3 kitty.py SHEET.csv"""
import csv
import re
import sys
from decimal import Decimal
from pathlib import Path

band = sorted(Path(__file__).with_name("band.txt").read_text().lower().split())
owed = dict.fromkeys(band, 0)


def member(word):
    name = word.strip().lower()
    return name if name in band else sys.exit(f"{word} is not in the band")


def cents(word):
    number = re.sub(r"[$, ]", "", word)
    return int(Decimal(number) * 100) if re.fullmatch(r"-?\d*\.?\d+", number) else sys.exit(f"{word} is not an amount")


with open(sys.argv[1], encoding="utf-8-sig", newline="") as sheet:
    rows = [row for row in csv.DictReader(sheet) if any((cell or "").strip() for cell in row.values())]
for row in rows:
    amount = cents(row["amount"])
    people = band if row["for"].strip().lower() == "all" else sorted(map(member, row["for"].split(";")))
    owed[member(row["paid by"])] += amount
    sign = -1 if amount < 0 else 1
    share, extra = divmod(amount * sign, len(people))
    for place, name in enumerate(people):
        owed[name] -= sign * (share + (place < extra))

for name in band:
    print(f"{name} {owed[name] / 100:+.2f}")
while any(owed.values()):
    payer, payee = min(band, key=owed.get), max(band, key=owed.get)
    amount = min(-owed[payer], owed[payee])
    owed[payer] += amount
    owed[payee] -= amount
    print(f"{payer} pays {payee} {amount / 100:.2f}")
END
