"""The whole-checkpoint jobs behind the commands, and the steps that only they need."""
