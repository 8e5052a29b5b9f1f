"""Strings, variants and listed values, against a plain encoder."""

import struct

import numpy as np
import pytest
from crc32c import crc32c
from hypothesis import example, given
from hypothesis import strategies as st

from cloudbundle import CorruptError, Variant, dtypes
from cloudbundle.format import strings, values, variants, wire
from tests.fuzz import forge
from tests.fuzz.forge import Forge, field
from tests.fuzz.targets import same

F = Forge()


def as_array(data):
    return np.frombuffer(data, np.uint8)


def check_strings(items):
    data, crc = F.strings(items)
    ours = strings.Strings(forge.objects(items))
    body = b"".join(ours.body(ours.prefix_crc()))
    assert ours.prefix.tobytes() + body == data and ours.size == len(data)
    assert crc32c(body, ours.prefix_crc()) == crc
    assert strings.decode(as_array(data), len(items), crc, False).tolist() == items


@given(st.lists(st.binary(max_size=5) | st.sampled_from([127, 128, 256, 16384]).map(bytes)))
@example([b"a\0", b"\0", b""])
def test_strings_are_stored_as_a_loop_would(items):
    check_strings(items)
    data, crc = Forge(order=">").strings(items)
    assert strings.decode(as_array(data), len(items), crc, True).tolist() == items


def test_strings_in_several_batches():
    check_strings([b"%d" % n for n in range(40_000)])


def test_strings_too_long_for_one_batch():
    check_strings([b"a", b"xy" * (9 << 20), b"", b"z" * (1 << 20), b"b"])


def test_a_length_past_four_gibibytes_counts_as_eight_bytes():
    lengths = [1, 2**32 - 1, 2**32, 5]
    expected = crc32c(struct.pack("<IIQI", *lengths))
    assert strings._lengths_crc(np.array(lengths), "<") == expected


@pytest.mark.parametrize("name", [name for name in forge.NUMBERS if name != "object"])
@given(raw=st.binary(min_size=32, max_size=32))
def test_listed_values_keep_every_bit(name, raw):
    array = as_array(raw) > 127 if name == "bool" else np.frombuffer(raw, name)
    message = wire.Values.FromString(F.listed(array))
    assert same(values.listed_values(message, dtypes.BY_NAME[name]), array)


def test_a_list_need_not_be_packed():
    message = wire.Values.FromString(field(7, -3) + field(7, b"\x01\x02") + field(7, 300))
    assert values.listed_values(message, dtypes.BY_NAME["int16"]).tolist() == [-3, 1, 2, 300]


def test_variants_are_stored_as_a_loop_would():
    inner = F.tensor(forge.UINT8, (2,), field(4, b"\1\2"))
    items = [Variant("kind", b"meta", [np.array([1, 2], "u1")]), Variant("kind", b"meta")]
    data, crc = variants.encode(forge.objects(items))
    assert (data, crc) == F.variants([F.variant([inner]), F.variant([])])
    assert variants.decode(as_array(data), 2, crc).tolist() == items


def inside_a_variant(dtype, shape, listed):
    data, crc = F.variants([F.variant([F.tensor(dtype, shape, listed)])])
    return variants.decode(as_array(data), 1, crc)[0].tensors[0]


def test_a_short_list_inside_a_variant_repeats_its_last_value():
    assert inside_a_variant(forge.UINT8, (4,), field(7, b"\1\2")).tolist() == [1, 2, 2, 2]
    assert inside_a_variant(forge.UINT8, (2,), b"").tolist() == [0, 0]
    assert inside_a_variant(forge.STRING, (2,), b"").tolist() == [b"", b""]


@pytest.mark.parametrize(
    "listed", [field(5, bytes(12)), field(4, bytes(4)), field(4, bytes(9)), field(4, bytes(12))]
)
def test_values_inside_a_variant_must_fit_their_shape(listed):
    with pytest.raises(CorruptError):
        inside_a_variant(forge.FLOAT32, (2,), listed)
