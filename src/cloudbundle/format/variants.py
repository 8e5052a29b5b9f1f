"""Variant tensors, such as saved iterators: a message for each element, with running checksums."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import cached_property

import numpy as np

from cloudbundle import dtypes
from cloudbundle.crc import crc32c, mask
from cloudbundle.dtypes import Array, DType
from cloudbundle.errors import ChecksumError, CorruptError, UnsupportedError
from cloudbundle.format import messages, strings, varint, wire
from cloudbundle.format.keys import to_key, to_name
from cloudbundle.format.messages import AGAIN
from cloudbundle.format.values import listed_values, object_array

_MAX_REPEATED = 1 << 20
_MISFIT = f"a tensor inside a variant does not fit its shape. {AGAIN}"


class Variant:
    """One element of a variant tensor. It is immutable, and is saved exactly as it was loaded."""

    def __init__(self, type_name: str, metadata: bytes = b"", tensors: Iterable[Array] = ()):
        encoded = [_encode_tensor(np.asarray(tensor)) for tensor in tensors]
        message = wire.Variant(type_name=to_key(type_name), metadata=metadata, tensors=encoded)
        self._serialized = message.SerializeToString()

    @classmethod
    def _parse(cls, serialized: bytes) -> Variant:
        variant = cls.__new__(cls)
        variant._serialized = serialized
        variant._message()
        return variant

    def _message(self) -> wire.Variant:
        return messages.parse(wire.Variant, self._serialized, "a variant")

    @property
    def type_name(self) -> str:
        return to_name(self._message().type_name)

    @property
    def metadata(self) -> bytes:
        return self._message().metadata

    @cached_property
    def tensors(self) -> tuple[Array, ...]:
        """Read-only arrays. They are decoded at first use, one level of nesting at a time."""
        parsed = [messages.parse(wire.Values, t, "a variant") for t in self._message().tensors]
        counts = [math.prod(messages.read_shape(message.shape)) for message in parsed]
        if sum(counts) > len(self._serialized) + _MAX_REPEATED:
            raise UnsupportedError(f"a variant repeats values more than {_MAX_REPEATED} times.")
        return tuple(map(_decode_tensor, parsed))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Variant) and self._serialized == other._serialized

    def __hash__(self) -> int:
        return hash(self._serialized)

    def __repr__(self) -> str:
        return f"<Variant {self.type_name!r} with {len(self._message().tensors)} tensors>"


def dtype_of(array: Array) -> DType:
    """Like `dtypes.from_numpy`, but it tells variants from strings."""
    if array.dtype.kind == "O" and (
        isinstance(array.flat[0], Variant)
        if array.size
        else array.dtype.metadata == dtypes.VARIANT.numpy.metadata
    ):
        return dtypes.VARIANT
    return dtypes.from_numpy(array.dtype)


def encode(array: Array) -> tuple[bytes, int]:
    """The stored bytes, and the entry's CRC."""
    parts, crc = [], 0
    for message in _serialized(array):
        check, crc = _advance(crc, message)
        parts += [varint.encode(len(message)), message, check]
    return b"".join(parts), crc


def decode(raw: Array, count: int, crc: int | None) -> Array:
    """A flat object array of Variants. With `crc`, all checksums are checked."""
    data, position, running, found = raw.data, 0, 0, []
    for _ in range(count):
        size, start = varint.decode(data, position)
        position = start + size + 4
        found.append(bytes(data[start : start + size]))
        check, running = _advance(running, found[-1])
        if crc is not None and check != data[start + size : position]:
            raise ChecksumError("a variant does not match its checksum.")
    if position != len(data):
        raise CorruptError(f"the variants' lengths do not add up to their size. {AGAIN}")
    if crc not in (None, running):
        raise ChecksumError("the variants do not match their checksum.")
    return object_array(list(map(Variant._parse, found)), dtypes.VARIANT)


def _advance(crc: int, message: bytes) -> tuple[bytes, int]:
    crc = crc32c(message, crc32c(len(message).to_bytes(8, "little"), crc))
    check = mask(crc).to_bytes(4, "little")
    return check, crc32c(check, crc)


def _serialized(array: Array) -> list[bytes]:
    if not all(isinstance(item, Variant) for item in array.flat):
        raise UnsupportedError("it mixes Variants with other objects. Store them apart.")
    return [item._serialized for item in array.flat]


def _encode_tensor(array: Array) -> bytes:
    dtype = dtype_of(array)
    message = wire.Values(dtype=dtype.number, shape=messages.shape_message(array.shape))
    if dtype is dtypes.VARIANT:
        message.variants.extend(_serialized(array))
    elif dtype is dtypes.STRING:
        message.strings.extend(map(strings.to_bytes, array.flat))
    else:
        message.content = array.astype(dtype.numpy).tobytes()
    return message.SerializeToString()


def _decode_tensor(message: wire.Values) -> Array:
    dtype, shape = dtypes.from_number(message.dtype), messages.read_shape(message.shape)
    if not message.dtype:  # TensorFlow's mark for an element that was never set
        dtype, shape = dtypes.BY_NAME["float32"], (0,)
    count = math.prod(shape)
    flat = _stored_elements(message, dtype, count)
    if len(flat) > count:
        raise CorruptError(_MISFIT)
    out = np.zeros(count, dtype.numpy)
    out[: len(flat)] = flat
    if len(flat):  # a short list repeats its last value
        out[len(flat) :] = flat[-1:]
    elif not dtype.itemsize:
        out[:] = b"" if dtype is dtypes.STRING else Variant("")
    out.flags.writeable = False
    return out.reshape(shape)


def _stored_elements(message: wire.Values, dtype: DType, count: int) -> Array:
    content = np.frombuffer(message.content, np.uint8)
    if not len(content):
        if dtype is not dtypes.VARIANT:
            return listed_values(message, dtype)
        items = list(message.variants)
    elif dtype.numpy.kind != "O":
        if len(content) != count * dtype.itemsize:
            raise CorruptError(_MISFIT)
        return content.view(dtype.numpy)
    else:
        lengths, start = varint.decode_many(content, count)
        items = strings.split(content[start:], lengths).tolist()
    return object_array(items if dtype is dtypes.STRING else [*map(Variant._parse, items)], dtype)
