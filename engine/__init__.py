"""Tasks, sandboxes, the terminal, models, and the episodes and runs made of them."""
