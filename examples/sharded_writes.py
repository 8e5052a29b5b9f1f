"""Four processes save one checkpoint on an embedded S3 server, and three read it back."""

import multiprocessing
import uuid
from functools import partial

import numpy as np

import cloudbundle as cb
import moto_fixtures

SHAPE = (1200, 64)
WRITERS, READERS = 4, 3


def share(rank, world_size):
    """This rank's rows of the embedding. Each element holds the number of its row."""
    rows = np.array_split(np.arange(SHAPE[0]), world_size)[rank]
    values = np.repeat(rows[:, None], SHAPE[1], axis=1).astype(np.float32)
    return cb.Slice(values, offset=(rows[0], 0), full_shape=SHAPE)


def write(path, options, run_id, rank):
    return cb.write_shard(
        path,
        {"embedding": share(rank, WRITERS), "step": np.int64(900)},
        rank=rank,
        world_size=WRITERS,
        run_id=run_id,
        replicated=["step"],  # every rank has it, and one stores it
        storage_options=options,
    )


def read(path, options, rank):
    expected = share(rank, READERS)
    rows = np.empty_like(expected.array)
    into = {"embedding": cb.Slice(rows, offset=expected.offset, full_shape=SHAPE)}
    cb.restore(path, into=into, storage_options=options)
    return np.array_equal(rows, expected.array)


def main(path, options):
    with multiprocessing.get_context("spawn").Pool(WRITERS) as pool:
        worker = partial(write, path, options, uuid.uuid4().hex)
        receipts = pool.map(worker, range(WRITERS))
        receipts[2] = pool.apply(worker, [2])  # a retry does no harm
        assert not cb.exists(path, storage_options=options)

        # With no way to pass receipts back, give run_id= and world_size= instead.
        cb.commit_shards(path, receipts, storage_options=options)
        print(f"Committed the shards of {WRITERS} workers as {path}")

        assert all(pool.map(partial(read, path, options), range(READERS)))
        assert cb.load(path, ["step"], storage_options=options) == {"step": 900}
        print(f"{READERS} readers each restored their own rows.")


if __name__ == "__main__":
    moto_fixtures.loopback_environment()
    with moto_fixtures.moto_server() as server:
        main(f"{server.new_bucket()}/run/ckpt-900", server.storage_options)
