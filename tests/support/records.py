"""Checkpoints on disk, with what TensorFlow read from them (an expected.json)."""

import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np


def digest(array):
    """SHA-256 of the values in C order: numbers little-endian, strings after an 8-byte length."""
    array = np.asarray(array)
    if array.dtype == object:
        data = b"".join(len(text).to_bytes(8, "little") + text for text in array.flat)
    elif array.dtype.byteorder == ">":
        data = array.byteswap().tobytes()
    else:
        data = array.tobytes()
    return hashlib.sha256(data).hexdigest()


def dtype_name(array):
    """TensorFlow's name for the dtype of an array that is not of variants."""
    dtype = array.dtype
    return "string" if dtype.kind == "O" else dtype.names[0] if dtype.names else dtype.name


@dataclass(frozen=True)
class Record:
    root: Path  # The folder of expected.json.
    path: str  # Under root: a prefix, or a V1 pattern.
    format: str  # "v1" or "v2"
    traits: list
    tensors: dict = field(repr=False)  # name -> {"dtype", "shape", "sha256"}

    @property
    def prefix(self):
        return str(self.root / self.path)

    @property
    def folder(self):
        """The top folder of this checkpoint, with its neighbours and state file."""
        return self.root / self.path.split("/")[0]

    @property
    def digests(self):
        """The digest of each tensor that has one: not variants, nor slices that leave a hole."""
        pairs = ((n, t["sha256"] or t.get("assembled_sha256")) for n, t in self.tensors.items())
        return {name: sha256 for name, sha256 in pairs if sha256}

    def upload(self, store):
        """Copy the folder to a Store and return the checkpoint's URL there."""
        store.upload_tree(self.folder, self.folder.name)
        return store.url(self.path)

    def check(self, arrays):
        """Assert that a mapping holds the right dtype, shape and values for all of `digests`."""
        for name, sha256 in self.digests.items():
            array, tensor = np.asarray(arrays[name]), self.tensors[name]
            found = (dtype_name(array), list(array.shape), digest(array))
            wanted = (tensor["dtype"], tensor["shape"], sha256)
            assert found == wanted, f"{name!r} in {self.path}: {found} is not {wanted}"


def read_records(folder):
    rows = json.loads((folder / "expected.json").read_text(encoding="utf-8"))
    return [Record(folder, r["path"], r["format"], r["traits"], r["tensors"]) for r in rows]
