"""Ray tasks write the shards of each step to S3, and the driver commits them."""

import os
import uuid

import numpy as np

import cloudbundle as cb
import moto_fixtures
from moto_fixtures.engines import ray_cluster

WORKERS, ROWS, WIDTH = 2, 300, 16


def embedding(step):
    return np.arange(ROWS * WIDTH, dtype=np.float32).reshape(ROWS, WIDTH) + step


def write(path, run_id, rank, step):
    start = rank * ROWS // WORKERS
    rows = embedding(step)[start : start + ROWS // WORKERS]
    tensors = {"embedding": cb.Slice(rows, (start, 0), (ROWS, WIDTH)), "step": step}
    return cb.write_shard(
        path, tensors, rank=rank, world_size=WORKERS, run_id=run_id, replicated=["step"]
    )


def read(path, start, count):
    rows = np.empty((count, WIDTH), np.float32)
    cb.restore(path, {"embedding": cb.Slice(rows, (start, 0), (ROWS, WIDTH))})
    return rows


def main(ray, bucket):
    manager = cb.CheckpointManager(f"{bucket}/run", max_to_keep=2)
    write_task, read_task = ray.remote(write), ray.remote(read)

    # If a worker dies, Ray runs its task again; one attempt of each rank enters the checkpoint.
    for step in (100, 200, 300):
        run_id = uuid.uuid4().hex
        tasks = [write_task.remote(manager.path(step), run_id, r, step) for r in range(WORKERS)]
        print("Committed", manager.commit(step, ray.get(tasks)))
    assert manager.steps() == [200, 300]

    # Readers may split the tensor in any other way.
    parts = ray.get([read_task.remote(manager.latest(), start, 100) for start in (0, 100, 200)])
    assert np.array_equal(np.concatenate(parts), embedding(300))
    print(f"{len(parts)} tasks read back what {WORKERS} had written.")


if __name__ == "__main__":
    moto_fixtures.loopback_environment()
    with moto_fixtures.moto_server() as server:
        os.environ.update(server.environ)  # the workers inherit it
        with ray_cluster(WORKERS) as ray:  # on your own cluster: ray.init()
            main(ray, server.new_bucket())
