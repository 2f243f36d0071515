"""Figures computed from the log alone."""
