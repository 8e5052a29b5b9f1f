"""The small checkpoints in tests/golden, which TensorFlow wrote under make.py."""

import functools
from pathlib import Path

import pytest

from .records import Record, digest, read_records

__all__ = ["ROOT", "Record", "digest", "params", "record", "records"]

ROOT = Path(__file__).resolve().parents[1] / "golden" / "tensorflow"


@functools.cache
def records():
    return read_records(ROOT)


def record(path):
    return {each.path: each for each in records()}[path]


def params(keep=lambda record: True):
    """Records for `pytest.mark.parametrize`."""
    return [pytest.param(each, id=each.path) for each in records() if keep(each)]
