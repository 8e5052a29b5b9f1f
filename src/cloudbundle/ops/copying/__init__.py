"""The steps of `copy` and `sync`."""
