"""Varints, slice keys and CRCs, against plain definitions."""

import numpy as np
import pytest
from crc32c import crc32c
from hypothesis import example, given
from hypothesis import strategies as st

from cloudbundle import CorruptError, crc
from cloudbundle.format import keys, varint
from tests.fuzz import forge

EDGES = [2**bits + step for bits in range(0, 63, 7) for step in (-1, 0)] + [2**63 - 1]
SIZES = st.integers(0, 300) | st.integers(0, 2**63 - 1)


def as_array(data):
    return np.frombuffer(data, np.uint8)


@given(st.lists(SIZES), st.binary(max_size=3))
@example(EDGES, b"\xff")
def test_varints_in_bulk_are_those_of_a_loop(values, after):
    plain = b"".join(map(forge.varint, values))
    assert b"".join(map(varint.encode, values)) == plain
    assert varint.encode_many(np.array(values, np.int64)).tobytes() == plain
    decoded, size = varint.decode_many(as_array(plain + after), len(values))
    assert (decoded.tolist(), size) == (values, len(plain))


@given(st.lists(st.sampled_from([0, 1, 127, 128, 255, 255]), max_size=30), st.integers(0, 6))
@example([255] * 10 + [1], 1)
@example([255] * 9 + [1], 1)
def test_any_bytes_decode_alike_in_bulk_and_one_by_one(numbers, count):
    data, values, position = bytes(numbers), [], 0
    try:
        for _ in range(count):
            value, position = varint.decode(data, position)
            values.append(value % 2**64)
    except CorruptError:
        with pytest.raises(CorruptError):
            varint.decode_many(as_array(data), count)
    else:
        decoded, size = varint.decode_many(as_array(data), count)
        assert (decoded.tolist(), size) == (values, position)


def test_varints_that_span_several_steps_of_the_bulk_decoder():
    values = np.arange(300_000) * 2**21 + 2**35
    data = varint.encode_many(values)
    decoded, size = varint.decode_many(data, len(values))
    assert size == len(data) > 2**20 and np.array_equal(decoded, values)


@pytest.mark.parametrize(
    ("name", "extents", "key"),
    [
        (b"w", ((0, 2), (0, -1)), "00 77 0001 0102 80 82 80 7f"),
        (b"w", (), "00 77 0001 00"),
        (b"\0\xff", ((63, 64),), "00 00ff ff00 0001 0101 bf c040"),
        (b"w", ((8191, 8192),), "00 77 0001 0101 dfff e02000"),
    ],
)
def test_known_slice_keys(name, extents, key):
    assert keys.slice_key(name, extents) == bytes.fromhex(key)


NAMES = st.lists(st.sampled_from([0, 1, 10, 97, 254, 255]), max_size=5).map(bytes)
SLICES = st.tuples(NAMES, st.tuples(st.tuples(SIZES, st.just(-1) | SIZES)))


@given(SLICES, SLICES)
def test_slice_keys_keep_order_and_give_their_parent(a, b):
    key = keys.slice_key(*a)
    assert key == forge.slice_key(*a)
    assert (key < keys.slice_key(*b)) == (a < b)
    assert keys.split_slice_key(key) == (a[0], keys.slice_suffix(a[1]))


@given(st.binary())
def test_any_key_survives_as_a_name(key):
    assert keys.to_key(keys.to_name(key)) == key


@given(st.binary(), st.binary(), st.sampled_from([0, 1, 255, 4096, 100_003]))
def test_combined_crcs_are_the_crc_of_the_whole(first, second, padding):
    second += bytes(padding)
    assert crc.combine(crc32c(first), crc32c(second), len(second)) == crc32c(first + second)


@given(st.integers(0, 2**32 - 1))
def test_masking_can_be_undone(value):
    assert crc.mask(value) == forge.masked(value)
    assert crc.unmask(crc.mask(value)) == value
