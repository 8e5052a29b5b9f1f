"""Real TensorFlow reads what we write and the other way round, and the bytes are the same."""

import random

import numpy as np
import pytest

import cloudbundle as cb
from cloudbundle import dtypes
from cloudbundle.env.local import LocalEnv
from cloudbundle.testing import FaultEnv
from tests.support.oracle import OracleError
from tests.support.samples import (
    NAMES,
    UNJOINABLE,
    assert_same,
    files_in,
    key_of,
    random_boxes,
    random_key,
    sample,
    slices_of,
    spec_of,
)

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings(UNJOINABLE)]


@pytest.fixture(scope="module")
def kinds(tf_oracle):
    """The dtypes that this TensorFlow has."""
    code = (
        "result = [n for n in names if hasattr(tf.dtypes, n) or hasattr(tf.dtypes.experimental, n)]"
    )
    found = tf_oracle.run(code, names=NAMES)
    assert len(found) > 20
    return found


@pytest.fixture
def ours(tmp_path):
    return tmp_path / "ours/ckpt"


@pytest.fixture
def theirs(tmp_path):
    (tmp_path / "theirs").mkdir()
    return tmp_path / "theirs/ckpt"


def many_names():
    rng = random.Random(0)
    names = [f"{rng.getrandbits(40):x}/" + "k" * rng.randrange(400) for _ in range(3000)]
    return {name: np.int32(n) for n, name in enumerate([*names, "5" + "long" * 140_000])}


def many_strings():
    lengths = [0, 1, 127, 128, 255, 256, 16_383, 16_384, 2_100_000]
    return {
        "lengths": np.array([b"\0" * n for n in lengths], object),
        "many": sample("string", (200, 100)),
    }


CONTENTS = {
    "every dtype": lambda kinds: {
        f"{kind} {shape}": sample(kind, shape) for kind in kinds for shape in [(3, 4), (), (2, 0)]
    },
    "several index blocks": lambda _: many_names(),
    "strings": lambda _: many_strings(),
    "large": lambda _: {"z": sample("float32", (3, 1_000_003)), "a": sample("bool")},
}


@pytest.mark.parametrize("contents", CONTENTS)
def test_both_write_the_same_bytes(tf_oracle, kinds, ours, theirs, contents):
    tensors = CONTENTS[contents](kinds)
    cb.save(ours, tensors)
    tf_oracle.save(theirs, tensors)
    assert files_in(ours.parent) == files_in(theirs.parent)
    assert_same(cb.load(theirs), tensors)
    for name in list(tensors)[:90]:
        kind = dtypes.from_numpy(tensors[name].dtype).name
        assert_same(tf_oracle.restore(ours, name, kind), tensors[name])


def test_sliced_bundles_are_the_same_bytes_too(tf_oracle, kinds, ours, theirs):
    rng = random.Random(0)
    arrays = {kind: sample(kind, (70, 3, 2)) for kind in kinds}
    arrays |= {"far": sample("int8", (1_100_000,)), "nul\0inside": sample("int8", (4, 4))}
    boxes = {name: random_boxes(rng, array.shape, 6) for name, array in arrays.items()}
    boxes["int64"] = random_boxes(rng, (70, 3, 2), 0)
    cb.save(ours, {name: slices_of(array, boxes[name]) for name, array in arrays.items()})
    items = [
        (name, array[key_of(*box)], spec_of(array.shape, *box))
        for name, array in arrays.items()
        for box in boxes[name]
    ]
    tf_oracle.save(theirs, items)
    assert files_in(ours.parent) == files_in(theirs.parent)
    assert_same(cb.load(theirs), arrays)
    for name, array in arrays.items():
        dtype, box = dtypes.from_numpy(array.dtype), boxes[name][0]
        part = tf_oracle.restore(ours, name, dtype.name, spec_of(array.shape, *box))
        assert_same(part, array[key_of(*box)])
        if not dtype.joins_in_tensorflow:  # or our warning would be needless
            with pytest.raises(OracleError):
                tf_oracle.restore(ours, name, dtype.name)
        elif "int4" not in name:  # older releases cannot join those
            assert_same(tf_oracle.restore(ours, name, dtype.name), array)


@pytest.mark.parametrize(
    "options", [{"alignment": 64}, {"max_shard_size": 100}, {"chunk_checksums": True}], ids=str
)
def test_tensorflow_reads_what_our_options_write(tf_oracle, ours, options):
    tensors = {"a": sample("int8", (200_001,)), "b": sample("string"), "c": sample("float32", (0,))}
    for _ in range(2):
        with cb.BundleWriter(ours, overwrite=True, **options) as writer:
            for name, array in tensors.items():
                writer.add(name, array)
        assert_same(tf_oracle.load(ours), tensors)


