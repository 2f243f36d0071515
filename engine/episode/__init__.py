"""One episode, from the start of its sandbox to its seal."""
