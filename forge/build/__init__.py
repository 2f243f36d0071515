"""From terminal recordings to validated tasks."""
