"""Take distilgpt2 from safetensors to a TensorFlow bundle on S3 and back, bit for bit.

The first run downloads the model, 353 MB, from Hugging Face. The S3 server runs on this machine.
"""

import tempfile
from pathlib import Path

import moto_fixtures

moto_fixtures.loopback_environment()

from huggingface_hub import hf_hub_download  # noqa: E402 (it reads its settings on import)
from safetensors import safe_open  # noqa: E402

import cloudbundle as cb  # noqa: E402

original = hf_hub_download("distilbert/distilgpt2", "model.safetensors")
start = moto_fixtures.minio_server if moto_fixtures.find_minio() else moto_fixtures.moto_server

with start() as server, tempfile.TemporaryDirectory() as folder:
    bundle, s3 = f"{server.new_bucket()}/distilgpt2/ckpt", server.storage_options
    report = cb.convert(original, bundle, max_shard_size="200MB", target_options=s3)
    print(
        f"{report.tensors} tensors, {report.nbytes:,} bytes, in {report.shards} shards at {bundle}"
    )
    assert cb.diff(original, bundle, target_options=s3).equal

    returned = Path(folder, "model.safetensors")
    cb.convert(bundle, returned, source_options=s3)

    # The safetensors library is the judge.
    with safe_open(original, "np") as before, safe_open(returned, "np") as after:
        names = before.keys()
        assert (names, before.metadata()) == (after.keys(), after.metadata())
        for name in names:
            a, b = before.get_tensor(name), after.get_tensor(name)
            assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes()), name
        print(f"All {len(names)} came back bit for bit, with the metadata {after.metadata()}.")
