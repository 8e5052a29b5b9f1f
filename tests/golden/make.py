"""`python -m tests.golden.make` rewrites tests/golden/tensorflow. It needs TensorFlow and pytest.

TensorFlow writes every checkpoint, and expected.json holds what it reads back.
"""

import json
import os
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import tensorflow as tf

from tests.support.records import digest
from tests.support.tf_worker import restore, save, to_tensor

FOLDER = Path(__file__).resolve().parent / "tensorflow"
INTEGERS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
FLOATS = ["float16", "float32", "float64", "bfloat16", "complex64", "complex128"]
QUANTIZED = ["qint8", "quint8", "qint16", "quint16", "qint32"]
NARROW = [
    *("float8_e5m2", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e4m3b11fnuz", "float8_e5m2fnuz"),
    *("float4_e2m1fn", "int4", "uint4", "int2", "uint2"),
]
NOT_IN_V1 = {"uint32", "uint64", "bfloat16", "qint16", "quint16"}

records = []


def sample(name, shape=(3, 4)):
    """Varied values of a dtype, which span the range of an integer type."""
    count = int(np.prod(shape))
    if name == "string":
        return np.array([b"ab\0" * n for n in range(count)], object).reshape(shape)
    dtype = np.dtype(tf.as_dtype(name).as_numpy_dtype)
    if name in QUANTIZED:
        return sample(dtype[0].name, shape).view(dtype)
    if name == "bool":
        values = np.arange(count) % 3 == 0
    elif "int" in name:
        low, high = int(ml_dtypes.iinfo(dtype).min), int(ml_dtypes.iinfo(dtype).max)
        values = [low + (high - low) * n // max(count - 1, 1) for n in range(count)]
    else:
        values = (np.arange(count) - 5) * (0.75 - 0.5j if "complex" in name else 0.75)
    return np.array(values, dtype).reshape(shape)


def cut(name, whole, *extents):
    """A SaveV2 item for part of `whole`. An extent is (start, length), or None for all."""
    index = tuple(slice(e[0], e[0] + e[1]) if e else slice(None) for e in extents)
    spec = ":".join(f"{e[0]},{e[1]}" if e else "-" for e in extents)
    return name, whole[index], " ".join([*map(str, whole.shape), spec])


def describe(path, traits, *, version="v2", assembled=None, holes=()):
    """Record a checkpoint. `assembled` gives the tensors whose slices TensorFlow cannot join."""
    reader = tf.train.load_checkpoint(path)
    shapes, tensors = reader.get_variable_to_shape_map(), {}
    for name, dtype in sorted(reader.get_variable_to_dtype_map().items()):
        tensor = tensors[name] = {"dtype": dtype.name, "shape": shapes[name], "sha256": None}
        if name in (assembled or {}):
            tensor["assembled_sha256"] = digest(assembled[name])
        elif dtype != tf.variant and name not in holes:
            tensor["sha256"] = digest(restore(path, name, dtype))
    source = f"make.py with TensorFlow {tf.__version__}"
    records.append(
        {"path": path, "format": version, "source": source, "traits": traits, "tensors": tensors}
    )


def bundle(path, traits, items, **known):
    save(path, items)
    describe(path, traits, **known)


def save_v1(path, items):
    os.makedirs(os.path.dirname(path), exist_ok=True)
    tf.raw_ops.SaveSlices(
        filename=path,
        tensor_names=[item[0] for item in items],
        shapes_and_slices=[item[2] if len(item) > 2 else "" for item in items],
        data=[to_tensor(item[1]) for item in items],
    )


def plain_bundles():
    """Each is saved in name order, so that loading and saving it again gives the same bytes."""
    common = sorted([*INTEGERS, *FLOATS, *QUANTIZED, "bool", "string"])
    bundle("dtypes/ckpt", ["plain", "quantized", "string"], [(n, sample(n)) for n in common])
    bundle("dtypes_narrow/ckpt", ["plain", "narrow"], [(n, sample(n)) for n in sorted(NARROW)])
    texts = [b"", b"\0", b"ends in NUL\0", "naïve 雪".encode(), b"\xff\xfe", b"x" * 300]
    strings = {
        "grid": np.array(texts, object).reshape(2, 3),
        "none": np.empty((0, 2), object),
        "one": b"scalar",
    }
    bundle("strings/ckpt", ["plain", "string"], list(strings.items()))
    edges = {
        "empty": np.zeros(0, "float32"),
        "empty_inside": np.zeros((2, 0, 3), "int64"),
        "flag": np.bool_(True),
        "rank_6": sample("int16", (1, 2, 1, 3, 1, 2)),
        "special": np.array([np.nan, np.inf, -np.inf, -0.0, 1e-45], "float32"),
        "step": np.int64(2**40 + 1),
    }
    bundle("edges/ckpt", ["plain", "scalars", "zero-size"], list(edges.items()))
    names = ["a", "a/", "a/b", "a//b", "../up", "/root", " ", "run[1]*?", "w:0", "two\nlines"]
    names += ["\x1b[31mred", "nul\0inside", "größe/重み/🙂", "long" * 80]
    items = [(name, np.int32(n)) for n, name in enumerate(sorted(names))]
    bundle("names/ckpt", ["plain", "odd names"], items)


def sliced_bundles():
    line, grid = sample("float32", (200,)), sample("int32", (6, 5))
    items = [cut("line", line, extent) for extent in [(70, 130), (0, 3), (3, 67)]]
    items += [cut("rows", grid, extent, None) for extent in [(0, 2), (2, 4)]]
    bundle("slices_1d/ckpt", ["slices"], [*items, ("whole", sample("float64"))])
    tiles = [((0, 4), (0, 2)), ((0, 1), (2, 3)), ((1, 5), (2, 3)), ((4, 2), (0, 2))]
    bundle("slices_2d/ckpt", ["slices", "not a grid"], [cut("tiles", grid, *t) for t in tiles])
    wholes = {name: sample(name) for name in ("float16", "string", "uint32")}
    items = [cut(n, w, None, e) for n, w in wholes.items() for e in [(0, 1), (1, 3)]]
    bundle("slices_unjoinable/ckpt", ["slices", "TF cannot join"], items, assembled=wholes)


def merged_bundles():
    table = sample("float32", (9, 2))
    parts = [f"merge_inputs/part-{rank}" for rank in range(3)]
    for rank, part in enumerate(parts):
        own = (f"layer_{2 - rank}/bias", sample("int16", (rank + 2,)))
        items = [own, cut("table", table, (3 * rank, 3), (0, 2))]
        bundle(part, ["merge input", "slices", "slices leave a hole"], items, holes=["table"])
    shutil.copytree("merge_inputs", "consumed")
    os.mkdir("merged")
    tf.raw_ops.MergeV2Checkpoints(
        checkpoint_prefixes=[part.replace("merge_inputs", "consumed") for part in parts],
        destination_prefix="merged/ckpt",
        delete_old_dirs=True,
    )
    describe("merged/ckpt", ["multi-shard", "slices", "merge of merge_inputs"])


def variant_bundles():
    stack = tf.raw_ops.TensorListFromTensor(tensor=sample("float32"), element_shape=[4])
    items = [("list", stack), ("lists", tf.stack([stack, stack])), ("size", np.int32(3))]
    bundle("variant_list/ckpt", ["variant"], items)
    iterator = iter(tf.data.Dataset.range(50).batch(4))
    next(iterator)
    path = tf.train.Checkpoint(data=iterator, step=tf.Variable(1)).write("variant_iterator/ckpt")
    describe(path, ["variant", "object-based"])


def object_based_bundles():
    model = tf.Module()
    model.kernel = tf.Variable(sample("float32"))
    model.layers = [tf.Variable(sample("bfloat16", (4,))), tf.Variable("label")]
    state = tf.train.Checkpoint(model=model, step=tf.Variable(0, dtype=tf.int64))
    manager = tf.train.CheckpointManager(state, "manager", max_to_keep=2)
    for step in (8, 9, 10):
        state.step.assign(step)
        model.kernel.assign_add(tf.ones_like(model.kernel))
        manager.save(step)
    for path in manager.checkpoints:
        describe(path, ["object-based", "CheckpointManager", "state file"])
    tf.saved_model.save(model, "saved_model")
    describe("saved_model/variables/variables", ["object-based", "SavedModel variables"])


def v1_files():
    names = sorted({*INTEGERS, *FLOATS, *QUANTIZED, "bool", "string"} - NOT_IN_V1)
    items = [(name, sample(name)) for name in names]
    items += [("scalar", np.float32(2.5)), ("empty", np.zeros((0, 2), "int32"))]
    save_v1("v1_single/model.ckpt", items)
    describe("v1_single/model.ckpt", ["single file", "quantized", "string"], version="v1")
    wholes = {name: sample(name) for name in ("float16", "float32", "string")}
    tiles = [((0, 1), None), ((1, 2), (0, 3)), ((1, 2), (3, 1))]
    save_v1("v1_sliced/model.ckpt", [cut(n, w, *t) for n, w in wholes.items() for t in tiles])
    describe("v1_sliced/model.ckpt", ["single file", "slices"], version="v1")
    table = sample("int64", (4, 3))
    for shard in range(2):
        items = [cut("table", table, (2 * shard, 2), None), (f"own_{shard}", np.int32(shard + 7))]
        save_v1(f"v1_sharded/model.ckpt-{shard:05}-of-00002", items)
    describe("v1_sharded/model.ckpt-?????-of-00002", ["sharded", "slices"], version="v1")


def main():
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir()
    os.chdir(FOLDER)  # So that no file holds a path of this machine.
    plain_bundles()
    sliced_bundles()
    merged_bundles()
    variant_bundles()
    object_based_bundles()
    v1_files()
    Path("expected.json").write_text("[\n" + ",\n".join(map(json.dumps, records)) + "\n]\n")


if __name__ == "__main__":
    main()
