"""The web viewer, and the report as one HTML file."""
