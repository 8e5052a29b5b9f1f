"""From wanted elements to byte ranges, and from byte ranges to requests."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import NamedTuple, TypeAlias

import numpy as np

from cloudbundle.dtypes import Array, Shape
from cloudbundle.region import Selection, strides_of
from cloudbundle.sizes import KIB

MAX_GAP = 32 * KIB
"""Unwanted bytes up to this size are read rather than paid for with another request."""

Sink: TypeAlias = Callable[[int, Array], None]
"""Takes an offset in the file and the bytes from there, which it may change but not keep."""


class Span(NamedTuple):
    """Bytes to fetch. The size is not 0."""

    shard: int
    offset: int
    size: int
    crc: int | None
    target: Array | Sink | None
    """A C-contiguous array of that size, a function, or nothing if only the CRC matters."""
    tensor: str


class Request(NamedTuple):
    """Either several whole spans, perhaps with gaps, or all or a cut of one."""

    shard: int
    offset: int
    size: int
    spans: Sequence[Span]


def selected_ranges(
    shape: Shape, itemsize: int, selection: Selection, grain: int = 1
) -> list[tuple[int, int]]:
    """Rising byte ranges of a C-order tensor that hold a non-empty selection.

    Their ends are multiples of `grain`, even where that is past the end of the tensor.
    """
    strides = [stride * itemsize for stride in strides_of(shape)]
    first, length, outer = 0, itemsize, len(shape)
    while outer:  # the inner axes become one run while their gaps are small
        axis, stride = selection[outer - 1], strides[outer - 1]
        if len(axis) > 1:
            step = axis.step if isinstance(axis, range) else int(np.diff(axis).max())
            if step * stride - length > MAX_GAP:
                break
        first += int(axis[0]) * stride
        length += int(axis[-1] - axis[0]) * stride
        outer -= 1
    starts = np.array([first], np.int64)
    for axis, stride in zip(selection[:outer], strides, strict=False):
        starts = (starts[:, None] + np.asarray(axis, np.int64) * stride).ravel()
    starts, stops = starts // grain * grain, -(-(starts + length) // grain) * grain
    apart = starts[1:] - stops[:-1] > MAX_GAP
    starts, stops = starts[np.append(True, apart)], stops[np.append(apart, True)]
    return list(zip(starts.tolist(), stops.tolist(), strict=True))


def plan_requests(spans: Sequence[Span], limit: int) -> list[Request]:
    """Join small neighbours and cut large spans, so that no request exceeds `limit` bytes."""
    limit = max(limit - limit % 16, 16)  # cuts fall between elements of any type
    requests: list[Request] = []
    run: list[Span] = []
    file = start = stop = -1
    by_offset = sorted(spans, key=itemgetter(1))  # two sorts make no tuple for each key
    for span in sorted(by_offset, key=itemgetter(0)):
        shard, offset, size, _, _, _ = span
        if shard == file and 0 <= offset - stop <= MAX_GAP and offset + size - start <= limit:
            run.append(span)
            stop = offset + size
            continue
        if run:
            requests.append(Request(file, start, stop - start, run))
        run, file, start, stop = [span], shard, offset, offset + size
        if size > limit:
            cuts = range(start, stop, limit)
            requests += [Request(shard, at, min(limit, stop - at), run) for at in cuts]
            run, file = [], -1
    if run:
        requests.append(Request(file, start, stop - start, run))
    return requests
