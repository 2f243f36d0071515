"""Agent CLIs as harnesses: the runtime that they share, and an adapter for each."""
