"""The program that runs in TensorFlow's environment, and the messages that it exchanges."""

import io
import os
import pickle
import sys
import traceback

import ml_dtypes
import numpy as np

_QUANTIZED = {"qint8": "i1", "quint8": "u1", "qint16": "i2", "quint16": "u2", "qint32": "i4"}


class _Pickler(pickle.Pickler):
    """NumPy's own pickles do not load in other versions, so arrays travel as plain values."""

    def persistent_id(self, value):
        if isinstance(value, os.PathLike):
            return ("plain", os.fspath(value))
        if type(value).__name__ == "EagerTensor":
            value = to_numpy(value)
        if isinstance(value, np.generic):
            return ("scalar", np.asarray(value))
        if not isinstance(value, np.ndarray):
            return None
        dtype = value.dtype
        if dtype.kind in "OT":
            return ("objects", value.ravel().tolist(), value.shape)
        name = dtype.name if hasattr(ml_dtypes, dtype.name) else dtype.str
        return ("array", value.tobytes(), dtype.descr if dtype.names else name, value.shape)


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, message):
        kind, content, *layout = message
        if kind == "plain":
            return content
        if kind == "scalar":
            return content[()]
        if kind == "objects":
            return np.fromiter(content, object, len(content)).reshape(layout[0])
        dtype, shape = layout
        dtype = getattr(ml_dtypes, dtype, dtype) if isinstance(dtype, str) else dtype
        return np.ndarray(shape, dtype, bytearray(content))


def encode(value):
    buffer = io.BytesIO()
    _Pickler(buffer, protocol=4).dump(value)
    return buffer.getvalue()


def decode(stream):
    return _Unpickler(stream).load()


def to_numpy(tensor):
    """Strings become object arrays of bytes, and quantized types keep their structured dtype."""
    name = tensor.dtype.name
    array = np.asarray(tensor.numpy(), object if name == "string" else None)
    return array.view([(name, _QUANTIZED[name])]) if name in _QUANTIZED else array


def to_tensor(value):
    import tensorflow as tf

    if tf.is_tensor(value):
        return value
    array = np.asarray(value, object if isinstance(value, bytes | str) else None)
    if array.dtype.kind in "OSU":
        return tf.constant(array, tf.string)
    if array.dtype.names:
        return tf.bitcast(array[array.dtype.names[0]], tf.as_dtype(array.dtype.names[0]))
    return tf.constant(array)


def save(prefix, items):
    import tensorflow as tf

    tf.raw_ops.SaveV2(
        prefix=prefix,
        tensor_names=[_key(item[0]) for item in items],
        shape_and_slices=[item[2] if len(item) > 2 else "" for item in items],
        tensors=[to_tensor(item[1]) for item in items],
    )


def restore(prefix, name, dtype, shape_and_slice=""):
    import tensorflow as tf

    (tensor,) = tf.raw_ops.RestoreV2(
        prefix=prefix, tensor_names=[_key(name)], shape_and_slices=[shape_and_slice], dtypes=[dtype]
    )
    return to_numpy(tensor)


def load(prefix):
    import tensorflow as tf

    dtypes = tf.train.load_checkpoint(prefix).get_variable_to_dtype_map()
    return {
        name: restore(prefix, name, dtype)
        for name, dtype in sorted(dtypes.items())
        if dtype != tf.variant
    }


def _key(name):
    return name.encode(errors="surrogateescape") if isinstance(name, str) else name


def main():
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever TensorFlow prints must stay out of the replies.
    import tensorflow as tf

    helpers = {f.__name__: f for f in (load, restore, save, to_numpy, to_tensor)}
    while sys.stdin.buffer.peek():
        try:
            source, variables = decode(sys.stdin.buffer)
            scope = {"tf": tf, "np": np, "ml_dtypes": ml_dtypes, **helpers, **variables}
            exec(source, scope)
            reply = encode((None, scope.get("result")))
        except Exception:
            reply = encode((traceback.format_exc(), None))
        replies.write(reply)
        replies.flush()


if __name__ == "__main__":
    main()
