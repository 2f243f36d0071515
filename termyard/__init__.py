"""termyard evaluates terminal agents."""
