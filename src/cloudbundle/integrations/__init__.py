"""Thin bridges to distributed engines. Each module needs its engine to be installed."""
