"""The built-in agents. They load through the same entry point as any plug-in."""
