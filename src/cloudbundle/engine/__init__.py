"""Runs plans on an Env: concurrent reads, staged uploads and the commit."""
