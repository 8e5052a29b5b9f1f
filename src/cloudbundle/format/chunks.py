"""Checksums of the chunks of a tensor, kept in a field of its entry that TensorFlow skips."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from cloudbundle.crc import combine, crc32c
from cloudbundle.dtypes import Array
from cloudbundle.format import wire
from cloudbundle.format.entry import Entry
from cloudbundle.sizes import KIB, MIB

_VERSION = 1
_SIZES = range(KIB, 16 * MIB + 1)


class Chunks(NamedTuple):
    size: int
    crcs: Array

    def add_up_to(self, entry: Entry) -> bool:
        """Whether bytes that match every chunk also match the entry's own CRC."""
        whole = 0
        for start, crc in zip(range(0, entry.size, self.size), self.crcs.tolist(), strict=True):
            whole = combine(whole, crc, min(self.size, entry.size - start))
        return whole == entry.crc


def chunks_of(entry: Entry) -> Chunks | None:
    """None unless the entry has checksums that we understand. Its own CRC then has to serve."""
    if not entry.extra or not entry.dtype.itemsize:
        return None
    try:
        message = wire.ChunkChecksums.FromString(wire.Entry.FromString(entry.extra).chunk_checksums)
    except DecodeError:
        return None
    size = message.chunk_size
    if message.version != _VERSION or size not in _SIZES or size % entry.dtype.itemsize:
        return None
    if len(message.crcs) != 4 * -(-entry.size // size):
        return None
    return Chunks(size, np.frombuffer(message.crcs, "<u4"))


class ChunkSummer:
    """Takes the bytes of one tensor in order, and gives the field for its entry."""

    def __init__(self, total: int) -> None:
        # Larger chunks for larger tensors keep the index small.
        self._size = min(max(64 * KIB, 1 << (total // 4096).bit_length()), MIB)
        self._crcs: list[int] = []
        self._room = 0

    def update(self, data: memoryview) -> None:
        while data:
            if not self._room:
                self._crcs.append(0)
                self._room = self._size
            part, data = data[: self._room], data[self._room :]
            self._crcs[-1] = crc32c(part, self._crcs[-1])
            self._room -= len(part)

    def field(self) -> bytes:
        crcs = np.array(self._crcs, "<u4").tobytes()
        message = wire.ChunkChecksums(version=_VERSION, chunk_size=self._size, crcs=crcs)
        return wire.Entry(chunk_checksums=message.SerializeToString()).SerializeToString()
