"""Writes each manager's part of revenue.csv to sheets/."""

import csv
from pathlib import Path

HERE = Path(__file__).parent
header, *rows = (HERE / "revenue.csv").read_text().splitlines()
(HERE / "sheets").mkdir(exist_ok=True)
for manager in csv.DictReader((HERE / "managers.csv").read_text().splitlines()):
    if own := [row for row in rows if f",{manager['region']}," in row]:
        (HERE / "sheets" / f"{manager['region']}.csv").write_text("\n".join([header, *own, ""]))
