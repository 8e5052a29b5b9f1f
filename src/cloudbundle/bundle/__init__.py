"""Checkpoints as objects: finding, reading, writing and merging them."""
