"""What a script can see of `tf`, as plain values. TensorFlow's process runs this file too."""

import hashlib

import numpy as np


def outcome(function, *arguments):
    try:
        return "value", function(*arguments)
    except Exception as error:
        return "error", [kind.__name__ for kind in type(error).__mro__]


def value(found):
    if not isinstance(found, np.ndarray | np.generic):
        return type(found).__name__, found
    content = repr(found.tolist()).encode() if found.dtype == object else found.tobytes()
    flags = found.flags.writeable, found.flags.c_contiguous
    digest = hashlib.sha256(content).hexdigest()
    return type(found).__name__, str(found.dtype), found.shape, flags, digest


def checkpoint(tf, path):
    reader = tf.compat.v1.train.NewCheckpointReader(path)
    seen = {
        "list": outcome(lambda: repr(tf.train.list_variables(path))),
        "shapes": outcome(reader.get_variable_to_shape_map),
        "dtypes": outcome(lambda: repr(sorted(reader.get_variable_to_dtype_map().items()))),
        "debug": outcome(lambda: sorted(reader.debug_string().split(b"\n"))),
        "exists": outcome(tf.compat.v1.train.checkpoint_exists, path),
    }
    names = sorted(seen["shapes"][1]) if seen["shapes"][0] == "value" else []
    for name in [*names[:40], "no such name"]:
        seen["has", name] = outcome(reader.has_tensor, name)
        seen["get", name] = outcome(lambda n: value(reader.get_tensor(n)), name)
    for name in names[:3]:
        seen["load", name] = outcome(lambda n: value(tf.train.load_variable(path, n + ":0")), name)
    try:
        reader.get_tensor("no such name")
    except tf.errors.NotFoundError as error:
        seen["missing"] = "value", (error.error_code, error.message)
    return seen


def folder(tf, path, filename=None):
    def state():
        found = tf.train.get_checkpoint_state(path, filename)
        return found and [(field.name, repr(one)) for field, one in found.ListFields()]

    return {
        "state": outcome(state),
        "latest": outcome(tf.train.latest_checkpoint, path, filename),
        "iterator": outcome(lambda: list(tf.train.checkpoints_iterator(path, timeout=0))),
        **reading(tf, path),
    }


def reading(tf, path):
    return {
        "exists": outcome(tf.compat.v1.train.checkpoint_exists, path),
        "reader": outcome(lambda: bool(tf.compat.v1.train.NewCheckpointReader(path))),
        "list": outcome(tf.train.list_variables, path),
        "load": outcome(lambda: value(tf.train.load_variable(path, "w"))),
    }


def dtype(tf, name):
    kind = tf.as_dtype(name)
    facts = "name size as_datatype_enum as_numpy_dtype base_dtype real_dtype is_floating is_bool"
    facts += " is_integer is_complex is_quantized is_unsigned is_numpy_compatible"
    seen = {fact: outcome(lambda f: repr(getattr(kind, f)), fact) for fact in facts.split()}
    others = [name, "half", "float", 1, None, float, int, bool, object, np.int32, np.dtype("f8")]
    seen["equal"] = outcome(lambda: [(kind == other, kind != other) for other in others])
    seen["numpy"] = outcome(lambda: kind == kind.as_numpy_dtype)
    seen["text"] = outcome(lambda: (str(kind), repr(kind), hash(kind)))
    return seen


def error_classes(tf):
    names = {name for name in dir(tf.errors) if name.endswith("Error") and name[0] != "_"}
    classes = {name: getattr(tf.errors, name) for name in names}
    made = {n: c(None, None, "text") for n, c in classes.items() if not n.startswith("Op")}
    seen = {n: (e.error_code, e.message, isinstance(e, tf.errors.OpError)) for n, e in made.items()}
    codes = {name: getattr(tf.errors, name) for name in dir(tf.errors) if name.isupper()}
    return {name: ("value", fact) for name, fact in (seen | codes).items()}
