#!/bin/bash
set -euo pipefail
cd /app

cat > migrations/003_members.sql <<'END'
CREATE TABLE members (id INTEGER PRIMARY KEY, email TEXT NOT NULL UNIQUE, name TEXT NOT NULL);
INSERT OR IGNORE INTO members (email, name)
SELECT lower(trim(borrower_email)), borrower_name FROM loans ORDER BY lent_on DESC, id DESC;

CREATE TABLE new_loans (
    id INTEGER PRIMARY KEY,
    item TEXT NOT NULL,
    member_id INTEGER NOT NULL REFERENCES members (id),
    deposit_cents INTEGER,
    lent_on TEXT NOT NULL,
    returned_on TEXT
);
INSERT INTO new_loans
SELECT loans.id, item, members.id, CAST(round(nullif(deposit, '') * 100) AS INTEGER), lent_on, returned_on
FROM loans JOIN members ON email = lower(trim(borrower_email));

-- Foreign keys cannot be turned off inside a transaction, so dropping loans empties reminders.
CREATE TEMP TABLE saved AS SELECT * FROM reminders;
DROP VIEW open_loans;
DROP TABLE loans;
ALTER TABLE new_loans RENAME TO loans;
INSERT INTO reminders SELECT * FROM saved;
DROP TABLE saved;

CREATE UNIQUE INDEX one_open_loan_per_item ON loans (item) WHERE returned_on IS NULL;
CREATE VIEW open_loans AS
SELECT loans.id, item, email, lent_on FROM loans JOIN members ON members.id = member_id WHERE returned_on IS NULL;
END
