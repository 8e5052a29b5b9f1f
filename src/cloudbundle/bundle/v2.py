"""A bundle as a source of tensors."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial

from cloudbundle.bundle.source import Piece, Source, Stored, unpack_objects
from cloudbundle.engine.files import DataFiles
from cloudbundle.engine.survey import read_index
from cloudbundle.env.base import Env
from cloudbundle.errors import CorruptError, naming
from cloudbundle.format import foreign, names, table
from cloudbundle.format.entry import Entry
from cloudbundle.format.keys import to_key


class V2Source(Source):
    def __init__(self, env: Env, prefix: str) -> None:
        self._index_path = prefix + names.INDEX
        try:
            self.index, self.index_info = read_index(env, prefix)
        except CorruptError as error:
            head, _ = env.read(self._index_path, limit=foreign.HEAD_SIZE)
            problem = foreign.identify(head, "an index") if head else _EMPTY
            if problem and not head.endswith(table.MAGIC):
                raise CorruptError(problem, path=self._index_path) from error
            raise
        header = self.index.header
        path_of = partial(names.data_path, prefix, count=header.num_shards)
        files = DataFiles(env, path_of, self.index_info)
        unpack = partial(unpack_objects, header.byte_order == "big")
        super().__init__(Stored(prefix, "v2", header, files, unpack))

    def find(self, name: str) -> Entry | None:
        with naming(self._index_path):
            return self.index.find(to_key(name))

    def scan(self, start: bytes = b"") -> Iterator[Mapping[str, Entry]]:
        with naming(self._index_path):
            yield from self.index.tensors(start)

    def entries(self) -> dict[bytes, Entry]:
        with naming(self._index_path):
            return self.index.entries()

    def _slices(self, name: str, parent: Entry) -> list[Piece]:
        return self.index.pieces(to_key(name), parent)


_EMPTY = "it is an empty index, of 0 bytes. A save or a download was cut off; copy it again."
