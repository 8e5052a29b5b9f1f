"""With `chunk_checksums=True`, partial reads are checked, and damage is found to the chunk."""

import numpy as np
import pytest
from crc32c import crc32c
from hypothesis import given
from hypothesis import strategies as st

import cloudbundle as cb
from cloudbundle.env import resolve
from cloudbundle.format.chunks import ChunkSummer
from cloudbundle.format.index import Index
from cloudbundle.testing import FaultEnv
from tests.fuzz import forge
from tests.fuzz.forge import FLOAT32, Forge, field

CHUNK = 64 * 1024
W = np.arange(512 * 256, dtype="f4").reshape(512, 256)  # 64 rows to a chunk
DAMAGED_ROW = 200


def damage(store, name="m"):
    """Flip a bit of DAMAGED_ROW in whichever data file has it, and give its offset."""
    row = W[DAMAGED_ROW].tobytes()
    (file,) = [f for f in store.files() if f.startswith(f"{name}.data") and row in store.get(f)]
    data = bytearray(store.get(file))
    offset = data.index(row)
    data[offset] ^= 1
    store.put(file, bytes(data))
    return offset


def assert_partial_reads_are_checked(store, name="m"):
    damage(store, name)
    tensor = cb.open(store.url(name), storage_options=store.options)["w"]
    assert np.array_equal(tensor[:192], W[:192]) and np.array_equal(tensor[256:512], W[256:])
    with pytest.raises(cb.ChecksumError) as caught:
        tensor[DAMAGED_ROW]
    assert caught.value.tensor == "w"


@pytest.fixture
def local(make_store):
    return make_store("local")


def test_damage_fails_only_the_reads_of_its_chunk(store):
    cb.save(store.url("m"), {"w": W}, chunk_checksums=True, storage_options=store.options)
    assert_partial_reads_are_checked(store)


def test_without_them_a_partial_read_is_checked_only_on_request(local):
    cb.save(local.url("m"), {"w": W})
    damage(local)
    assert not np.array_equal(cb.open(local.url("m"))["w"][DAMAGED_ROW], W[DAMAGED_ROW])
    with pytest.raises(cb.ChecksumError):
        cb.open(local.url("m"), verify="always")["w"][0]


@pytest.mark.parametrize(
    ("key", "verify", "size", "requests"),
    [
        (5, "auto", CHUNK, 1),
        (5, "always", CHUNK, 1),
        (5, "never", 1024, 1),
        (slice(63, 65), "auto", 2 * CHUNK, 1),
        ([0, 1, 511], "auto", 2 * CHUNK, 2),
        (..., "auto", W.nbytes, 1),
    ],
)
def test_a_partial_read_fetches_only_its_chunks(local, key, verify, size, requests):
    cb.save(local.url("m"), {"w": W}, chunk_checksums=True)
    calls = []
    env = FaultEnv(resolve(local.url())[0], calls.append)
    assert np.array_equal(cb.open(local.url("m"), verify=verify, env=env)["w"][key], W[key])
    sizes = [call.size for call in calls if call.after and call.operation == "read_into"]
    assert (sum(sizes), len(sizes)) == (size, requests)


def test_they_add_four_bytes_a_chunk_and_leave_the_data_alone(local):
    cb.save(local.url("plain"), {"w": W})
    cb.save(local.url("m"), {"w": W}, chunk_checksums=True)
    assert len(local.get("m.index")) - len(local.get("plain.index")) <= 4 * 8 + 16
    assert local.get("m.data-00000-of-00001") == local.get("plain.data-00000-of-00001")


def test_verify_names_the_chunk(local):
    cb.save(local.url("m"), {"a": np.ones(3, "u1"), "w": W}, chunk_checksums=True)
    start = 3 + (damage(local) - 3) // CHUNK * CHUNK
    report = cb.verify(local.url("m"))
    assert report.damaged == ("w",) and len(report.problems) == 1
    assert f"bytes {start} to {start + CHUNK} " in str(report.problems[0])


def halves():
    return [cb.Slice(W[at:][:256], (at, 0), W.shape) for at in (0, 256)]


def test_they_survive_a_merge(local):
    cb.save(local.url("a"), {"other": np.arange(3)})
    cb.save(local.url("b"), {"w": halves()}, chunk_checksums=True)
    cb.merge_bundles([local.url("a"), local.url("b")], local.url("m"))
    assert_partial_reads_are_checked(local)


def test_they_survive_a_sharded_commit(store):
    path, options = store.url("m"), {"storage_options": store.options}
    run = {"world_size": 2, "run_id": "run", **options}
    for rank, half in enumerate(halves()):
        cb.write_shard(path, {"w": half}, rank=rank, chunk_checksums=True, **run)
    cb.commit_shards(path, **run)
    assert_partial_reads_are_checked(store)


