"""Without a process group. tests/engines/torch_ranks.py has what takes several ranks."""

import math

import numpy as np
import pytest

import cloudbundle as cb

torch = pytest.importorskip("torch")
cbt = pytest.importorskip("cloudbundle.integrations.torch")


def training(seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
    return model, torch.optim.Adam(model.parameters(), lr=seed / 10)


def advance(model, optimizer):
    model(torch.arange(6.0).reshape(2, 3))[0].sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def test_a_new_optimizer_resumes_exactly(tmp_path):
    (model, optimizer), (other, fresh) = training(1), training(2)
    advance(model, optimizer)
    cbt.save(tmp_path / "ckpt", {"model": model.state_dict(), "optim": optimizer.state_dict()})
    assert "optim/state/0/exp_avg" in cb.open(tmp_path / "ckpt")
    state = {"model": other.state_dict(), "optim": fresh.state_dict()}
    assert cbt.load(tmp_path / "ckpt", state) is state
    assert hasattr(state["model"], "_metadata")
    fresh.load_state_dict(state["optim"])
    advance(model, optimizer)
    advance(other, fresh)
    torch.testing.assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_plain_values_keep_their_types(tmp_path):
    plain = {
        "numbers": [1, 1.0, True, 2**80, -math.inf, None],
        "text": ("é\udc80", b"\0\xff", ""),
        "keys": {1: [], "1": {}, None: ()},
        "looks like an outline": ["tensor", "half"],
    }
    half = torch.ones(2, dtype=torch.bfloat16)
    cbt.save(tmp_path / "ckpt", {**plain, "half": [half], "array": np.arange(2), "nan": math.nan})
    found = cbt.load(tmp_path / "ckpt")
    torch.testing.assert_close(found.pop("half"), [half])
    assert isinstance(found.pop("array"), np.ndarray) and math.isnan(found.pop("nan"))
    assert repr(found) == repr(plain)


def test_the_state_dict_chooses_what_is_loaded(tmp_path):
    cbt.save(tmp_path / "ckpt", {"a": {"w": torch.ones(2), "v": torch.ones(2), "n": 3}, "b": 4})
    found = cbt.load(tmp_path / "ckpt", {"a": {"w": torch.zeros(2), "n": 0}})
    assert found["a"].pop("w").tolist() == [1, 1] and found == {"a": {"n": 3}}
    weight = torch.zeros(2)
    for lacking in ({"c": 0}, {"c": torch.zeros(1)}):
        with pytest.raises(cb.TensorNotFoundError, match="'c'"):
            cbt.load(tmp_path / "ckpt", {"a": {"w": weight}, **lacking})
    assert not weight.any()


def test_any_checkpoint_loads_by_name(tmp_path):
    cb.save(tmp_path / "ckpt", {"model/w": np.ones(2, np.float32)})
    assert cbt.load(tmp_path / "ckpt", {"model": {"w": torch.zeros(2)}})["model"]["w"].sum() == 2
    assert cbt.load(tmp_path / "ckpt")["model/w"].sum() == 2


@pytest.mark.parametrize("outline", ["{", '["dict", 3]', '["class", "x"]', '["tensor", 1]'])
def test_a_damaged_outline(tmp_path, outline):
    cb.save(tmp_path / "ckpt", {"_STATE_DICT_OUTLINE": outline})
    with pytest.raises(cb.CorruptError, match="outline"):
        cbt.load(tmp_path / "ckpt")


def test_refusals(tmp_path):
    one = torch.ones(1)
    for error, text, state in (
        (cb.MismatchError, "'a/b'", {"a/b": one, "a": {"b": one}}),
        (cb.UnsupportedError, "'a/0'", {"a": [torch.nn.ReLU()]}),
        (cb.UnsupportedError, "'a'", {"a": one.to_sparse()}),
        (cb.InvalidArgumentError, "state_dict", torch.nn.ReLU()),
    ):
        with pytest.raises(error, match=text):
            cbt.save(tmp_path / "ckpt", state)
    assert not list(tmp_path.iterdir())
