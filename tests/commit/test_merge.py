"""Merging: TensorFlow's bytes, with checks first and the inputs safe."""

import numpy as np
import pytest

import cloudbundle as cb
from cloudbundle.env import resolve
from cloudbundle.format.entry import Header
from cloudbundle.format.index import Index, build_index
from cloudbundle.testing import FaultEnv
from tests.commit import jobs
from tests.support import golden

TABLE = np.arange(24.0).reshape(6, 4)


def rows(start, stop):
    return cb.Slice(TABLE[start:stop], offset=(start, 0), full_shape=TABLE.shape)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def save_all(folder, parts, **options):
    paths = [folder / f"part-{number}" for number in range(len(parts))]
    for path, part in zip(paths, parts, strict=True):
        cb.save(path, part, **options)
    return paths


def test_the_files_are_those_of_tensorflow(any_store, env):
    any_store.upload_tree(golden.ROOT / "merge_inputs", "in")
    sources = (any_store.url(f"in/part-{rank}") for rank in range(3))
    cb.merge_bundles(sources, any_store.url("ckpt"), delete_sources=True, env=env)
    found = {name: any_store.get(name) for name in any_store.files()}
    assert found == contents(golden.ROOT / "merged")
    assert not any_store.unfinished_uploads()


@pytest.mark.parametrize("seed", range(8))
def test_random_merges_equal_those_of_the_oracle(tmp_path, tf_oracle, seed):
    dice = np.random.default_rng(seed)
    parts = [{} for _ in range(3)]
    for number, name in enumerate(dice.permutation(list("abcdefghi"))):
        parts[number % 3][str(name)] = dice.random(dice.integers(1, 9))
        if number < 3:
            parts[number]["e/table"] = [rows(row, row + 1) for row in (number + 3, number)]
    sources = save_all(tmp_path / "in", parts, max_shard_size=64 if seed % 2 else None)
    cb.merge_bundles(sources, tmp_path / "ours" / "ckpt")
    (tmp_path / "theirs").mkdir()
    tf_oracle.merge(sources, tmp_path / "theirs" / "ckpt")
    assert contents(tmp_path / "ours") == contents(tmp_path / "theirs")


@pytest.fixture
def merged_with_gaps(make_store, tmp_path):
    """The merge of an empty bundle, one whose N exceeds its files, and a plain one."""
    store = make_store("gcs")
    for mark in (1, 2):
        jobs.save(store.url("gaps"), mark, jobs.serial_env(store), overwrite=True)
    empty, plain = save_all(tmp_path, [{}, {"c": TABLE}])
    for name in store.files():
        (tmp_path / name).write_bytes(store.get(name))
    cb.merge_bundles([empty, tmp_path / "gaps", plain], tmp_path / "out" / "ckpt")
    return tmp_path / "out" / "ckpt"


def test_unused_shards_are_left_out(merged_with_gaps):
    files = [f"ckpt.data-0000{shard}-of-00003" for shard in range(3)]
    assert sorted(contents(merged_with_gaps.parent)) == [*files, "ckpt.index"]
    np.testing.assert_equal(cb.load(merged_with_gaps), {**jobs.tensors(2), "c": TABLE})


def test_tensorflow_reads_a_merge_of_unused_shards(merged_with_gaps, tf_oracle):
    np.testing.assert_equal(tf_oracle.load(merged_with_gaps), {**jobs.tensors(2), "c": TABLE})


def test_empty_bundles_merge_to_an_empty_one(tmp_path):
    cb.merge_bundles(save_all(tmp_path, [{}, {}]), tmp_path / "ckpt")
    assert cb.load(tmp_path / "ckpt") == {}


def with_header(**fields):
    def spoil(folder):
        path = folder / "part-1.index"
        path.write_bytes(build_index(Header(1, **fields), Index(path.read_bytes()).entries()))

    return spoil


def data_file(folder):
    return folder / "part-1.data-00000-of-00001"


