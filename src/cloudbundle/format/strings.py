"""String tensors in a bundle: the lengths, a checksum of them, then the contents."""

from __future__ import annotations

import io
from collections.abc import Iterator
from itertools import chain, pairwise
from operator import countOf
from typing import Any

import numpy as np

from cloudbundle.crc import crc32c, mask
from cloudbundle.dtypes import Array
from cloudbundle.errors import ChecksumError, CorruptError, UnsupportedError
from cloudbundle.format import varint
from cloudbundle.format.messages import AGAIN
from cloudbundle.sizes import MIB

_BATCH = 1 << 12  # few enough for their work arrays to stay in the cache


class Strings:
    """A snapshot of string elements, ready to be stored."""

    def __init__(self, array: Array) -> None:
        items = array.ravel().tolist()
        all_bytes = countOf(map(type, items), bytes) == len(items)
        self._items = items if all_bytes else list(map(to_bytes, items))
        try:
            self._lengths = np.frombuffer(bytes(map(len, self._items)), np.uint8).astype(np.int64)
        except ValueError:  # that quick way takes only lengths below 256
            self._lengths = np.fromiter(map(len, self._items), np.int64, len(items))
        self.prefix = varint.encode_many(self._lengths)
        self.size = len(self.prefix) + 4 + int(self._lengths.sum())

    def prefix_crc(self) -> int:
        """The entry's CRC starts from this, in place of the CRC of `prefix`."""
        return _lengths_crc(self._lengths, "<")

    def body(self, prefix_crc: int) -> Iterator[bytes]:
        """What follows the prefix."""
        yield mask(prefix_crc).to_bytes(4, "little")
        for first in range(0, len(self._items), _BATCH):
            items = self._items[first : first + _BATCH]
            lengths = self._lengths[first : first + _BATCH]
            cuts = [0, len(items)]
            if lengths.sum() > MIB:  # a long element goes alone, so joining copies little
                crossing = np.flatnonzero(np.diff(np.cumsum(lengths) // MIB, prepend=0)).tolist()
                cuts = sorted({*cuts, *crossing, *(row + 1 for row in crossing)})
            for start, stop in pairwise(cuts):
                yield b"".join(items[start:stop])


def to_bytes(item: Any) -> bytes:
    if isinstance(item, bytes | bytearray | memoryview):
        return bytes(item)
    if not isinstance(item, str):
        raise UnsupportedError(
            f"it holds a {type(item).__name__}, but an object array must hold only bytes and str, "
            "or only Variants."
        )
    try:
        return item.encode("utf-8", "surrogateescape")
    except UnicodeEncodeError as error:
        raise UnsupportedError(f"an element is not valid text ({error}). Give bytes.") from error


def _lengths_crc(lengths: Array, order: str) -> int:
    """Each length counts as four bytes, or as eight if it needs them."""
    crc = done = 0
    if int(lengths.max(initial=0)) >> 32:
        for row in np.flatnonzero(lengths > 0xFFFFFFFF).tolist():
            crc = crc32c(lengths[done:row].astype(order + "u4").tobytes(), crc)
            crc = crc32c(lengths[row : row + 1].astype(order + "u8").tobytes(), crc)
            done = row + 1
    return crc32c(lengths[done:].astype(order + "u4").data, crc)


def decode(raw: Array, count: int, crc: int | None, big_endian: bool) -> Array:
    """A flat object array of bytes. With `crc`, both checksums are checked."""
    lengths, start = varint.decode_many(raw, count)
    if crc is not None:
        running = _lengths_crc(lengths, ">" if big_endian else "<")
        stored = int.from_bytes(raw[start : start + 4], "big" if big_endian else "little")
        if stored != mask(running) or crc32c(raw[start:].data, running) != crc:
            raise ChecksumError("the strings do not match their checksum.")
    return split(raw[start + 4 :], lengths)


def split(contents: Array, lengths: Array) -> Array:
    size = len(contents)
    # The float sum cannot wrap round; the integer sum is then exact.
    if lengths.sum(dtype=float) > 2 * size or int(lengths.sum(dtype=np.uint64)) != size:
        raise CorruptError(f"the strings' lengths do not add up to their size. {AGAIN}")
    return np.fromiter(chain.from_iterable(_batches(contents, lengths)), object, len(lengths))


def _batches(contents: Array, lengths: Array) -> Iterator[Iterator[bytes]]:
    start = 0
    for first in range(0, len(lengths), 4 * _BATCH):
        batch = lengths[first : first + 4 * _BATCH]
        stop = start + int(batch.sum(dtype=np.uint64))
        if stop - start <= 16 * MIB:
            yield map(io.BytesIO(contents[start:stop].data).read, batch.tolist())
        else:  # BytesIO would make a second copy
            ends = np.cumsum(batch, dtype=np.int64) + start
            yield map(np.ndarray.tobytes, np.split(contents[:stop], [start, *ends[:-1]])[1:])
        start = stop
