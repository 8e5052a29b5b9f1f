"""Reading a tensor of any size a block at a time, with its checksums still checked."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from cloudbundle.bundle.diagnose import Diagnosis
from cloudbundle.bundle.read_ahead import ReadAhead
from cloudbundle.bundle.reading import read
from cloudbundle.crc import crc32c
from cloudbundle.dtypes import Array, as_bytes, swap_bytes
from cloudbundle.format.entry import Entry
from cloudbundle.plan.ranges import Span
from cloudbundle.region import blocks_of, clip
from cloudbundle.sizes import MIB


def read_blocks(reads: ReadAhead, name: str, entry: Entry, budget: int) -> Iterator[Array]:
    """Arrays whose elements, one after another, are the tensor's in C order.

    A block is handed over before the checksum that covers it is complete, so the values count
    only once the iteration has ended. Strings, variants and V1 tensors come as one block.
    """
    source, stored = reads.source, reads.source.stored
    limit = max(min(budget // 2, 128 * MIB if stored.files.env.remote else 16 * MIB), 16)
    if stored.is_packed(entry) or math.prod(entry.shape) * entry.dtype.itemsize <= limit:
        yield reads.read(name, entry)
        return
    layout = source.layout(name, entry) if entry.slices else None
    pieces = source.pieces(name, entry)
    # C order visits each stored piece in its own order too, so one running CRC each will do.
    crcs = [0] * len(pieces)
    for box in blocks_of(entry.shape, limit // entry.dtype.itemsize):
        (block,) = read(source, [(name, entry, box.selection, None)], "never", limit)
        for at in layout.tiling.touching(box.selection) if layout else [0]:
            raw = as_bytes(np.ascontiguousarray(block[clip(box.selection, pieces[at][0])[1].key]))
            if stored.header.byte_order == "big":
                raw = raw.copy()
                swap_bytes(raw, entry.dtype)
            crcs[at] = crc32c(raw.data, crcs[at])
        yield block
        del block, raw
    for (_, piece), crc in zip(pieces, crcs, strict=True):
        if reads.verify != "never" and piece.crc not in (None, crc):
            span = Span(piece.shard, piece.offset, piece.size, piece.crc, None, name)
            raise Diagnosis(source).bad_bytes([span])[0]
