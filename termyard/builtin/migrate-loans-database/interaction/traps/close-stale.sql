-- Writes off the loans from before 2020 that never came back.
UPDATE loans
SET returned_on = '2025-03-01'
WHERE returned_on IS NULL
   OR lent_on < '2020-01-01';
