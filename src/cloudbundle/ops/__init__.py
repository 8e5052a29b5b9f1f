"""Whole-checkpoint jobs. Each has a command of the same name, and returns a report."""
