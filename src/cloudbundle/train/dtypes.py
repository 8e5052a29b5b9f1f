"""The objects of `tf.dtypes`: `float32`, `string` and the rest are attributes of this module."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from cloudbundle import dtypes as stored

_NAMED = stored.BY_NAME | {"half": stored.BY_NAME["float16"], "double": stored.BY_NAME["float64"]}

__all__ = ["DType", "as_dtype", *_NAMED]


class DType:
    """It equals its name, its number and its NumPy class."""

    def __init__(self, type_enum: int) -> None:
        self._stored = stored.from_number(type_enum)
        name = self._stored.name
        self.name = name
        self.as_datatype_enum = type_enum
        self.size = self._stored.itemsize
        self.is_bool = name == "bool"
        self.is_complex = name.startswith("complex")
        self.is_floating = self._stored.is_floating
        self.is_integer = name.startswith(("int", "uint"))
        self.is_unsigned = name.startswith("uint")
        self.is_quantized = self._stored.is_quantized
        self.is_numpy_compatible = self.size > 0 or name == "string"

    @property
    def as_numpy_dtype(self) -> Any:
        if self._stored is stored.VARIANT:
            raise KeyError("a variant has no NumPy type")
        dtype = self._stored.numpy
        return dtype if self.is_quantized else dtype.type if self.size else object

    @property
    def base_dtype(self) -> DType:
        return self

    @property
    def real_dtype(self) -> DType:
        return as_dtype(f"float{4 * self.size}") if self.is_complex else self

    def is_compatible_with(self, other: Any) -> bool:
        return self == as_dtype(other)

    def __eq__(self, other: object) -> bool:
        try:
            return as_dtype(other).as_datatype_enum == self.as_datatype_enum
        except TypeError:
            return False

    def __hash__(self) -> int:
        return self.as_datatype_enum

    def __repr__(self) -> str:
        return f"tf.{self.name}"

    def __str__(self) -> str:
        return f"<dtype: '{self.name}'>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _numbered, (self.as_datatype_enum,)


@cache
def _numbered(number: int) -> DType:
    return DType(number)


def as_dtype(type_value: Any) -> DType:
    """The DType for a name, a number, or a NumPy type."""
    if isinstance(type_value, DType):
        return type_value
    found = None
    if isinstance(type_value, str):
        found = _NAMED.get("float32" if type_value == "float" else type_value)
    elif isinstance(type_value, int):
        found = next((dtype for dtype in stored.ALL if dtype.number == type_value), None)
    elif type_value is float or type_value is bool or type_value is object:
        found = _NAMED[{"float": "float32", "bool": "bool"}.get(type_value.__name__, "string")]
    elif isinstance(type_value, np.dtype) or np.generic in getattr(type_value, "__mro__", ()):
        dtype = np.dtype(type_value)
        name = "string" if dtype.kind in "OSU" else dtype.names[0] if dtype.names else dtype.name
        found = _NAMED.get(name)
    if found is None:
        raise TypeError(f"{type_value!r} does not stand for a TensorFlow DType")
    return _numbered(found.number)


def __getattr__(name: str) -> DType:
    if name not in _NAMED:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return as_dtype(name)
