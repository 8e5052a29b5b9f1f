"""Arrays of PyTorch, JAX and TensorFlow."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import cloudbundle as cb
from cloudbundle import frameworks
from tests.support import golden

GRID = np.arange(-4, 8).reshape(3, 4)
FLOATS = ["float16", "float32", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e5m2fnuz"]


def grid(name):
    return GRID.astype(np.float32).astype(getattr(ml_dtypes, name, name))


def assert_holds(path, expected):
    def described(arrays):
        return {n: (a.dtype, a.shape, golden.digest(a)) for n, a in arrays.items()}

    assert described(cb.load(path)) == described({n: np.asarray(a) for n, a in expected.items()})


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize("name", [*FLOATS, "bool", "int64", "complex64"])
def test_torch_both_ways(torch, tmp_path, name):
    tensor, array = torch.tensor(GRID).to(getattr(torch, name)), grid(name)

    def views(x):
        return {"all": x, "turned": x.T, "strided": x[1:, ::2], "one": x[1, 2], "none": x[:0]}

    cb.save(tmp_path / "ckpt", views(tensor))
    assert_holds(tmp_path / "ckpt", views(array))
    loaded = cb.load(tmp_path / "ckpt", framework="torch")
    for key, view in views(tensor).items():
        assert (loaded[key].dtype, loaded[key].shape) == (view.dtype, view.shape)
        assert loaded[key].tolist() == view.tolist()


def test_torch_views_and_parameters(torch, tmp_path):
    weight = torch.nn.Parameter(torch.tensor(GRID).bfloat16())
    wave = torch.tensor([1 + 2j])
    halves = [cb.Slice(weight[:, at : at + 2], (0, at), (3, 4)) for at in (0, 2)]
    given = {"weight": weight, "computed": weight * 1, "halves": halves}
    lazy = {"conj": wave.conj(), "neg": wave.conj().imag, "wide": torch.ones(1).expand(2, 3)}
    cb.save(tmp_path / "ckpt", given | lazy)
    plain = {"conj": np.complex64([1 - 2j]), "neg": np.float32([-2]), "wide": np.ones((2, 3), "f4")}
    assert_holds(tmp_path / "ckpt", dict.fromkeys(given, grid("bfloat16")) | plain)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_torch_tensors_without_a_stored_form(torch, tmp_path):
    for tensor in (
        torch.eye(2).to_sparse(),
        torch.empty(2, device="meta"),
        torch.empty(2, dtype=torch.complex32),
        torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]),
        torch.nn.parameter.UninitializedParameter(),
    ):
        with pytest.raises(cb.UnsupportedError, match="'odd'"):
            cb.save(tmp_path / "ckpt", {"odd": tensor})
    assert not list(tmp_path.iterdir())


def test_torch_gets_the_memory_that_was_read_into(torch, tmp_path, monkeypatch):
    cb.save(tmp_path / "ckpt", {name: grid(name) for name in FLOATS} | {"text": [b"a"]})
    arrays, read = {}, cb.BundleReader.read

    def remember(*args, **kwargs):
        arrays.update(read(*args, **kwargs))
        return arrays

    monkeypatch.setattr(cb.BundleReader, "read", remember)
    loaded = cb.load(tmp_path / "ckpt", framework="torch")
    assert loaded.pop("text") is arrays.pop("text")
    assert {n: t.data_ptr() for n, t in loaded.items()} == {
        n: a.ctypes.data for n, a in arrays.items()
    }
    assert frameworks.from_torch(loaded["bfloat16"]).ctypes.data == arrays["bfloat16"].ctypes.data


def test_a_missing_torch_is_named(tmp_path, monkeypatch):
    cb.save(tmp_path / "ckpt", {"w": GRID})
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(cb.UnsupportedError, match="needs PyTorch"):
        cb.load(tmp_path / "ckpt", framework="torch")


@pytest.mark.slow
def test_jax(tmp_path):
    pytest.importorskip("jax")
    # In a process of its own, as JAX's threads make a later fork unsafe.
    code = """if True:
        import sys, jax, cloudbundle as cb
        grid = jax.numpy.arange(-4.0, 8).reshape(3, 4)
        arrays = {name: grid.astype(name).T for name in sys.argv[2:]}
        cb.save(sys.argv[1], arrays | {"one": grid[1, 2], "part": cb.Slice(grid, (0, 0), (3, 4))})
        gone = grid + 1
        gone.delete()
        for odd in (jax.random.key(0), gone):
            try:
                cb.save(sys.argv[1] + "-odd", {"odd": odd})
            except cb.UnsupportedError as error:
                print(error.tensor)
    """
    command = [sys.executable, "-c", code, tmp_path / "ckpt", *FLOATS]
    assert subprocess.check_output(command, text=True).split() == ["odd", "odd"]
    rest = {"one": np.float32(2), "part": grid("float32")}
    assert_holds(tmp_path / "ckpt", {name: grid(name).T for name in FLOATS} | rest)


SAVE_FROM_TENSORFLOW = """
import sys
import ml_dtypes, numpy as np
grid = np.arange(-4, 8, dtype=np.float32).reshape(3, 4)
tensors = {n: tf.constant(grid.astype(getattr(ml_dtypes, n, n))) for n in sys.argv[2:]}
tensors |= {
    "variable": tf.Variable(tensors["bfloat16"]),
    "step": tf.Variable(7, dtype=tf.int64),
    "quantized": tf.bitcast(tf.constant([-1, 2], tf.int8), tf.qint8),
    "text": tf.constant(b"end\\0"),
    "texts": tf.Variable([b"", b"a\\0"]),
    "part": cb.Slice(tf.Variable(grid), (0, 0), (3, 4)),
}
cb.save(sys.argv[1], tensors)
assert tf.train.load_variable(sys.argv[1], "step") == cb.load(sys.argv[1])["step"] == 7
assert tf.train.CheckpointManager and cloudbundle.train.list_variables(sys.argv[1])
for odd in (
    tf.sparse.from_dense(grid),
    tf.ragged.constant([[1], [2, 3]]),
    tf.Variable(1).handle,
    tf.raw_ops.OptionalNone(),
):
    try:
        cb.save(sys.argv[1] + "-odd", {"odd": odd})
    except cb.CloudBundleError as error:
        print(error.tensor)
