"""Applies the bank's checks to /app/office/mandates.csv."""

import csv
import re
import sys
from pathlib import Path

FORMS = {"sort_code": r"\d{6}", "signed": r"\d{4}-\d\d-\d\d", "reference": r".{1,18}"}

rows = csv.DictReader(Path("/app/office/mandates.csv").read_text().splitlines())
errors = [
    f"line {line}: rejected, {row[column]!r} is not valid"
    for line, row in enumerate(rows, 2)
    for column, form in FORMS.items()
    if not re.fullmatch(form, row[column])
]
print(*errors, f"{len(errors)} errors", sep="\n")
sys.exit(bool(errors))
