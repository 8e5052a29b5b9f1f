"""Write the bundles that pin cloudbundle's own fields: python tests/golden_own/make.py

The files that are here must stay readable for ever. For a new version of a field, add a bundle.
"""

import tempfile
from pathlib import Path

import numpy as np
import safetensors.numpy

import cloudbundle as cb

ROOT = Path(__file__).parent
RUN_ID = "golden-run"
CHUNKED = {
    # One full chunk and a short one. The period is prime, so that no two rows are alike.
    "table": (np.arange(65 * 256) % 251).astype("f4").reshape(65, 256),
    "empty": np.zeros((0, 2), "f4"),
    "step": np.array(7),
    "words": np.array([b"one", b"two"], object),
}
SHARDED = {"bias": np.array([1, 2], "i4"), "w": np.arange(8, dtype="f4").reshape(4, 2)}
METADATA = {"format": "pt"}


def make(root):
    cb.save(root / "chunked" / "model", CHUNKED, chunk_checksums=True)
    path, receipts = root / "sharded" / "model", []
    for rank in range(2):
        rows = cb.Slice(SHARDED["w"][2 * rank :][:2], (2 * rank, 0), (4, 2))
        tensors = {"w": rows, "bias": SHARDED["bias"]} if rank else {"w": rows}
        receipts.append(cb.write_shard(path, tensors, rank=rank, world_size=2, run_id=RUN_ID))
    cb.commit_shards(path, receipts)
    with tempfile.TemporaryDirectory() as folder:
        safetensors.numpy.save_file(SHARDED, f"{folder}/model.safetensors", METADATA)
        cb.convert(f"{folder}/model.safetensors", root / "metadata" / "model")


if __name__ == "__main__":
    make(ROOT)