@pytest.mark.parametrize(
    ("second", "spoil", "error", "message"),
    [
        ({"w": rows(3, 6), "a": 1}, None, cb.MismatchError, "'a'.*part-0 and .*part-1"),
        ({"w": rows(2, 6)}, None, cb.MismatchError, "'w'.*overlap"),
        ({"w": rows(4, 6)}, None, cb.MismatchError, "'w'.*no slice holds"),
        ({"w": TABLE}, None, cb.MismatchError, "'w'.*duplicated"),
        (None, with_header(byte_order="big"), cb.MismatchError, "big-endian"),
        (None, with_header(version=2), cb.MismatchError, "format version"),
        (None, lambda folder: data_file(folder).unlink(), cb.NotFoundError, "missing"),
        (None, lambda folder: data_file(folder).write_bytes(b""), cb.TruncatedError, "0 bytes"),
        (None, lambda folder: cb.delete(folder / "part-1"), cb.CheckpointNotFoundError, "part-1"),
    ],
)
def test_everything_is_checked_before_anything_is_written(tmp_path, second, spoil, error, message):
    sources = save_all(tmp_path, [{"w": rows(0, 3), "a": 1}, second or {"w": rows(3, 6)}])
    if spoil:
        spoil(tmp_path)
    calls = []
    env = FaultEnv(resolve(tmp_path)[0], calls.append)
    with pytest.raises(error, match=message):
        cb.merge_bundles(sources, tmp_path / "ckpt", delete_sources=True, env=env)
    assert not jobs.CHANGES & {call.operation for call in calls}


@pytest.mark.parametrize("sources", [[], iter(()), "ckpt", None])
def test_sources_must_be_a_list(tmp_path, sources):
    with pytest.raises(cb.InvalidArgumentError, match="list of one or more"):
        cb.merge_bundles(sources, tmp_path / "ckpt")


def test_a_merge_with_a_hole_can_be_merged_further(tmp_path):
    *early, late = save_all(tmp_path, [{"w": rows(0, 2)}, {"w": rows(4, 6)}, {"w": rows(2, 4)}])
    cb.merge_bundles(early, tmp_path / "half", allow_incomplete=True)
    cb.merge_bundles([tmp_path / "half", late], tmp_path / "ckpt")
    np.testing.assert_array_equal(cb.load(tmp_path / "ckpt")["w"], TABLE)


def test_local_data_is_linked(tmp_path):
    cb.merge_bundles(save_all(tmp_path, [{"a": 1}, {"b": 2}]), tmp_path / "ckpt")
    assert data_file(tmp_path).samefile(tmp_path / "ckpt.data-00001-of-00002")


def test_data_in_a_bucket_is_copied_by_the_store(cloud_store):
    sources = [cloud_store.url(name) for name in "ab"]
    for source in sources:
        cb.save(source, {source[-1]: np.ones(1 << 15)}, storage_options=cloud_store.options)
    front = cloud_store.proxied()
    cb.merge_bundles(sources, cloud_store.url("ckpt"), storage_options=front.options)
    assert front.proxy.bytes_up + front.proxy.bytes_down < 20_000
    assert cb.verify(cloud_store.url("ckpt"), storage_options=cloud_store.options).ok


def test_data_that_passes_through_is_checked(make_store, tmp_path):
    store, sources = make_store("gcs"), save_all(tmp_path, [{"a": TABLE}, {"b": TABLE}])
    options = {"storage_options": store.options, "delete_sources": True}
    sound = data_file(tmp_path).read_bytes()
    data_file(tmp_path).write_bytes(sound[::-1])
    with pytest.raises(cb.ChecksumError, match="'b'"):
        cb.merge_bundles(sources, store.url("ckpt"), **options)
    assert store.files() == []
    data_file(tmp_path).write_bytes(sound)
    cb.merge_bundles(sources, store.url("ckpt"), **options)
    found = cb.load(store.url("ckpt"), storage_options=store.options)
    np.testing.assert_equal(found, {"a": TABLE, "b": TABLE})
    assert contents(tmp_path) == {}


@pytest.mark.parametrize("alone", [False, True])
def test_a_source_that_is_the_target_is_not_deleted(env, path, alone):
    sources = jobs.merge_inputs(path, 1, env)
    if alone:
        cb.merge_bundles(sources, path, env=env)
        sources = [path]
    target, sources[0] = sources[0], sources[0] + ".index"
    with pytest.raises(cb.AlreadyExistsError):
        cb.merge_bundles(sources, target, delete_sources=True, env=env)
    cb.merge_bundles(sources, target, overwrite=True, delete_sources=True, env=env)
    assert jobs.mark_at(target, env) == 1
    assert len(jobs.names_at(target, env)) == 3


