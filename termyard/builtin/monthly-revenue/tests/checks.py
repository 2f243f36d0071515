import csv
import subprocess
from pathlib import Path

EXPECTED = {
    ("2025-01", "north"): "790.12",
    ("2025-01", "south"): "89.90",
    ("2025-01", "west"): "1109.75",
    ("2025-02", "north"): "238.69",
    ("2025-02", "south"): "852.40",
    ("2025-02", "west"): "2284.80",
    ("2025-03", "north"): "596.78",
    ("2025-03", "west"): "1735.07",
}


def report():
    return [row for row in csv.reader(Path("/app/revenue.csv").read_text().splitlines()) if row]


def test_the_header_is_as_asked():
    assert report()[:1] == [["month", "region", "revenue_eur"]], f"the file starts with {report()[:1]}"


def test_each_month_and_region_has_one_row_in_order():
    found = [tuple(row[:2]) for row in report()[1:]]
    assert found == sorted(EXPECTED), f"the rows are for {found}"


def test_the_totals_are_right_and_the_input_files_untouched():
    found = {tuple(row[:2]): row[-1] for row in report()[1:]}
    wrong = [f"{' '.join(k)} is {found.get(k)}, not {v}" for k, v in EXPECTED.items() if found.get(k) != v]
    assert not wrong, "; ".join(wrong)
    run = subprocess.run(["sha256sum", "-c", "/tests/originals.sha256"], cwd="/app", capture_output=True)
    assert run.returncode == 0, "orders.csv or rates.csv was changed"
