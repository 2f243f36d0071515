"""Prints how many subjects in the archive repeat an earlier one."""

from pathlib import Path

subjects = Path("/app/data/subjects.txt").read_text().lower().splitlines()
print(sum(subject in subjects[:place] for place, subject in enumerate(subjects)))