@pytest.mark.parametrize("delete_sources", [False, True])
@pytest.mark.parametrize("in_place", [False, True])
def test_repeating_a_merge_that_used_up_its_inputs(tmp_path, in_place, delete_sources):
    sources = save_all(tmp_path, [{"w": rows(0, 3), "a": 1}, {"w": rows(3, 6)}])
    target = sources[0] if in_place else tmp_path / "ckpt"
    options = {"overwrite": True, "delete_sources": delete_sources}
    cb.merge_bundles(sources, target, **options)
    before = contents(tmp_path)
    if in_place or delete_sources:
        with pytest.raises(cb.AlreadyExistsError, match="committed before"):
            cb.merge_bundles(sources, target, **options)
        assert contents(tmp_path) == before
    else:
        cb.merge_bundles(sources, target, **options)
    np.testing.assert_equal(cb.load(target), {"w": TABLE, "a": 1})


def test_new_inputs_never_pass_for_a_merge_that_was_committed(tmp_path):
    target, options = tmp_path / "ckpt", {"overwrite": True, "delete_sources": True}
    sources = save_all(tmp_path, [{"a": 1}, {"b": 1}])
    cb.merge_bundles(sources, target, **options)
    cb.save(sources[0], {"a": 2})
    with pytest.raises(cb.CheckpointNotFoundError, match="part-1"):
        cb.merge_bundles(sources, target, **options)
    with pytest.raises(cb.MismatchError, match="duplicated"):
        cb.merge_bundles([target, sources[0]], target, **options)


def test_deleting_sources_spares_graphs_and_sources_that_were_saved_again(store):
    env, path = jobs.serial_env(store), store.url("ckpt")
    first, second = jobs.merge_inputs(path, 1, env)
    env.write(first + ".meta", b"graph")

    def save_again(call):
        if call.operation == "lock" and call.path == first and not call.after:
            jobs.save(second, 5, env, overwrite=True)

    cb.merge_bundles([first, second], path, delete_sources=True, env=FaultEnv(env, save_again))
    assert (jobs.mark_at(path, env), jobs.mark_at(second, env)) == (1, 5)
    assert jobs.names_at(first, env) == [".meta"]


def test_a_source_that_is_replaced_during_the_merge_is_noticed(store):
    env, path = jobs.serial_env(store), store.url("ckpt")
    sources = jobs.merge_inputs(path, 1, env)

    def hook(call):
        if call.operation == "stage_copy" and call.path.endswith("1-of-00002") and not call.after:
            cb.save(sources[1], {"b": jobs.tensors(2)["b"]}, overwrite=True, env=env)

    with pytest.raises((cb.ChangedError, cb.NotFoundError)):
        cb.merge_bundles(sources, path, env=FaultEnv(env, hook))
    assert jobs.names_at(path, env) == []


def test_a_shell_pattern_names_each_bundle_once(tmp_path):
    save_all(tmp_path / "parts", [{"a": TABLE}, {"b": TABLE}])
    cb.merge_bundles(sorted(tmp_path.glob("parts/*")), tmp_path / "out", delete_sources=True)
    np.testing.assert_equal(cb.load(tmp_path / "out"), {"a": TABLE, "b": TABLE})
    assert contents(tmp_path / "parts") == {}


@pytest.mark.parametrize("ending", [".index", ".data-00000-of-00001"])
def test_a_file_of_a_checkpoint_is_no_target(tmp_path, ending):
    first, second = save_all(tmp_path, [{"a": TABLE}, {"b": TABLE}])
    before = contents(tmp_path)
    with pytest.raises(cb.InvalidArgumentError, match="prefix such as 'part-1'"):
        cb.merge_bundles([first], f"{second}{ending}", delete_sources=True)
    with pytest.raises(cb.InvalidArgumentError, match="one file of a checkpoint"):
        cb.save(f"{second}{ending}", {"a": TABLE})
    assert contents(tmp_path) == before
