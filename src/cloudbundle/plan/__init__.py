"""Planners. Entries in and plans out, with no I/O."""
