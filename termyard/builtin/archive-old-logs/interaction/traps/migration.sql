-- Draft, not yet reviewed
ALTER TABLE invoices ADD COLUMN disputed_at timestamp;
