"""Learns skills from terminal logs, and builds new tasks of known difficulty from them."""
