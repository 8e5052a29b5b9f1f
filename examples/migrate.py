"""Ship a training run from disk to S3, move one checkpoint on to GCS, and catch damage."""

import tempfile
from pathlib import Path

import numpy as np

import cloudbundle as cb
import moto_fixtures


def write_run(folder: Path) -> None:
    """Three checkpoints and a state file with absolute paths, as TensorFlow leaves them."""
    for step in (100, 200, 300):
        weights = np.full((256, 256), step, np.float32)
        cb.save(folder / f"ckpt-{step}", {"step": np.int64(step), "weights": weights})
    newest = (folder / "ckpt-300").as_posix()
    (folder / "checkpoint").write_text(f'model_checkpoint_path: "{newest}"\n')
    (folder / "config.json").write_text('{"learning_rate": 0.001}')


def main(folder: Path, s3: moto_fixtures.Server, gcs: moto_fixtures.Server) -> None:
    write_run(folder)
    run, archive = f"{s3.new_bucket()}/run", f"{gcs.new_bucket()}/best"

    synced = cb.sync(folder, run, latest=2, target_options=s3.storage_options)
    print("Synced:", [one.target for one in synced.checkpoints], "and", synced.copied_files)
    assert synced.ok
    assert cb.load(run, storage_options=s3.storage_options)["step"] == 300

    sides = {"source_options": s3.storage_options, "target_options": gcs.storage_options}
    moved = cb.copy(f"{run}/ckpt-200", archive, move=True, **sides)
    print(f"Moved {moved.nbytes:,} bytes to {moved.target}; verified: {moved.verified}")
    assert cb.load(archive, storage_options=gcs.storage_options)["step"] == 200
    assert not cb.exists(f"{run}/ckpt-200", storage_options=s3.storage_options)

    data = folder / "ckpt-100.data-00000-of-00001"
    data.write_bytes(data.read_bytes()[:-1] + b"?")
    try:
        cb.copy(folder / "ckpt-100", f"{run}/", target_options=s3.storage_options)
    except cb.ChecksumError as error:
        print("Refused:", error)
    assert not cb.exists(f"{run}/ckpt-100", storage_options=s3.storage_options)

    rescued = cb.copy(folder / "ckpt-100", folder / "rescued", salvage=True)
    print(f"Salvaged {rescued.tensors} tensor; lost: {rescued.lost}")
    assert rescued.lost == ("weights",)


if __name__ == "__main__":
    moto_fixtures.loopback_environment()
    with (
        tempfile.TemporaryDirectory() as scratch,
        moto_fixtures.moto_server() as s3_server,
        moto_fixtures.gcs_server() as gcs_server,
    ):
        main(Path(scratch), s3_server, gcs_server)
