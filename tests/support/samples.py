"""Seeded arrays of every dtype, random tilings and indices, and exact comparisons."""

import math

import numpy as np

import cloudbundle as cb
from cloudbundle import dtypes

from . import require

NAMES = [dtype.name for dtype in dtypes.ALL if dtype is not dtypes.VARIANT]
UNJOINABLE = "ignore:TensorFlow cannot join"
_BITS = {"bool": 1, "int4": 4, "uint4": 4, "int2": 2, "uint2": 2, "float4_e2m1fn": 4}


def sample(name, shape=(3, 4), seed=0):
    """Random bit patterns of a dtype, NaN payloads included."""
    rng, count = np.random.default_rng(seed), math.prod(shape)
    if name == "string":
        texts = [rng.bytes(n) for n in rng.choice([0, 1, 5, 130], count)]
        return np.fromiter(texts, object, count).reshape(shape)
    try:
        dtype = dtypes.BY_NAME[name].numpy
    except cb.UnsupportedError:
        require(False, f"needs an ml_dtypes that has {name}")
    raw = rng.integers(0, 1 << _BITS.get(name, 8), count * dtype.itemsize, np.uint8)
    return np.ndarray(shape, dtype, raw)


def assert_same(found, wanted):
    """The same dtype, shape and bits, for two arrays or two dicts of them."""
    __tracebackhide__ = True
    if isinstance(wanted, dict):
        assert sorted(found) == sorted(wanted)
        for name in wanted:
            assert_same(found[name], wanted[name])
        return
    found, wanted = (np.asarray(a, object if type(a) is bytes else None) for a in (found, wanted))
    assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
    if wanted.dtype == object:
        assert found.tolist() == wanted.tolist()
    else:
        assert found.tobytes() == wanted.tobytes()


def random_boxes(rng, shape, cuts):
    """(start, shape) pairs that tile the shape, in no order and in no grid."""
    boxes = [((0,) * len(shape), tuple(shape))]
    for _ in range(cuts if shape else 0):
        at, axis = rng.randrange(len(boxes)), rng.randrange(len(shape))
        start, size = boxes[at]
        if size[axis] > 1:
            cut = rng.randrange(1, size[axis])
            boxes[at] = (start, _with(size, axis, cut))
            boxes.append(
                (_with(start, axis, start[axis] + cut), _with(size, axis, size[axis] - cut))
            )
    rng.shuffle(boxes)
    return boxes


def _with(numbers, axis, value):
    return (*numbers[:axis], value, *numbers[axis + 1 :])


def key_of(start, shape):
    return (*(slice(a, a + n) for a, n in zip(start, shape, strict=True)), ...)


def slices_of(array, boxes):
    return [cb.Slice(array[key_of(*box)], offset=box[0], full_shape=array.shape) for box in boxes]


def spec_of(full_shape, start, shape):
    extents = ":".join(f"{a},{n}" for a, n in zip(start, shape, strict=True))
    return " ".join([*map(str, full_shape), extents])


def random_key(rng, shape):
    """A valid NumPy index with at most one array in it."""
    array_axis = rng.randrange(3 * len(shape) + 1)
    parts = []
    for axis, size in enumerate(shape):
        if axis == array_axis and size:
            rows = [rng.randrange(-size, size) for _ in range(rng.choice([0, 1, 4, 6]))]
            mask = np.array([rng.random() < 0.5 for _ in range(size)])
            parts.append(rng.choice([rows, np.array(rows * 2, np.int32).reshape(2, -1), mask]))
        elif size and rng.random() < 0.25:
            parts.append(rng.choice([int, np.int64])(rng.randrange(-size, size)))
        else:
            ends = [rng.choice([None, None, rng.randint(-size - 2, size + 2)]) for _ in "ab"]
            parts.append(slice(*ends, rng.choice([None, None, 1, 2, 3, -1, -2, size + 5])))
    first = rng.randint(0, len(parts))
    if rng.random() < 0.3:
        parts[first : rng.randint(first, len(parts))] = [...]
    elif rng.random() < 0.3:
        del parts[first:]
    if rng.random() < 0.2:
        parts.insert(rng.randint(0, len(parts)), None)
    return parts[0] if len(parts) == 1 and rng.random() < 0.5 else tuple(parts)


def files_in(folder):
    """The bytes of each file in a local folder, by name."""
    return {path.name: path.read_bytes() for path in folder.iterdir()}
