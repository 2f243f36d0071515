"""The suite behind `termyard harness check`: real sandboxes, and a scripted model."""
