"""The layer for tools that build and validate tasks. It may use every layer below it."""
