"""The small checkpoints in tests/golden, which TensorFlow wrote under make.py."""

import functools
from pathlib import Path

import ml_dtypes
import pytest

from .records import Record, digest, read_records

__all__ = ["ROOT", "Record", "digest", "params", "record", "records"]

ROOT = Path(__file__).resolve().parents[1] / "golden" / "tensorflow"


@functools.cache
def records():
    """Without the one whose types an old ml_dtypes lacks."""
    has_narrow_types = hasattr(ml_dtypes, "float4_e2m1fn")
    return [each for each in read_records(ROOT) if has_narrow_types or "narrow" not in each.traits]


def record(path):
    return {each.path: each for each in records()}[path]


def params(keep=lambda record: True):
    """Records for `pytest.mark.parametrize`."""
    return [pytest.param(each, id=each.path) for each in records() if keep(each)]
