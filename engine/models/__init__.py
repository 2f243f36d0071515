"""The one layer through which every role calls a model."""
