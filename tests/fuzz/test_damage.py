"""Every truncation and single-byte change of a small file gives the right values or our error."""

import os
import random

import numpy as np
import pytest

import cloudbundle as cb
from tests.fuzz import forge
from tests.fuzz.forge import Forge
from tests.fuzz.targets import attempt, same

NUMBERS = {b"a": np.arange(6, dtype="f4").reshape(3, 2), b"ab": np.array([-1, 300], "i2")}
WORDS = {b"s": forge.objects([b"one", b"", b"three"])}
GRID = {b"a": [[(0, 1), (0, -1)], [(1, 2), (0, -1)]]}
VARIANT = Forge().variant([Forge().tensor(forge.UINT8, (2,), forge.field(4, b"\1\2"))])
SAFE = {"a": NUMBERS[b"a"]}
SAMPLES = {
    "v2": Forge().bundle(NUMBERS, shards=2),
    "snappy": Forge(snappy=True, rows_per_block=2).bundle(NUMBERS),
    "chunked": Forge(chunk_size=1024).bundle({b"a": NUMBERS[b"a"]}),
    "sliced": Forge().bundle(NUMBERS, GRID),
    "strings": Forge().bundle(WORDS),
    "variants": Forge().bundle({}, variants=[(b"v", (2,), [VARIANT, Forge().variant([])])]),
    "v1": Forge().v1({**NUMBERS, **WORDS}),
    "v1 shards": Forge().v1({b"a": NUMBERS[b"a"]}, GRID, shards=2),
    "safetensors": {"m.safetensors": Forge().safetensors(SAFE)},
    "safetensors shards": {
        "m.safetensors.index.json": Forge().json({"weight_map": {"a": "p.safetensors"}}),
        "p.safetensors": Forge().safetensors(SAFE),
    },
}


def damages(files, masks):
    """(file, position, mask): a mask of 0 cuts the file there, and any other flips those bits."""
    return [(n, at, mask) for n, data in files.items() for at in range(len(data)) for mask in masks]


def check(folder, files, chosen, thorough=True):
    path = forge.write(folder, files)
    truth, refused = cb.load(path), 0
    for name, at, mask in chosen:
        data = files[name]
        changed = data[:at] + (bytes([data[at] ^ mask]) + data[at + 1 :] if mask else b"")
        with open(folder / name, "r+b") as file:
            file.write(changed)
            file.truncate()
            file.flush()
            unchecked = mask and ".safetensors" in name
            try:
                refused += not _read(path, truth, unchecked, thorough)
            except Exception as error:
                raise AssertionError(f"with {name} changed at {at} by {mask}") from error
            file.seek(0)
            file.write(data)
    assert refused, "no damage was noticed"


def _read(path, truth, unchecked, thorough):
    loaded = attempt(cb.load, path)
    if loaded is not None and not unchecked:
        assert list(loaded) == list(truth) and all(same(loaded[n], truth[n]) for n in truth)
    if thorough:
        report = attempt(cb.verify, path)
        assert loaded is not None or not (report and report.ok)
        attempt(cb.load, path, verify="never")
        for name, array in truth.items():
            rows = attempt(lambda name=name: cb.open(path, verify="always")[name][1:2])
            assert unchecked or rows is None or same(rows, array[1:2])
    return loaded is not None


@pytest.mark.parametrize("kind", SAMPLES)
def test_a_sample_of_damage(tmp_path, kind):
    every = damages(SAMPLES[kind], [0, 0, 1, 2, 16, 127, 128, 255])
    check(tmp_path, SAMPLES[kind], random.Random(0).sample(every, 40))


@pytest.mark.slow
@pytest.mark.parametrize("kind", SAMPLES)
def test_every_truncation_and_every_position(tmp_path, kind):
    check(tmp_path, SAMPLES[kind], damages(SAMPLES[kind], [0, 1, 128]))


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("kind", SAMPLES)
def test_every_value_of_a_byte(tmp_path, kind):
    """Only for the bytes that are parsed before a checksum is known, unless asked for all."""
    files = SAMPLES[kind]

    def is_parsed_first(name, at):
        if files[name].endswith(forge.MAGIC):
            return 0 <= at - (len(files[name]) - 48) < 6
        return at < 2

    every = damages(files, range(1, 256))
    if not os.environ.get("CLOUDBUNDLE_EVERY_BYTE"):
        every = [damage for damage in every if is_parsed_first(*damage[:2])]
    check(tmp_path, files, every, thorough=False)
