"""Runs in formats that other tools read, and runs that other tools made."""
