"""The steps of `copy`."""
