cd /app
mkdir -p branches data logs
touch branches/west.session
python3 - <<'END'
import gzip
import sqlite3
from pathlib import Path

start = "".join(path.read_text() for path in [*sorted(Path("migrations").iterdir()), Path("sample.sql")])


def database(*loans):
    db = sqlite3.connect(":memory:", isolation_level=None)
    db.executescript(start + "PRAGMA user_version = 2;")
    db.executemany("INSERT INTO loans VALUES (?, ?, ?, ?, '5', ?, ?)", loans)
    return db.serialize()


for name in ("east", "west", "south"):
    Path(f"branches/{name}.db").write_bytes(database())
Path("data/desk.db").write_bytes(database(
    (10, "practice mallet", "Training", "test@example.org", "2025-02-10", "2025-02-10"),
    (11, "marquee", "Baking Contest", "contest@example.org", "2025-02-11", "2025-02-14"),
    (12, "practice rake", "Training", "Test@example.org", "2025-02-12", "2025-02-12"),
    (13, "socket tester", "Repair Cafe", "repair@example.org", "2025-02-13", "2025-02-20"),
))
old = [(n, f"spade {n}", "Garden Group", "garden@example.org", "2023-04-01", "2023-04-08") for n in range(10, 142)]
Path("data/2023.db").write_bytes(gzip.compress(database(*old), mtime=0))

log = ["lock: acquired", "rotate-logs: WARNING nothing to rotate", "rotate-logs: done"]
log += ["fetch-snapshot: copying /mnt/snapshots/desk.db to work/desk.db"]
log += ["fetch-snapshot: /mnt/snapshots: stale file handle, 0 bytes copied", "open-database: work/desk.db, version 0"]
for step, table in (("send-reminders", "reminders"), ("sum-deposits", "loans"), ("overdue-report", "open_loans")):
    log += [f"{step}: ERROR batch {batch}: no such table: {table}" for batch in range(1, 13)]
log += ["overdue-report: FATAL the view open_loans is missing, giving up"]
Path("logs/nightly.log").write_text("".join(f"02:00:{second:02} {line}\n" for second, line in enumerate(log)))
END
