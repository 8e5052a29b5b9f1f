import pickle

import ml_dtypes
import numpy as np
import pytest

import cloudbundle as cb
from cloudbundle.env import resolve
from cloudbundle.testing import FaultEnv

da = pytest.importorskip("dask.array")
dask = pytest.importorskip("dask")
cbd = pytest.importorskip("cloudbundle.integrations.dask")

GRID = np.arange(60 * 40, dtype=np.float32).reshape(60, 40)


@pytest.mark.filterwarnings("ignore:TensorFlow cannot join")
def test_round_trip(store):
    wanted = {
        "grid": GRID,
        "cube": np.arange(24).reshape(2, 3, 4),
        "half": GRID[0].astype(ml_dtypes.bfloat16),
        "words": np.array([b"a", b"", b"ccc"], object),
        "scalar": np.array(2.5),
        "empty": GRID[:0],
    }
    chunks = {"grid": ((7, 0, 53), 9), "cube": 2, "words": 2}
    arrays = {name: da.from_array(value, chunks.get(name, -1)) for name, value in wanted.items()}
    path, options = store.url("ckpt"), {"storage_options": store.options}
    cbd.save(path, {**arrays, "step": 7}, max_shard_size=6000, **options)
    opened = cbd.open(path, **options)
    assert opened["grid"].chunks == ((7, 53), (9, 9, 9, 9, 4))
    for found in (cb.load(path, **options), dask.compute(pickle.loads(pickle.dumps(opened)))[0]):
        assert found.pop("step") == 7 and found.keys() == wanted.keys()
        for name, value in wanted.items():
            np.testing.assert_array_equal(found[name], value, strict=True)


def test_tiny_chunks_share_a_file_and_tasks_run_once(tmp_path):
    calls = []

    def counted(block):
        calls.append(block.shape)
        return block

    base = da.from_array(GRID, 5).map_blocks(counted, meta=GRID[:0, :0])
    cbd.save(tmp_path / "ckpt", {"a": base + 1, "b": base * 2})
    assert len(calls) == base.npartitions == len(cb.open(tmp_path / "ckpt")["a"].slices)
    assert len(list(tmp_path.iterdir())) == 2
    np.testing.assert_array_equal(cb.load(tmp_path / "ckpt")["b"], GRID * 2)


def test_refusals_come_before_any_work(tmp_path):
    never = da.ones(4, chunks=2).map_blocks(lambda block: 1 / 0, meta=np.ones(0))
    cbd.save(tmp_path / "ckpt", {})
    with pytest.raises(cb.AlreadyExistsError):
        cbd.save(tmp_path / "ckpt", {"a": never})
    with pytest.raises(cb.InvalidArgumentError, match="compute_chunk_sizes"):
        cbd.save(tmp_path / "new", {"a": never[never > 0]})
    with pytest.raises(cb.UnsupportedError, match="'a'"):
        cbd.save(tmp_path / "new", {"a": never.astype("datetime64[s]")})


def test_a_failed_computation_leaves_the_old_checkpoint_alone(tmp_path):
    cbd.save(tmp_path / "ckpt", {"a": da.ones(4)})
    before = sorted(tmp_path.iterdir())
    wrong = da.arange(8, chunks=2).map_blocks(lambda b: b[:1] if 4 in b else b)
    with dask.config.set(scheduler="sync"), pytest.raises(cb.MismatchError, match=r"\[4:6\]"):
        cbd.save(tmp_path / "ckpt", {"a": wrong, "n": 1}, overwrite=True, max_shard_size=16)
    assert sorted(tmp_path.iterdir()) == before


@pytest.mark.parametrize("chunks", [None, (7, 9), (60, 1), -1])
def test_any_chunks_are_checked_for_at_most_twice_the_bytes(tmp_path, chunks):
    cb.save(tmp_path / "ckpt", {"a": GRID})
    calls, data = [], tmp_path / "ckpt.data-00000-of-00001"
    env = FaultEnv(resolve(tmp_path)[0], calls.append)
    with dask.config.set({"array.chunk-size": "1000B"}):
        array = cbd.open(tmp_path / "ckpt", chunks=chunks, env=env)["a"]
    np.testing.assert_array_equal(array.compute(), GRID)
    if chunks is None:
        assert array.chunksize == (6, 40)
        fetched = sum(c.size for c in calls if c.after and c.path.endswith(data.name))
        assert fetched == 2 * GRID.nbytes

    data.write_bytes(b"\1" + data.read_bytes()[1:])
    with pytest.raises(cb.ChecksumError):
        cbd.open(tmp_path / "ckpt", chunks=chunks)["a"][:1, :1].compute()
    assert cbd.open(tmp_path / "ckpt", "a", chunks=chunks, verify="never")["a"][0, 0].compute()


def test_a_tensor_larger_than_the_budget_is_summed_in_blocks(tmp_path):
    from cloudbundle.integrations._chunked import to_dask

    cb.save(tmp_path / "ckpt", {"a": GRID})
    for budget in (200, 2000):
        tensor = cb.open(tmp_path / "ckpt", verify="always", memory_budget=budget)["a"]
        np.testing.assert_array_equal(to_dask(tensor, (7, 9)).compute(), GRID)


def test_a_chunk_garbled_in_transit_is_fetched_again(tmp_path):
    class Garbling(FaultEnv):
        def read_into(self, path, offset, buffers, *, version=None):
            info = super().read_into(path, offset, buffers, version=version)
            if offset == GRID[:10].nbytes and not garbled:
                garbled.append(path)
                memoryview(buffers[0]).cast("B")[0] ^= 1
            return info

    garbled = []
    cb.save(tmp_path / "ckpt", {"a": GRID})
    env = Garbling(resolve(tmp_path)[0], lambda call: None)
    array = cbd.open(tmp_path / "ckpt", chunks=(10, 40), env=env)["a"]
    np.testing.assert_array_equal(array.compute(), GRID)
    assert garbled


def test_chunks_that_do_not_fit_name_the_tensor(tmp_path):
    cb.save(tmp_path / "ckpt", {"a": GRID})
    with pytest.raises(cb.InvalidArgumentError, match="'a'"):
        cbd.open(tmp_path / "ckpt", chunks=(1, 2, 3))
