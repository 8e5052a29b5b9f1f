"""How a tensor looks as a `.npy` file that loads without pickle."""

from __future__ import annotations

import io
from typing import Any

import numpy as np

from cloudbundle.dtypes import Array, DType, Shape
from cloudbundle.errors import UnsupportedError
from cloudbundle.sizes import MIB

_MAX_PADDING = 256 * MIB
_INSTEAD = "Read it with cloudbundle.load."


def header(dtype: np.dtype[Any], shape: Shape) -> bytes:
    out = io.BytesIO()
    fields = {"descr": dtype.descr if dtype.names else dtype.str, "fortran_order": False}
    np.lib.format.write_array_header_1_0(out, fields | {"shape": shape})
    return out.getvalue()


def element_type(dtype: DType) -> np.dtype[Any]:
    """The format cannot name bfloat16 and its kin, so they are opaque bytes."""
    if not dtype.itemsize:
        raise UnsupportedError(f"a .npy file cannot hold {dtype.name} values. {_INSTEAD}")
    return dtype.numpy if dtype.is_native or dtype.is_quantized else np.dtype(f"V{dtype.itemsize}")


def fixed_width(strings: Array) -> Array:
    """The same strings in a type from which each comes back exactly."""
    lengths = np.fromiter(map(len, strings.flat), np.int64, strings.size)
    width = int(lengths.max(initial=1))
    padding = width * strings.size - int(lengths.sum())
    if padding > _MAX_PADDING or width >= 2**31:
        raise UnsupportedError(f"its longest string is too long to pad the others to. {_INSTEAD}")
    if not any(text.endswith(b"\0") for text in strings.flat):
        return strings.astype(f"S{width}")
    if padding:
        raise UnsupportedError(f"a .npy file would drop its strings' final NUL bytes. {_INSTEAD}")
    return np.frombuffer(b"".join(strings.flat), f"V{width}").reshape(strings.shape)
