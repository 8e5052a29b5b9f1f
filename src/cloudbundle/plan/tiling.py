"""Whether boxes overlap or leave holes, without comparing every pair."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from cloudbundle.dtypes import Array, Shape
from cloudbundle.errors import MismatchError, UnsupportedError
from cloudbundle.region import Box, Selection

_FEW = 64
MAX_TANGLED = 4096


class Tiling:
    """Boxes within one tensor. Overlaps are refused; holes are not."""

    def __init__(self, shape: Shape, boxes: Sequence[Box]) -> None:
        self.shape = shape
        corners = np.array(boxes, np.int64).reshape(len(boxes), 2, len(shape))
        self._starts, self._stops = corners[:, 0], corners[:, 0] + corners[:, 1]
        if pair := _overlap(self._starts, self._stops):
            raise MismatchError(
                f"the slices {boxes[pair[0]]} and {boxes[pair[1]]} overlap. "
                "Store each element once."
            )

    def touching(self, selection: Selection) -> list[int]:
        """The boxes that hold a selected element."""
        starts, stops = self._project(selection)
        found: list[int] = np.flatnonzero((starts < stops).all(axis=1)).tolist()
        return found

    def hole(self, selection: Selection | None = None) -> Box | None:
        """A region that no box holds, within the selection or else the tensor."""
        selection = Box.whole(self.shape).selection if selection is None else selection
        starts, stops = self._project(selection)
        found = _hole(starts, stops, np.array([len(axis) for axis in selection], np.int64))
        if not found:
            return None
        first = [int(axis[at]) for axis, at in zip(selection, found[0], strict=True)]
        last = [int(axis[at - 1]) for axis, at in zip(selection, found[1], strict=True)]
        return Box(tuple(first), tuple(b - a + 1 for a, b in zip(first, last, strict=True)))

    def _project(self, selection: Selection) -> tuple[Array, Array]:
        """The boxes in the coordinates of the selection's own array."""
        corners = np.stack([self._starts, self._stops])
        for k, axis in enumerate(selection):
            if isinstance(axis, range):
                step = axis.step if len(axis) > 1 else 1
                steps = -(((axis.start if axis else 0) - corners[..., k]) // step)
                corners[..., k] = steps.clip(0, len(axis))
            else:
                corners[..., k] = np.searchsorted(axis, corners[..., k])
        return corners[0], corners[1]


def _overlap(starts: Array, stops: Array) -> tuple[int, int] | None:
    groups = [np.flatnonzero((starts < stops).all(axis=1))]
    allowance = MAX_TANGLED**2 + 16 * _FEW * len(starts)
    while groups:
        group = groups.pop()
        low, high = starts[group], stops[group]
        if len(group) > _FEW and (halves := _halve(low, high)):
            groups += [group[half] for half in halves]
            continue
        for first in range(0, len(group), _FEW):
            rows = slice(first, first + _FEW)
            meets: Array = np.all((low[rows, None] < high) & (low < high[rows, None]), axis=2)
            np.fill_diagonal(meets[:, first:], False)
            if meets.any():
                a, b = np.argwhere(meets)[0]
                return int(group[first + a]), int(group[b])
            allowance -= meets.size
            if allowance < 0:
                raise UnsupportedError(
                    f"more than {MAX_TANGLED} of its slices interlock, so that no cut parts them."
                )
    return None


def _halve(starts: Array, stops: Array) -> tuple[Array, Array] | None:
    """Masks for the two sides of the cut that saves the most comparisons, if any does."""
    cuts = np.sort(starts, axis=0)[[len(starts) // 2, -1]]
    below, above = starts[:, None] < cuts, stops[:, None] > cuts
    work = below.sum(axis=0) ** 2 + above.sum(axis=0) ** 2
    if not work.size or work.min() > 0.9 * len(starts) ** 2:
        return None
    cut, axis = np.unravel_index(work.argmin(), work.shape)
    return below[:, cut, axis], above[:, cut, axis]


def _hole(starts: Array, stops: Array, high: Array) -> tuple[Array, Array] | None:
    low = np.zeros_like(high)

    def short(low: Array, high: Array) -> bool:
        held = (stops.clip(low, high) - starts.clip(low, high)).prod(axis=1).sum()
        return bool(held < math.prod((high - low).tolist()))

    if not short(low, high):
        return None
    while True:  # cut along a box's edge, and keep a side that is short of elements
        inside = (starts.clip(low, high) < stops.clip(low, high)).all(axis=1)
        if not inside.any():
            return low, high
        starts, stops = starts[inside], stops[inside]
        edges = np.concatenate([starts, stops])
        inner = (low < edges) & (edges < high)
        axis = int(inner.any(axis=0).argmax())
        choices = np.unique(edges[inner[:, axis], axis])
        middle = high.copy()
        middle[axis] = choices[len(choices) // 2]
        if short(low, middle):
            high = middle
        else:
            low[axis] = middle[axis]
