"""Grades collaboration: by code where a checklist allows it, and otherwise by a judge."""
