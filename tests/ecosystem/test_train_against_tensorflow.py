"""The same calls go to TensorFlow and to cloudbundle.train, and must look the same."""

from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import cloudbundle as cb
from cloudbundle import dtypes, train
from tests.ecosystem import observe
from tests.ecosystem.records import readable_here
from tests.support import corpus, golden

OURS = SimpleNamespace(
    train=train,
    compat=SimpleNamespace(v1=SimpleNamespace(train=train)),
    errors=train.errors,
    as_dtype=train.dtypes.as_dtype,
)
W = np.arange(6, dtype=np.float32)


@pytest.fixture
def differences(tf_oracle):
    """Where TensorFlow raises, we must raise its class or a subclass."""

    def compare(function, *arguments):
        theirs = tf_oracle.run(
            """
            import os, runpy
            before = os.getcwd()
            os.chdir(cwd)
            try:
                result = runpy.run_path(file)[function](tf, *arguments)
            finally:
                os.chdir(before)
            """,
            cwd=Path.cwd(),
            file=observe.__file__,
            function=function.__name__,
            arguments=arguments,
        )
        ours = function(OURS, *arguments)
        return {
            key: (seen, ours.get(key))
            for key, seen in theirs.items()
            if seen != ours.get(key)
            and not (seen[0] == ours.get(key, "?")[0] == "error" and seen[1][0] in ours[key][1])
        }

    return compare


@pytest.mark.parametrize("record", golden.params(readable_here) + corpus.params(readable_here))
def test_reading(differences, record):
    found = differences(observe.checkpoint, record.prefix)
    # We also read what TensorFlow's reader refuses. test_train.py checks those values.
    beyond = {"UnimplementedError"} if record.format == "v1" else set()
    if {"TF cannot join", "TF cannot reassemble some"} & set(record.traits):
        beyond.add("ValueError")
    if "names not UTF-8" in record.traits:
        beyond.add("UnicodeDecodeError")
    for key, (theirs, ours) in found.items():
        assert theirs[0] == "error" and theirs[1][0] in beyond, (key, theirs, ours)
        assert ours[0] == "value", (key, theirs, ours)


def with_state(record):
    return (record.folder / "checkpoint").exists()


@pytest.mark.parametrize("record", golden.params(with_state) + corpus.params(with_state))
def test_folders(differences, record, monkeypatch):
    monkeypatch.chdir(record.folder.parent)
    for path in (str(record.folder), record.folder.name + "/"):
        found = differences(observe.folder, path)
        if any("absolute" in trait or "Windows" in trait for trait in record.traits):
            assert found.keys() == {"latest", "iterator", "list", "load"}
            assert found["latest"] == (
                ("value", None),
                ("value", str(Path(path, record.path.split("/")[1]))),
            )
        else:
            assert not found


STATES = {
    "plain": b'model_checkpoint_path: "ckpt-1"\n',
    "dotted": b'model_checkpoint_path: "./ckpt-1"\n',
    "through the parent": b'model_checkpoint_path: "../run/ckpt-1"\n',
    "absolute": b'model_checkpoint_path: "FOLDER/ckpt-1"\n',
    "typed": b"# note\r\nmodel_checkpoint_path: 'ckpt\\0551'\r\nlast_preserved_timestamp: 2.5\r\n",
    "stale": b'model_checkpoint_path: "ckpt-2"\nall_model_checkpoint_paths: "ckpt-1"\n',
    "no data file": b'model_checkpoint_path: "bare"\n',
    "unknown field": b'model_checkpoint_path: "ckpt-1"\nstep: 3\n',
    "garbage": b"<html>",
    "empty": b"",
    "absent": None,
}


@pytest.mark.parametrize("case", STATES)
@pytest.mark.parametrize("filename", [None, "best"])
def test_state_files(differences, tmp_path, monkeypatch, case, filename):
    run = tmp_path / "run"
    cb.save(run / "ckpt-1", {"w": W}, durable=False)
    (run / "bare.index").write_bytes((run / "ckpt-1.index").read_bytes())
    if STATES[case] is not None:
        (run / (filename or "checkpoint")).write_bytes(STATES[case].replace(b"FOLDER", bytes(run)))
    monkeypatch.chdir(tmp_path)
    assert not differences(observe.folder, "run", filename)


DAMAGE = {
    "checksum": ("ckpt.data-00000-of-00001", lambda data: b"\1" + data[1:]),
    "truncated": ("ckpt.data-00000-of-00001", lambda data: data[:-1]),
    "missing shard": ("ckpt.data-00000-of-00001", None),
    "missing index": ("ckpt.index", None),
    "bad index": ("ckpt.index", lambda data: data[:-1]),
    "bad index block": ("ckpt.index", lambda data: b"\1" + data[1:]),
}


@pytest.mark.parametrize("case", DAMAGE)
def test_handlers_of_damage_still_catch(differences, tmp_path, case):
    cb.save(tmp_path / "ckpt", {"w": W}, durable=False)
    name, change = DAMAGE[case]
    if change:
        (tmp_path / name).write_bytes(change((tmp_path / name).read_bytes()))
    else:
        (tmp_path / name).unlink()
    assert observe.reading(OURS, str(tmp_path / "ckpt"))["load"][0] == "error"
    assert not differences(observe.reading, str(tmp_path / "ckpt"))


def test_paths_that_are_no_checkpoint(differences, tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "notes").write_text("This is not a table. " * 9)
    for path in (tmp_path / "empty", tmp_path / "notes", tmp_path / "gone"):
        assert not differences(observe.reading, str(path))
    assert not differences(observe.folder, str(tmp_path / "gone"))
    assert not differences(observe.folder, str(golden.ROOT / "saved_model"))
    with pytest.raises(TypeError):
        train.NewCheckpointReader(tmp_path)


def test_dtypes(differences):
    for dtype in dtypes.ALL:
        narrow = dtype.itemsize and not (dtype.is_native or dtype.is_quantized)
        if not narrow or hasattr(ml_dtypes, dtype.name):
            assert not differences(observe.dtype, dtype.name)


def test_error_classes(differences):
    assert not differences(observe.error_classes)