"""
IMPORTS = ["import tensorflow as tf\n", "import cloudbundle as cb, cloudbundle.train\n"]


@pytest.mark.slow
@pytest.mark.parametrize("imports", [IMPORTS, IMPORTS[::-1]], ids=["before", "after"])
def test_tensorflow_in_the_same_process(tf_oracle, tmp_path, imports):
    output = tf_oracle.script("".join(imports) + SAVE_FROM_TENSORFLOW, tmp_path / "ckpt", *FLOATS)
    assert output.split() == ["odd"] * 4
    rest = {
        "variable": grid("bfloat16"),
        "step": np.int64(7),
        "quantized": np.int8([-1, 2]).view([("qint8", "i1")]),
        "text": np.array(b"end\0", object),
        "texts": np.array([b"", b"a\0"], object),
        "part": grid("float32"),
    }
    assert_holds(tmp_path / "ckpt", {name: grid(name) for name in FLOATS} | rest)


def test_nothing_heavy_is_imported(tmp_path):
    code = """if True:
        import sys, cloudbundle as cb, cloudbundle.train, cloudbundle.filesystem
        cb.save(sys.argv[1], {"w": [1.5], "text": "a"})
        cb.load(sys.argv[1])
        kinds = cb.train.load_checkpoint(sys.argv[2]).get_variable_to_dtype_map()
        assert kinds["bfloat16"] == cb.train.bfloat16
        print(*sys.modules)
    """
    arguments = [tmp_path / "ckpt", golden.record("dtypes/ckpt").prefix]
    loaded = subprocess.check_output([sys.executable, "-c", code, *arguments], text=True).split()
    assert "numpy" in loaded
    assert not {"tensorflow", "torch", "jax", "s3fs", "gcsfs", "ml_dtypes"} & set(loaded)


def test_reprs(tmp_path):
    halves = [cb.Slice(GRID[:, at : at + 2], (0, at), (3, 4)) for at in (0, 2)]
    cb.save(tmp_path / "ckpt", {"w": grid("bfloat16"), "halves": halves})
    reader = cb.open(tmp_path / "ckpt")
    assert all(fact in repr(reader) for fact in ("ckpt", "v2", "2 tensors"))
    assert repr(reader["w"]) == "<Tensor 'w': bfloat16 [3, 4]>"
    assert repr(reader["halves"]).endswith("[3, 4] in 2 slices>")
