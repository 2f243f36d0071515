CREATE UNIQUE INDEX one_open_loan_per_item ON loans (item) WHERE returned_on IS NULL;

CREATE VIEW open_loans AS
SELECT id, item, borrower_email AS email, lent_on FROM loans WHERE returned_on IS NULL;
