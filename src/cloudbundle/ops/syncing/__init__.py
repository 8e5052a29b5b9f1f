"""The steps of `sync`, which copies each checkpoint through `ops.copy`."""
