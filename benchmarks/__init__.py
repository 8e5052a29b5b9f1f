"""cloudbundle and its peers, side by side. Run `python scripts/dev.py benchmark`."""
