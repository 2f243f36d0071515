"""A run: its settings, its plan, and the scheduler that plays it."""
