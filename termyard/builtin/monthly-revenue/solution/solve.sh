#!/bin/bash
set -euo pipefail
cd /app

python3 - > revenue.csv <<'END'
import csv
from collections import defaultdict
from datetime import UTC, datetime
from decimal import Decimal

rates = {(r["month"], r["currency"]): Decimal(r["eur_per_unit"]) for r in csv.DictReader(open("rates.csv"))}
rows = sorted(csv.DictReader(open("orders.csv")), key=lambda row: int(row["revision"]))
totals = defaultdict(Decimal)
for order in {row["order_id"]: row for row in rows}.values():
    month = datetime.fromisoformat(order["placed_at"]).astimezone(UTC).strftime("%Y-%m")
    if order["status"] == "paid" and "2025-01" <= month <= "2025-03":
        rate = 1 if order["currency"] == "EUR" else rates[month, order["currency"]]
        totals[month, order["region"].lower()] += Decimal(order["amount"]) * rate
print("month,region,revenue_eur")
for (month, region), total in sorted(totals.items()):
    print(f"{month},{region},{total:.2f}")
END