def test_they_survive_a_copy(store):
    cb.save(store.url("a"), {"w": W}, chunk_checksums=True, storage_options=store.options)
    cb.copy(store.url("a"), store.url("m"), storage_options=store.options)
    assert_partial_reads_are_checked(store)


def test_convert_adds_them(local):
    cb.save(local.url("a"), {"w": W})
    cb.convert(local.url("a"), local.url("m"), chunk_checksums=True)
    assert_partial_reads_are_checked(local)


def test_they_cover_a_lazy_tensor_that_arrives_in_blocks(local):
    cb.save(local.url("a"), {"w": np.concatenate([W, -np.ones((2048, 256), "f4")])})
    cb.save(local.url("m"), cb.open(local.url("a")), chunk_checksums=True, memory_budget="1MiB")
    assert_partial_reads_are_checked(local)


def test_tensorflow_restores_them_and_its_merge_keeps_them(local, tf_oracle):
    cb.save(local.url("a"), {"w": halves()}, chunk_checksums=True)
    tf_oracle.save(local.url("b"), {"other": np.arange(3)})
    tf_oracle.merge([local.url("a"), local.url("b")], local.url("m"))
    assert np.array_equal(tf_oracle.load(local.url("m"))["w"], W)
    assert_partial_reads_are_checked(local)


def with_field(local, extra, crc=None):
    data = W.tobytes()
    crc = crc32c(data) if crc is None else crc
    entry = Forge().entry(FLOAT32, W.shape, size=len(data), crc=crc, extra=extra)
    for name, content in Forge().raw_bundle({b"w": entry}, data).items():
        local.put(name, content)
    return local.url("m")


@pytest.mark.parametrize(
    "extra",
    [
        Forge().chunks(bytes(W.nbytes), CHUNK, version=2),
        Forge().chunks(bytes(W.nbytes - CHUNK), CHUNK),
        Forge().chunks(bytes(W.nbytes), CHUNK + 1),
        Forge().chunks(bytes(W.nbytes), 512),
        Forge().chunks(bytes(W.nbytes), 2**40),
        field(1000, b"\xff from another tool"),
        field(1000, 5),
    ],
    ids=["version", "count", "mid-element", "tiny", "huge", "other bytes", "other type"],
)
def test_a_field_that_is_not_understood_is_kept_but_not_used(local, extra):
    path = with_field(local, extra)
    assert np.array_equal(cb.open(path)["w"][3], W[3]) and cb.verify(path).ok
    cb.merge_bundles([path], local.url("merged"))
    assert Index(local.get("merged.index")).find(b"w").extra == extra
    damage(local)
    with pytest.raises(cb.ChecksumError):
        cb.open(path, verify="always")["w"][3]


def test_verify_does_not_take_the_chunks_word_for_the_whole(local):
    path = with_field(local, Forge().chunks(W.tobytes(), CHUNK), crc=1)
    assert cb.verify(path).damaged == ("w",)


def test_verify_reports_chunk_checksums_that_would_fail_a_partial_read(local):
    path = with_field(local, Forge().chunks(bytes(W.nbytes), CHUNK))
    with pytest.raises(cb.ChecksumError):
        cb.open(path)["w"][3]
    assert not cb.verify(path).ok


AXIS = st.builds(slice, st.integers(0, 12), st.integers(0, 40), st.sampled_from([1, 2, 7]))


@given(key=st.tuples(AXIS, AXIS, AXIS), at=st.integers(0, 13 * 17 * 19 - 1), big=st.booleans())
def test_no_selection_gives_a_damaged_value(tmp_path, key, at, big):
    array = np.arange(13 * 17 * 19, dtype="f8").reshape(13, 17, 19)
    files = Forge(chunk_size=1024, order="<>"[big]).bundle({b"w": array})
    assert np.array_equal(cb.open(forge.write(tmp_path, files))["w"][key], array[key])
    data = bytearray(files["m.data-00000-of-00001"])
    data[8 * at] ^= 1
    tensor = cb.open(forge.write(tmp_path, {**files, "m.data-00000-of-00001": data}))["w"]
    try:
        assert np.array_equal(tensor[key], array[key])
    except cb.ChecksumError:
        assert array[key].size


@given(
    st.lists(st.sampled_from([1, 1000, CHUNK - 1, CHUNK, 2 * CHUNK + 5]), min_size=1, max_size=4)
)
def test_the_checksums_do_not_depend_on_how_the_bytes_arrive(sizes):
    data = W.tobytes() * 2
    summer, position = ChunkSummer(sum(sizes)), 0
    for size in sizes:
        summer.update(memoryview(data)[position:][:size])
        position += size
    assert summer.field() == Forge().chunks(data[:position], CHUNK)


@pytest.mark.parametrize(("total", "size"), [(2**27, CHUNK), (2**28, 2 * CHUNK), (2**40, 2**20)])
def test_larger_tensors_get_larger_chunks(total, size):
    assert field(1, 1) + field(2, size) in ChunkSummer(total).field()
