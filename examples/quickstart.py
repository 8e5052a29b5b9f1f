"""Save, merge, list and load a checkpoint on an embedded S3 server. It needs no cloud account."""

import os

import numpy as np

import cloudbundle as cb
import moto_fixtures


def main(bucket):
    embedding = np.random.default_rng(0).normal(size=(1000, 64)).astype(np.float32)

    # Two workers each save half of the embedding, and a tensor of their own.
    top = cb.Slice(embedding[:500], offset=(0, 0), full_shape=embedding.shape)
    bottom = cb.Slice(embedding[500:], offset=(500, 0), full_shape=embedding.shape)
    cb.save(f"{bucket}/parts/0", {"embedding": top, "step": np.int64(900)})
    cb.save(f"{bucket}/parts/1", {"embedding": bottom, "labels": ["cat", "dog"]})

    # The server copies the data; the merged checkpoint appears whole or not at all.
    path = f"{bucket}/run/ckpt-900"
    cb.merge_bundles([f"{bucket}/parts/0", f"{bucket}/parts/1"], path, delete_sources=True)
    print("Merged two parts into", path)

    # Opening reads only the index, and indexing fetches only the rows asked for.
    with cb.open(path) as ckpt:
        for name, tensor in ckpt.items():
            print(f"  {name:<10} {tensor.dtype_name:<8} {list(tensor.shape)}")
        rows = ckpt["embedding"][498:502]
    assert np.array_equal(rows, embedding[498:502])

    # A folder stands for the checkpoint in it.
    loaded = cb.load(f"{bucket}/run")
    assert np.array_equal(loaded["embedding"], embedding)
    assert loaded["step"] == 900
    assert loaded["labels"].tolist() == [b"cat", b"dog"]
    print(f"Loaded {len(loaded)} tensors, with the values that were saved.")


if __name__ == "__main__":
    moto_fixtures.loopback_environment()
    with moto_fixtures.moto_server() as server:
        os.environ.update(server.environ)  # on AWS, your usual credentials take its place
        main(server.new_bucket())
