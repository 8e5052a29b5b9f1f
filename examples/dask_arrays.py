"""Save Dask arrays to S3 from a cluster of worker processes, and open them again."""

import os

import dask.array as da

import cloudbundle as cb
import moto_fixtures
from cloudbundle.integrations import dask as cbd
from moto_fixtures.engines import dask_cluster


def main(bucket):
    path = f"{bucket}/run/ckpt-1"
    embedding = da.random.default_rng(0).normal(size=(4000, 64), chunks=(250, 64))
    norms = da.sqrt((embedding**2).sum(axis=1))

    # Each chunk becomes a slice. One task writes each data file, with many chunks in it.
    cbd.save(path, {"embedding": embedding, "norms": norms, "step": 1}, max_shard_size="1MiB")
    with cb.open(path) as ckpt:
        slices = [piece for tensor in ckpt.values() for piece in tensor.slices]
    print(f"Saved {len(slices)} slices in {len({piece.shard for piece in slices})} data files.")

    # Only the index is read here. The workers fetch and check the chunks that they need.
    arrays = cbd.open(path)
    assert arrays["embedding"].chunks == embedding.chunks
    assert (arrays["embedding"] == embedding).all().compute()
    print("The longest row has the norm", arrays["norms"].max().compute())


if __name__ == "__main__":
    moto_fixtures.loopback_environment()
    with moto_fixtures.moto_server() as server:
        os.environ.update(server.environ)  # the workers inherit it
        with dask_cluster(workers=2):  # on your own cluster: distributed.Client(address)
            main(server.new_bucket())
