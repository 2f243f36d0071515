"""The event log: event types, the SQLite file, and queries over it."""
