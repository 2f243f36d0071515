"""Shows that a task can be solved, and cannot be passed with less."""
