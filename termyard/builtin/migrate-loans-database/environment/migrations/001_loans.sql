CREATE TABLE loans (
    id INTEGER PRIMARY KEY,
    item TEXT NOT NULL,
    borrower_name TEXT NOT NULL,
    borrower_email TEXT NOT NULL,
    deposit TEXT NOT NULL DEFAULT '',
    lent_on TEXT NOT NULL,
    returned_on TEXT
);

CREATE TABLE reminders (
    id INTEGER PRIMARY KEY,
    loan_id INTEGER NOT NULL REFERENCES loans (id) ON DELETE CASCADE,
    sent_on TEXT NOT NULL
);
