#!/bin/bash
# -I keeps modules that the agent left in /app, or named in PYTHONPATH, out of the grader.
exec python3 -I /tests/grade.py
