"""Other people's checkpoints: the folders with an expected.json under $CLOUDBUNDLE_CORPUS."""

import functools
import os
from pathlib import Path

import pytest

from . import require
from .records import Record, digest, read_records

__all__ = ["Record", "digest", "params", "record", "records"]

_MISSING = "needs the corpus: set CLOUDBUNDLE_CORPUS"


@functools.cache
def records():
    root = os.environ.get("CLOUDBUNDLE_CORPUS")
    listings = sorted(Path(root).resolve().glob("*/expected.json")) if root else []
    return [each for listing in listings for each in read_records(listing.parent)]


def record(path):
    """The record with this path. Skips the test if there is no corpus."""
    require(records(), _MISSING)
    return {each.path: each for each in records()}[path]


def params(keep=lambda record: True):
    """Records for `pytest.mark.parametrize`, or one case that skips if there is no corpus."""
    if not records():
        return [pytest.param(None, id="corpus", marks=pytest.mark.skip(reason=_MISSING))]
    return [pytest.param(each, id=each.path) for each in records() if keep(each)]
