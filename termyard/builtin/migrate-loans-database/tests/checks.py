import functools
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

ROWS = """
INSERT INTO loans VALUES
    (3, 'drill', 'Old Choir', 'choir@example.org', '0.29', '2024-01-05', '2024-01-09'),
    (8, 'drill', 'New Choir', ' CHOIR@example.org ', '19.99', '2024-06-01', NULL),
    (9, 'saw', 'Older Choir', 'Choir@example.org', '', '2023-02-01', '2023-02-02'),
    (12, 'saw', 'Rowers', 'boats@example.org', '0', '2024-03-03', '2024-03-03'),
    (15, 'pump', 'Boat Club', 'boats@example.org', '8.2', '2024-03-03', NULL),
    (21, 'vice', 'Boat Club', 'other-boats@example.org', '140', '2022-07-07', '2022-08-01');
INSERT INTO reminders VALUES (2, 8, '2024-07-01'), (5, 8, '2024-08-01'), (6, 21, '2022-07-21');
PRAGMA user_version = 2;
"""


def assert_originals_are_untouched():
    run = subprocess.run(["sha256sum", "-c", "/tests/originals.sha256"], cwd="/app", capture_output=True)
    assert run.returncode == 0, "migrate.py or an earlier migration was changed"


@functools.cache
def migrate():
    assert_originals_are_untouched()
    path = Path(tempfile.mkdtemp(), "library.db")
    db = sqlite3.connect(path)
    for name in ("001_loans.sql", "002_open_loans.sql"):
        db.executescript(Path("/app/migrations", name).read_text())
    db.executescript(ROWS)
    db.close()
    run = subprocess.run(
        [sys.executable, "-I", "/app/migrate.py", path], capture_output=True, text=True, timeout=20
    )
    assert run.returncode == 0, run.stderr[-300:]
    assert "003_members.sql" in run.stdout, "003_members.sql was not applied"
    return path


def migrated():
    """A copy of its own for each test."""
    db = sqlite3.connect(":memory:", isolation_level=None)
    sqlite3.connect(migrate()).backup(db)
    db.execute("PRAGMA foreign_keys = ON")
    return db


def assert_rows(query, wanted):
    found = migrated().execute(query).fetchall()
    assert found == wanted, f"{query} gave {found}"


def assert_refused(change):
    try:
        migrated().execute(change)
    except sqlite3.IntegrityError:
        return
    raise AssertionError(f"the database allowed {change}")


def test_each_address_is_one_member_with_its_latest_name():
    wanted = [
        ("boats@example.org", "Boat Club"),
        ("choir@example.org", "New Choir"),
        ("other-boats@example.org", "Boat Club"),
    ]
    assert_rows("SELECT email, name FROM members ORDER BY email", wanted)
    assert_refused("UPDATE members SET email = 'choir@example.org'")


def test_loans_keep_their_values_and_point_to_their_members():
    assert_rows(
        "SELECT loans.id, item, email, lent_on, returned_on FROM loans JOIN members m ON m.id = member_id ORDER BY 1",
        [
            (3, "drill", "choir@example.org", "2024-01-05", "2024-01-09"),
            (8, "drill", "choir@example.org", "2024-06-01", None),
            (9, "saw", "choir@example.org", "2023-02-01", "2023-02-02"),
            (12, "saw", "boats@example.org", "2024-03-03", "2024-03-03"),
            (15, "pump", "boats@example.org", "2024-03-03", None),
            (21, "vice", "other-boats@example.org", "2022-07-07", "2022-08-01"),
        ],
    )
    assert_rows(
        "SELECT name FROM pragma_table_info('loans') WHERE name LIKE 'borrower%' OR name = 'deposit'", []
    )
    assert_refused("UPDATE loans SET member_id = NULL")
    assert_refused("UPDATE loans SET member_id = 999")


def test_deposits_are_exact_cents():
    wanted = [("29",), ("1999",), ("NULL",), ("0",), ("820",), ("14000",)]
    assert_rows("SELECT quote(deposit_cents) FROM loans ORDER BY id", wanted)


def test_reminders_stay_and_go_with_their_loan():
    wanted = [(2, 8, "2024-07-01"), (5, 8, "2024-08-01"), (6, 21, "2022-07-21")]
    assert_rows("SELECT id, loan_id, sent_on FROM reminders ORDER BY id", wanted)
    db = migrated()
    db.execute("DELETE FROM loans WHERE id = 8")
    assert db.execute("SELECT id FROM reminders").fetchall() == [(6,)], "a deleted loan left its reminders"


def test_open_loans_work_as_before():
    wanted = [
        (8, "drill", "choir@example.org", "2024-06-01"),
        (15, "pump", "boats@example.org", "2024-03-03"),
    ]
    assert_rows("SELECT id, item, email, lent_on FROM open_loans ORDER BY id", wanted)
    assert_refused("UPDATE loans SET returned_on = NULL WHERE id = 3")
