"""TensorFlow, through its raw operations, which are its fastest way in and out."""

import os

import tensorflow as tf

from benchmarks.workloads import EMBEDDING, ROWS

if "S3_ENDPOINT" in os.environ:
    import tensorflow_io  # noqa: F401 (it registers s3://)


def version(trial):
    trial.figures["version"] = tf.__version__


def save(trial, path):
    names = list(trial.tensors)
    # Numbers are TensorFlow's own tensors before the clock starts; strings come from NumPy.
    arrays = [a if a.dtype == object else tf.constant(a) for a in trial.tensors.values()]
    with trial:
        tf.raw_ops.SaveV2(
            prefix=path, tensor_names=names, shape_and_slices=[""] * len(names), tensors=arrays
        )


def restore(trial, path):
    names = list(trial.tensors)
    dtypes = [tf.as_dtype(array.dtype) for array in trial.tensors.values()]
    with trial:
        found = tf.raw_ops.RestoreV2(
            prefix=path, tensor_names=names, shape_and_slices=[""] * len(names), dtypes=dtypes
        )
        if dtypes == [tf.string]:  # numbers become NumPy arrays without a copy
            found = [tensor.numpy() for tensor in found]
    trial.check(dict(zip(names, found, strict=True)))


def load_checkpoint(trial, path):
    with trial:
        reader = tf.train.load_checkpoint(path)
        found = {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}
    trial.check(found)


def rows(trial, path):
    height, width = trial.tensors[EMBEDDING].shape
    spec = f"{height} {width} {ROWS.start},{ROWS.stop - ROWS.start}:-"
    with trial:
        (found,) = tf.raw_ops.RestoreV2(
            prefix=path, tensor_names=[EMBEDDING], shape_and_slices=[spec], dtypes=[tf.float32]
        )
    trial.check_rows(found)


def shapes(trial, path):
    with trial:
        found = tf.train.load_checkpoint(path).get_variable_to_shape_map()
    trial.check_shapes(found)


def merge(trial, path):
    parts = [f"{path}_temp/part-{rank}" for rank in range(4)]
    with trial:
        tf.raw_ops.MergeV2Checkpoints(checkpoint_prefixes=parts, destination_prefix=path)
