"""A real terminal with a persistent shell, in any sandbox."""
