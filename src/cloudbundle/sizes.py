"""Byte counts as people write and read them."""

from __future__ import annotations

import operator
import re
from collections.abc import Sequence
from typing import Any

from cloudbundle.errors import InvalidArgumentError

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
DEFAULT_BYTES = 256 * MIB
DEFAULT_BUDGET = f"{DEFAULT_BYTES // MIB}MiB"

_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


def parse_size(size: int | float | str, option: str) -> int:
    """A positive number of bytes from a number or from text such as '500MB' or '1.5 GiB'."""
    count = 0
    if isinstance(size, str):
        if match := _SIZE.fullmatch(size.strip()):
            number, unit, binary = match.groups()
            power = "kmgt".index(unit.lower()) + 1 if unit else 0
            count = int(float(number) * (1024 if binary else 1000) ** power)
    elif isinstance(size, float):
        count = int(size) if size.is_integer() else 0
    elif hasattr(size, "__index__"):
        count = operator.index(size)
    if count < 1:
        raise InvalidArgumentError(
            f"{option} is {size!r}. Give a positive number of bytes, or text such as '256MiB'."
        )
    return count


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if size < 999.95 or unit == "TB":
            break
        size /= 1000
    return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"


def total_size(buffers: Sequence[Any]) -> int:
    """In bytes. Asking an array is far quicker than making a view of it."""
    return sum([getattr(one, "nbytes", 0) or memoryview(one).nbytes for one in buffers])