def test_tensorflow_reads_a_checkpoint_overwritten_in_a_bucket(tf_oracle, cloud_store, tmp_path):
    for step in range(2):
        tensors = {"step": np.int64(step)}
        cb.save(
            cloud_store.url("ckpt"), tensors, overwrite=True, storage_options=cloud_store.options
        )
    for name in cloud_store.files():
        (tmp_path / name).write_bytes(cloud_store.get(name))
    assert_same(tf_oracle.load(tmp_path / "ckpt"), tensors)


SPECS = [
    *("", "6 2 -:-", "6 2 0,3:-", "6 2 5,1:1,1", "6 2 0,6:0,2", "6 2 :0,,3::-:", "6 2 00,3:-"),
    *("6 2 0,0:-", "6 2 4,3:-", "6 2 -1,2:-", "6 2 0,3", "6 2 -:-:-", "6 3 -:-", "12 -", "6 2"),
    *("6 2 a,b:-", "6 2 0:-", "6 2 0,1,2:-", "6  2 -:-", " 6 2 -:-", "6 2 -:- ", "-"),
]


def test_spec_strings_mean_what_they_mean_to_restore_v2(tf_oracle, ours):
    cb.save(ours, {"w": sample("float32", (6, 2))})
    for spec in SPECS:
        try:
            wanted = tf_oracle.restore(ours, "w", "float32", spec)
        except OracleError:
            with pytest.raises(cb.MismatchError):
                cb.restore_tensors(ours, ["w"], [spec])
        else:
            assert_same(cb.restore_tensors(ours, ["w"], [spec])[0], wanted)


def test_an_iterator_resumes_from_a_checkpoint_that_we_saved_again(tf_oracle, ours, theirs):
    start = "it = iter(tf.data.Dataset.range(50).shuffle(8, seed=1))\n"
    start += "state = tf.train.Checkpoint(it=it)\n"
    rest = "result = [int(n) for n in it]"
    wanted = tf_oracle.run(start + "next(it)\nstate.write(path)\n" + rest, path=theirs)
    cb.save(ours, cb.load(theirs))
    assert len(wanted) == 49
    assert tf_oracle.run(start + "state.read(path).assert_consumed()\n" + rest, path=ours) == wanted


def save_v1(tf_oracle, path, items):
    code = """
        names, data, specs = zip(*items)
        tensors = [to_tensor(array) for array in data]
        tf.raw_ops.SaveSlices(
            filename=path, tensor_names=names, shapes_and_slices=specs, data=tensors
        )
    """
    tf_oracle.run(code, path=path, items=items)


def test_any_index_of_sliced_v1_shards_equals_numpys_answer(tf_oracle, theirs):
    rng, shards = random.Random(0), [[], [], []]
    kinds = ["int8", "uint16", "int64", "bool", "qint8", "string"]
    arrays = {kind: sample(kind, (9, 8)) for kind in kinds}
    arrays |= {k: np.arange(72).reshape(9, 8).astype(k) / 3 for k in ("float16", "complex64")}
    for name, array in arrays.items():
        for box in random_boxes(rng, array.shape, 5):
            rng.choice(shards).append((name, array[key_of(*box)], spec_of(array.shape, *box)))
    for number, items in enumerate(shards):
        save_v1(tf_oracle, f"{theirs}-0000{number}-of-00003", items)
    assert_same(cb.load(theirs), arrays)
    for name, array in arrays.items():
        tensor = cb.open(theirs, preferred_shard=rng.randrange(3))[name]
        for key in (random_key(rng, array.shape) for _ in range(10)):
            assert_same(tensor[key], array[key])


def test_one_v1_tensor_does_not_cost_the_file(tf_oracle, theirs):
    arrays = {f"t{n:02}": np.full(100_000, n, np.float32) for n in range(20)}
    save_v1(tf_oracle, theirs, [(name, array, "") for name, array in arrays.items()])
    calls = []
    assert_same(
        cb.load(theirs, ["t07"], env=FaultEnv(LocalEnv(), calls.append))["t07"], arrays["t07"]
    )
    assert 400_000 < sum(call.size for call in calls if call.after) < theirs.stat().st_size / 8


def test_it_imports_beside_tensorflow(tf_oracle, ours):
    code = """
        import sys, tensorflow as tf, cloudbundle as cb
        v, s, q = tf.Variable([1.5]), tf.constant(["a\\0"]), tf.constant([3], tf.qint8)
        cb.save(sys.argv[1], {"v": v, "s": s, "q": q})
        print(tf.train.load_variable(sys.argv[1], "v"))
    """
    assert tf_oracle.script(code, ours).strip() == "[1.5]"
    wanted = {
        "v": np.float32([1.5]),
        "s": np.array([b"a\0"], object),
        "q": np.array([(3,)], [("qint8", "i1")]),
    }
    assert_same(cb.load(ours), wanted)
