"""Terminal recordings: fetching them, reading their commands, and screening them without a model."""
