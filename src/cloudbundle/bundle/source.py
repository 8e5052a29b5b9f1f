"""What the one read path needs to know about a stored checkpoint, whatever its format."""

from __future__ import annotations

import difflib
import heapq
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from cloudbundle import dtypes
from cloudbundle.dtypes import Array
from cloudbundle.engine.files import DataFiles
from cloudbundle.errors import MismatchError, TensorNotFoundError, UnsupportedError, naming, some_of
from cloudbundle.format import strings, variants
from cloudbundle.format.entry import Entry, Header
from cloudbundle.format.keys import to_key, to_name
from cloudbundle.plan.tiling import Tiling
from cloudbundle.region import Box, Selection

Format = Literal["v2", "v1", "safetensors"]
Piece = tuple[Box, Entry]
Unpack = Callable[[Array, Sequence[Entry], bool], list[Array]]
"""From stored bytes, the entries that share them and whether to check: each one's flat values."""


class Layout(NamedTuple):
    pieces: list[Piece]
    tiling: Tiling


@dataclass(frozen=True)
class Stored:
    """Where a checkpoint's values lie, and how they are encoded."""

    path: str
    format: Format
    header: Header
    files: DataFiles
    unpack: Unpack

    def is_packed(self, piece: Entry) -> bool:
        """Whether its bytes must be fetched whole and unpacked."""
        return self.format == "v1" or not piece.dtype.itemsize


class Source(ABC):
    """A catalog of tensors. Names are in the form that `to_name` gives."""

    metadata: Mapping[str, str] = {}

    def __init__(self, stored: Stored) -> None:
        self.stored = stored
        self._layouts: dict[str, Layout] = {}

    @abstractmethod
    def find(self, name: str) -> Entry | None: ...

    @abstractmethod
    def scan(self, start: bytes = b"") -> Iterator[Mapping[str, Entry]]:
        """The tensors from the key `start` on, in key order, in batches."""

    @abstractmethod
    def _slices(self, name: str, parent: Entry) -> list[Piece]: ...

    def tensors(self) -> dict[str, Entry]:
        found: dict[str, Entry] = {}
        for batch in self.scan():
            found.update(batch)
        return found

    def pieces(self, name: str, entry: Entry) -> list[Piece]:
        if not entry.slices:
            return [(Box.whole(entry.shape), entry)]
        with naming(self.stored.path, name):
            return self._slices(name, entry)

    def layout(self, name: str, parent: Entry) -> Layout:
        """The pieces of a sliced tensor, checked for overlaps."""
        if name not in self._layouts:
            pieces = self.pieces(name, parent)
            with naming(self.stored.path, name):
                tiling = Tiling(parent.shape, [box for box, _ in pieces])
            self._layouts[name] = Layout(pieces, tiling)
        return self._layouts[name]

    def touched(self, name: str, entry: Entry, selection: Selection | None) -> list[Piece]:
        """The pieces that hold the selected elements, all of which must be stored."""
        if not entry.slices:
            return self.pieces(name, entry)
        pieces, tiling = self.layout(name, entry)
        if hole := tiling.hole(selection):
            raise MismatchError(
                f"no stored slice holds the region {hole} of its shape {list(entry.shape)}. "
                "Merge this checkpoint with the other parts, or read a region that is stored.",
                path=self.stored.path,
                tensor=name,
            )
        return pieces if selection is None else [pieces[at] for at in tiling.touching(selection)]

    def lookup(self, name: str | bytes) -> tuple[str, Entry]:
        name = to_name(to_key(name))
        entry = self.find(name)
        if entry is None:
            raise TensorNotFoundError(
                f"there is no such tensor. {self.suggest(name)}", path=self.stored.path, tensor=name
            )
        return name, entry

    def suggest(self, name: str) -> str:
        wanted = name.removesuffix(":0")[:256]
        triples = {wanted[at : at + 3].lower() for at in range(max(len(wanted) - 2, 1))}

        def distance(other: str) -> tuple[int, int]:
            lowered = other.lower()
            return -sum(map(lowered.__contains__, triples)), abs(len(other) - len(wanted))

        # difflib is too slow for a large index, so it gets a short list from near the name.
        listed = list(self.tensors())
        at = sum(other < wanted for other in listed)
        likely = heapq.nsmallest(200, listed[max(at - 2500, 0) : at + 2500], key=distance)
        close = [other for other in likely if other.startswith(wanted + "/")][:3]
        close = close or difflib.get_close_matches(wanted, [n for n in likely if len(n) < 1024], 3)
        return f"Did you mean {some_of(close)}?" if close else "`cloudbundle ls` lists the names."


class ListedSource(Source):
    """A catalog that is all in memory."""

    def __init__(
        self,
        stored: Stored,
        entries: Mapping[str, Entry],
        slices: Mapping[str, list[Piece]] | None = None,
    ) -> None:
        super().__init__(stored)
        self._entries = {name: entries[name] for name in sorted(entries, key=to_key)}
        self._pieces = slices or {}

    def find(self, name: str) -> Entry | None:
        return self._entries.get(name)

    def scan(self, start: bytes = b"") -> Iterator[Mapping[str, Entry]]:
        yield {name: entry for name, entry in self._entries.items() if to_key(name) >= start}

    def _slices(self, name: str, parent: Entry) -> list[Piece]:
        return self._pieces[name]


def unpack_objects(
    big_endian: bool, raw: Array, pieces: Sequence[Entry], check: bool
) -> list[Array]:
    """The `Unpack` of bundles, where only strings and variants are packed."""
    arrays = []
    for piece in pieces:
        count, crc = math.prod(piece.shape), piece.crc if check else None
        if piece.dtype is dtypes.STRING:
            arrays.append(strings.decode(raw, count, crc, big_endian))
        elif piece.dtype is dtypes.VARIANT and not big_endian:
            arrays.append(variants.decode(raw, count, crc))
        else:
            raise UnsupportedError(f"{piece.dtype.name} values cannot be read from this bundle.")
    return arrays
