"""Take just what you need from a checkpoint in a bucket, and see what each read costs."""

from contextlib import contextmanager

import numpy as np

import cloudbundle as cb
import moto_fixtures
from moto_fixtures.proxy import proxy


def main(bucket, counter):
    options = counter.storage_options  # for a public bucket: {"anon": True}
    rng = np.random.default_rng(0)
    embedding = rng.random((50_000, 128), np.float32)
    layers = {f"layer_{n}/kernel": rng.random((128, 128), np.float32) for n in range(4)}
    path = f"{bucket}/run/ckpt-900"
    cb.save(path, {"embedding": embedding, **layers}, chunk_checksums=True, storage_options=options)

    @contextmanager
    def costing(what, at_most):
        counter.clear()
        yield
        print(f"{what:<26}{counter.bytes_down:>12,} bytes")
        assert counter.bytes_down <= at_most

    with costing("open and list", 5_000):
        ckpt = cb.open(path, storage_options=options)
        assert list(ckpt.names(prefix="layer_")) == list(layers)

    with costing("one layer", 70_000):
        assert np.array_equal(ckpt["layer_2/kernel"].read(), layers["layer_2/kernel"])

    # Thanks to chunk_checksums, these parts of a tensor are checked too.
    with costing("1,000 rows", 700_000):
        assert np.array_equal(ckpt["embedding"][1000:2000], embedding[1000:2000])

    with costing("a lookup of three rows", 200_000):
        assert np.array_equal(ckpt["embedding"][[7, 49_000, 312]], embedding[[7, 49_000, 312]])

    with costing("one worker's tenth", 2_800_000):
        mine = np.empty((5_000, 128), np.float32)
        part = cb.Slice(mine, offset=(20_000, 0), full_shape=embedding.shape)
        cb.restore(path, into={"embedding": part}, storage_options=options)
        assert np.array_equal(mine, embedding[20_000:25_000])

    with costing("verify everything", 26_000_000):
        assert cb.verify(path, storage_options=options).ok


if __name__ == "__main__":
    moto_fixtures.loopback_environment()
    with moto_fixtures.moto_server() as server, proxy(server) as counter:
        main(server.new_bucket(), counter)
