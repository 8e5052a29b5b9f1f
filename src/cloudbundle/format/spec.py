"""TensorFlow's shape_and_slice strings, such as `6 2 0,3:-`."""

from __future__ import annotations

import re

from cloudbundle.dtypes import Shape
from cloudbundle.errors import MismatchError
from cloudbundle.region import Box

_SPEC = re.compile(r"((?:[0-9]{1,19} )+)(\S+)")
_EXTENT = re.compile(r",*(?:-|([0-9]{1,19}),+([0-9]{1,19})),*")


def parse_spec(spec: str) -> tuple[Shape, Box]:
    """The full shape, and the part of it that is meant."""
    problem = MismatchError(
        f"{spec!r} is not a valid shape_and_slice. Give the full shape, then '-' or "
        "'start,length' for each axis, within bounds, as in '6 2 0,3:-'."
    )
    match = _SPEC.fullmatch(spec)
    if not match:
        raise problem
    shape = tuple(map(int, match[1].split()))
    extents = [_EXTENT.fullmatch(text) for text in match[2].split(":") if text]
    if len(extents) != len(shape):
        raise problem
    start, lengths = [], []
    for extent, size in zip(extents, shape, strict=True):
        if not extent or (extent[2] and not int(extent[2])):
            raise problem
        start.append(int(extent[1] or 0))
        lengths.append(int(extent[2] or size))
    box = Box(tuple(start), tuple(lengths))
    if not box.fits(shape):
        raise problem
    return shape, box
