"""Plays a run's episodes on Ray. Only `address` may be imported where Ray is not installed."""
