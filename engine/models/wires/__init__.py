"""One module for each wire format, with `parse` and `connect(base_url, key)`, which imports its SDK."""
