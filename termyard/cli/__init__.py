"""The command line: a thin layer over `termyard.api`."""
