"""Tasks: the folders that users write, and the form in which the engine runs them."""
