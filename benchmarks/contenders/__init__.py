"""The same jobs, done by each tool in the way that its own users would."""
