"""Writers and readers that check nothing: safetensors, and bare file calls as the limit."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import safetensors.numpy


def save_safetensors(trial, path):
    tensors = trial.tensors
    with trial:
        safetensors.numpy.save_file(tensors, path)
    trial.check(safetensors.numpy.load_file(path))


def load_safetensors(trial, path):
    if not os.path.exists(path):
        safetensors.numpy.save_file(trial.tensors, path)
    with trial:
        found = safetensors.numpy.load_file(path)
    trial.check(found)


def write(trial, path):
    arrays = list(trial.tensors.values())
    with trial, open(path, "wb", buffering=1 << 20) as file:
        file.writelines(arrays)
    assert os.path.getsize(path) == sum(array.nbytes for array in arrays)


def read(trial, path):
    """The whole data file into one array, on a thread for each core."""
    with trial, open(path, "rb") as file, ThreadPoolExecutor(os.cpu_count()) as pool:
        data, step = np.empty(os.path.getsize(path), np.uint8), 2 << 20
        offsets = range(0, len(data), step)
        list(pool.map(lambda at: os.preadv(file.fileno(), [data[at : at + step]], at), offsets))
    stream = data.view(np.float32)
    for array in trial.tensors.values():
        assert np.array_equal(stream[: array.size], array.ravel())
        stream = stream[array.size :]
