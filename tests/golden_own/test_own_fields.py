"""The bundles of make.py: read, written again, decoded as docs/format.md says, and restored."""

import hashlib
import struct

import pytest
import safetensors
from crc32c import crc32c

import cloudbundle as cb
from cloudbundle.format.chunks import chunks_of
from cloudbundle.format.index import Index
from tests.fuzz.forge import field
from tests.fuzz.targets import same
from tests.golden_own.make import CHUNKED, METADATA, ROOT, RUN_ID, SHARDED, make

BUNDLES = {"chunked": CHUNKED, "sharded": SHARDED, "metadata": SHARDED}


def holds(loaded, expected):
    return loaded.keys() == expected.keys() and all(same(loaded[n], expected[n]) for n in loaded)


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("name", BUNDLES)
def test_they_can_be_read(name):
    assert holds(cb.load(ROOT / name), BUNDLES[name])
    assert cb.verify(ROOT / name).ok


@pytest.mark.parametrize("name", BUNDLES)
def test_tensorflow_restores_them(name, tf_oracle):
    restored = tf_oracle.load(ROOT / name / "model")
    assert {n: a.tolist() for n, a in restored.items()} == {
        n: a.tolist() for n, a in BUNDLES[name].items()
    }


def test_the_same_bytes_are_still_written(tmp_path):
    make(tmp_path)
    for name in BUNDLES:
        assert files_in(tmp_path / name) == files_in(ROOT / name)


def test_the_chunk_field_is_as_documented():
    entries = Index((ROOT / "chunked" / "model.index").read_bytes()).entries()
    data = CHUNKED["table"].tobytes()
    crcs = struct.pack("<2I", crc32c(data[:65536]), crc32c(data[65536:]))
    assert entries[b"table"].extra == field(1000, field(1, 1) + field(2, 65536) + field(3, crcs))
    assert chunks_of(entries[b"table"]).crcs.tobytes() == crcs
    assert entries[b"words"].extra == entries[b"empty"].extra == b""


def test_the_run_field_is_as_documented():
    index = (ROOT / "sharded" / "model.index").read_bytes()
    digest = hashlib.sha256(RUN_ID.encode()).digest()[:16]
    assert field(1, 2) + field(3, field(1, 1)) + field(1000, digest) in index
    assert Index(index).run == digest


def test_the_metadata_field_is_as_documented(tmp_path):
    entries = Index((ROOT / "metadata" / "model.index").read_bytes()).entries()
    assert entries[b"bias"].extra == field(1001, b'{"format": "pt"}')
    cb.convert(ROOT / "metadata", tmp_path / "m.safetensors")
    assert safetensors.safe_open(tmp_path / "m.safetensors", "numpy").metadata() == METADATA
