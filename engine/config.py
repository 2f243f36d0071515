"""Reads the TOML and YAML files that users write."""
