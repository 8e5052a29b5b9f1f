"""Numbers and strings that are stored inside a message, as in V1 files and in variants."""

from __future__ import annotations

from typing import Any

import numpy as np

from cloudbundle import dtypes
from cloudbundle.dtypes import Array, DType
from cloudbundle.errors import CorruptError
from cloudbundle.format import varint, wire
from cloudbundle.format.messages import AGAIN

_RAW_FIELDS = {
    "float32": "floats",
    "float64": "doubles",
    "complex64": "complex_floats",
    "complex128": "complex_doubles",
}
_VARINT_FIELDS = {
    "int64": "longs",
    "bool": "bools",
    "float16": "halves",
    "bfloat16": "halves",
    "uint32": "uints",
    "uint64": "ulongs",
}


def least_width(dtype: DType) -> int:
    """The fewest bytes that an element takes in a list."""
    return dtype.itemsize if dtype.name in _RAW_FIELDS else 1


def listed_values(message: wire.Values, dtype: DType) -> Array:
    """A flat array of the elements in the list that belongs to the type."""
    if dtype is dtypes.STRING:
        return object_array(list(message.strings), dtype)
    numpy_type = dtype.numpy
    # Serializing packs every list, however the file had it.
    packed = wire.PackedValues.FromString(message.SerializeToString())
    field = (
        "float8s" if dtype.name.startswith(("float8", "float4")) else _RAW_FIELDS.get(dtype.name)
    )
    raw = np.frombuffer(getattr(packed, field or _VARINT_FIELDS.get(dtype.name, "ints")), np.uint8)
    if not field:
        numbers, _ = varint.decode_many(raw, int(np.count_nonzero(raw < 128)))
        return numbers.astype(f"u{dtype.itemsize}").view(numpy_type)
    if len(raw) % dtype.itemsize:
        raise CorruptError(f"a list of complex numbers has an odd length. {AGAIN}")
    return raw.view(numpy_type)


def object_array(items: list[Any], dtype: DType) -> Array:
    out = np.empty(len(items), dtype.numpy)
    out[:] = items
    return out
