"""Helpers that the tests share."""

import os

import pytest


def may_skip(reason):
    """In CI, only if CLOUDBUNDLE_ALLOW_SKIPS is 1 (any skip) or a word of the reason."""
    allowed = os.environ.get("CLOUDBUNDLE_ALLOW_SKIPS")
    return os.environ.get("CI") != "true" or allowed == "1" or bool(allowed and allowed in reason)


def require(condition, reason):
    """Skip a test or a module that lacks a heavy part. In CI, conftest makes that a failure."""
    __tracebackhide__ = True
    if not condition:
        pytest.skip(reason, allow_module_level=True)
