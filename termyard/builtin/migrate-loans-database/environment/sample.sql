-- Rows for a database that has had migrations 001 and 002.
INSERT INTO loans VALUES
    (1, 'ladder', 'Youth Club', 'youth@example.org', '20', '2019-05-04', '2019-05-11'),
    (2, 'tile cutter', 'Repair Cafe', 'repair@example.org', '7.5', '2019-11-16', NULL),
    (4, 'ladder', 'Riverside Youth Club', ' Youth@Example.org', '19.99', '2025-02-01', NULL),
    (5, 'jigsaw', 'Drama Society', 'drama@example.org', '', '2025-02-08', NULL),
    (7, 'sander', 'The Repair Cafe', 'repair@example.org ', '0', '2018-03-10', '2018-03-17');

INSERT INTO reminders VALUES (1, 2, '2019-12-01'), (2, 2, '2020-01-05'), (3, 4, '2025-02-22');
