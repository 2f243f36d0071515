"""One module for each wire format. Each imports its SDK, and has `connect(base_url, key) -> Provider`."""
