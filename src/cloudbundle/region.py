"""Boxes inside a tensor, and selections of its elements."""

from __future__ import annotations

import math
import operator
from bisect import bisect_left
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from cloudbundle.dtypes import Array, Shape

Axis: TypeAlias = "range | Array"
Selection: TypeAlias = tuple[Axis, ...]
"""Rising positions along each axis; every combination is selected. At most one is an array."""


class Box(NamedTuple):
    start: Shape
    shape: Shape

    @classmethod
    def whole(cls, shape: Shape) -> Box:
        return cls((0,) * len(shape), shape)

    @property
    def selection(self) -> tuple[range, ...]:
        return tuple(range(a, a + n) for a, n in zip(self.start, self.shape, strict=True))

    @property
    def key(self) -> tuple[Any, ...]:
        """The NumPy index that gives this box as a view."""
        return to_key(self.selection)

    def fits(self, shape: Shape) -> bool:
        return len(self.start) == len(self.shape) == len(shape) and all(
            a >= 0 and n >= 0 and a + n <= size
            for a, n, size in zip(self.start, self.shape, shape, strict=True)
        )

    def __str__(self) -> str:
        return "[" + ", ".join(f"{axis.start}:{axis.stop}" for axis in self.selection) + "]"


def shape_of(selection: Selection) -> Shape:
    return tuple(map(len, selection))


def to_key(selection: Selection) -> tuple[Any, ...]:
    axes = (slice(a.start, a.stop, a.step) if isinstance(a, range) else a for a in selection)
    return (*axes, ...)  # the ellipsis keeps a scalar an array


def clip(selection: Selection, box: Box) -> tuple[Selection, Box]:
    """The selected elements within the box: counted from its corner, and where they land."""
    inside: list[Axis] = []
    landing = []
    for axis, start, length in zip(selection, box.start, box.shape, strict=True):
        first, last = bisect_left(axis, start), bisect_left(axis, start + length)
        part = axis[first:last]
        if isinstance(part, range):
            inside.append(range(part.start - start, part.stop - start, part.step))
        else:
            inside.append(part - start)
        landing.append(first)
    return tuple(inside), Box(tuple(landing), shape_of(tuple(inside)))


def strides_of(shape: Shape) -> Shape:
    """In elements, for C order."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def flat_boxes(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """The few boxes that hold elements `start` to `stop`, in C order."""
    if not shape:
        yield Box((), ())
        return
    strides = strides_of(shape)
    while start < stop:
        corner = tuple(start // stride % n for stride, n in zip(strides, shape, strict=True))
        axis = next(k for k, n in enumerate(strides) if start % n == 0 and start + n <= stop)
        count = min((stop - start) // strides[axis], shape[axis] - corner[axis])
        yield Box(corner, (1,) * axis + (count, *shape[axis + 1 :]))
        start += count * strides[axis]


def blocks_of(shape: Shape, limit: int) -> Iterator[Box]:
    """Boxes of at most `limit` elements that cover the tensor, in C order."""
    size, start = math.prod(shape), 0
    while start < size:
        box = next(flat_boxes(shape, start, min(start + max(limit, 1), size)))
        yield box
        start += math.prod(box.shape)


def parse_key(key: Any, shape: Shape) -> tuple[Selection, tuple[Any, ...]]:
    """What a NumPy index selects, and the index that turns that selection into NumPy's answer."""
    parts = key if isinstance(key, tuple) else (key,)
    used = sum(part is not None and part is not ... for part in parts)
    if used > len(shape):
        raise IndexError(f"too many indices: the tensor has {len(shape)} axes, not {used}")
    if sum(part is ... for part in parts) > 1:
        raise IndexError("an index can only have a single ellipsis")
    selection: list[Axis] = []
    finish = []
    for part in parts:
        if part is ...:
            selection += map(range, shape[len(selection) :][: len(shape) - used])
        elif part is not None:
            axis, part = _parse_axis(part, shape[len(selection)])
            selection.append(axis)
        finish.append(part)
    if sum(not isinstance(axis, range) for axis in selection) > 1:
        raise IndexError("only one axis can take an array; index the result for the others")
    selection += map(range, shape[len(selection) :])
    return tuple(selection), tuple(finish)


def _parse_axis(part: Any, size: int) -> tuple[Axis, Any]:
    if isinstance(part, slice):
        axis = range(size)[part]
        return (axis, slice(None)) if axis.step > 0 else (axis[::-1], slice(None, None, -1))
    positions = np.asarray(part)
    if positions.dtype == bool and positions.shape == (size,):
        positions = np.flatnonzero(positions)
    if positions.size and positions.dtype.kind not in "iu":
        raise IndexError(
            "an index must be an integer, a slice, ..., None, an integer array, "
            "or a mask as long as its axis"
        )
    for extreme in (positions.min(), positions.max()) if positions.size else ():
        if not -size <= operator.index(extreme) < size:
            raise IndexError(f"index {extreme} is out of bounds for an axis of size {size}")
    positions = positions.astype(np.int64) % max(size, 1)
    if not positions.ndim:
        return range(int(positions), int(positions) + 1), 0
    unique, inverse = np.unique(positions, return_inverse=True)
    return unique, inverse.reshape(positions.shape)
