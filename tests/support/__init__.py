"""Helpers that the tests share."""

import os

import pytest


def skips_fail():
    """CI has every heavy part, except in the runs that set CLOUDBUNDLE_ALLOW_SKIPS=1."""
    return os.environ.get("CI") == "true" and os.environ.get("CLOUDBUNDLE_ALLOW_SKIPS") != "1"


def require(condition, reason):
    """Skip a test or a module that lacks a heavy part. In CI, conftest makes that a failure."""
    __tracebackhide__ = True
    if not condition:
        pytest.skip(reason, allow_module_level=True)
