"""The small messages that both formats share, checked and turned into plain values."""

from __future__ import annotations

import math
from typing import TypeAlias, TypeVar

import numpy as np
from google.protobuf.message import DecodeError, Message

from cloudbundle.dtypes import Shape
from cloudbundle.errors import CorruptError, UnsupportedError
from cloudbundle.format import wire
from cloudbundle.region import Box

M = TypeVar("M", bound=Message)

Extents: TypeAlias = tuple[tuple[int, int], ...]
"""A stored slice: start and length for each axis. A length of WHOLE spans the axis."""
WHOLE = -1

MAX_RANK = 64 if int(np.__version__.split(".")[0]) >= 2 else 32
MAX_ELEMENTS = 1 << 56
AGAIN = "Copy or download the checkpoint again."


def parse(kind: type[M], data: bytes | memoryview, what: str) -> M:
    try:
        return kind.FromString(bytes(data))
    except (DecodeError, UnicodeDecodeError) as error:
        raise CorruptError(f"{what} is malformed. {AGAIN}") from error


def _check_rank(rank: int) -> None:
    if rank > MAX_RANK:
        raise UnsupportedError(f"a tensor has {rank} axes; NumPy's limit is {MAX_RANK}.")


def check_shape(shape: Shape) -> Shape:
    _check_rank(len(shape))
    if any(n < 0 for n in shape) or math.prod(filter(None, shape)) > MAX_ELEMENTS:
        raise CorruptError(f"the shape {list(shape)} is impossible. {AGAIN}")
    return shape


def read_shape(message: wire.Shape) -> Shape:
    if message.unknown_rank:
        raise CorruptError(f"a stored tensor has no known rank. {AGAIN}")
    return check_shape(tuple(dim.size for dim in message.dims))


def shape_message(shape: Shape) -> wire.Shape:
    return wire.Shape(dims=[{"size": n} for n in shape])


def read_extents(message: wire.Extents) -> Extents:
    _check_rank(len(message.extents))
    return tuple((e.start, e.length if e.HasField("length") else WHOLE) for e in message.extents)


def extents_message(extents: Extents) -> wire.Extents:
    return wire.Extents(
        extents=[{"start": a} if n == WHOLE else {"start": a, "length": n} for a, n in extents]
    )


def box_of(extents: Extents, shape: Shape) -> Box:
    if len(extents) == len(shape):
        lengths = (size if n == WHOLE else n for (_, n), size in zip(extents, shape, strict=True))
        box = Box(tuple(start for start, _ in extents), tuple(lengths))
        if box.fits(shape):
            return box
    raise CorruptError(f"a stored slice lies outside the shape {list(shape)}. {AGAIN}")


def check_version(version: wire.Version) -> None:
    """Both formats are at version 1. A newer writer says whether readers of 1 may go on."""
    if version.min_consumer > 1 or 1 in version.bad_consumers:
        raise UnsupportedError(
            f"it was written in format version {version.producer}, and rules out readers of "
            "version 1. Upgrade cloudbundle."
        )
