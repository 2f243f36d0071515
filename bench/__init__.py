"""Times termyard against its peers. See `python -m bench --help`."""
