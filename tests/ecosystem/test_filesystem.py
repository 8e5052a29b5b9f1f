"""bundle://, used through fsspec."""

import io
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import fsspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cloudbundle as cb
from cloudbundle import dtypes
from cloudbundle.filesystem.paths import path_of
from tests.ecosystem.records import readable_here
from tests.support import corpus, golden

W = np.arange(12, dtype=np.float32).reshape(3, 4)
BIG = np.arange(2**20, dtype=np.int32).reshape(256, 64, 64)


def tree(path, **options):
    return fsspec.filesystem("bundle", fo=str(path), **options)


def saved(tmp_path, tensors):
    cb.save(tmp_path / "ckpt", tensors, durable=False)
    return tree(tmp_path / "ckpt")


def npy(array):
    out = io.BytesIO()
    np.save(out, array)
    return out.getvalue()


def in_columns(array):
    cuts = [(0, 1), (1, array.shape[1] // 2), (array.shape[1] // 2, array.shape[1])]
    return [cb.Slice(array[:, a:b], (0, a, 0), array.shape) for a, b in cuts]


def piecemeal(fs, path, size):
    with fs.open(path, cache_type="none") as file:
        return b"".join(iter(lambda: file.read(size), b""))


def data_requests(front):
    return [r for r in front.proxy.requests if r.is_download and ".data-" in r.path]


def test_chained_url_with_the_stores_options(store):
    cb.save(store.url("run/ckpt-900"), {"model/wte": W}, storage_options=store.options)
    url = f"bundle://model/wte.npy::{store.url('run/ckpt-900')}"
    options = {fsspec.core.split_protocol(store.url())[0] or "file": store.options}
    opener = pickle.loads(pickle.dumps(fsspec.open(url, **options)))
    np.testing.assert_array_equal(np.load(opener.open()), W)
    direct = tree(store.url("run"), target_options=store.options)
    assert direct.cat("model/wte.npy") == npy(W)


def test_no_import_is_needed(tmp_path):
    saved(tmp_path, {"w": W})
    code = "import fsspec, numpy; print(numpy.load(fsspec.open('bundle://w.npy::./ckpt').open()))"
    output = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert output.strip() == str(W)


def test_longer_chains(tmp_path):
    saved(tmp_path / "run", {"w": W})
    archive = shutil.make_archive(tmp_path / "run", "zip", tmp_path / "run")
    with fsspec.open(f"bundle://w.npy::zip://ckpt::{archive}") as file:
        np.testing.assert_array_equal(np.load(file), W)
    cache = {"cache_storage": str(tmp_path / "cache")}
    with fsspec.open(f"simplecache::bundle://w.npy::{tmp_path}/run", simplecache=cache) as file:
        np.testing.assert_array_equal(np.load(file.name, mmap_mode="r"), W)


def test_listing(tmp_path):
    fs = saved(tmp_path, {"a": W, "a/b": W, "a/c/d": np.int8(1), "a.npy/e": W})
    assert fs.ls("", detail=False) == fs.ls("/", detail=False) == ["a", "a%2Enpy", "a.npy"]
    assert [(i["name"], i["type"]) for i in fs.ls("bundle://a/")] == [
        ("a/b.npy", "file"),
        ("a/c", "directory"),
    ]
    assert fs.ls("a.npy") == [fs.info("a.npy")]
    assert fs.find("") == ["a%2Enpy/e.npy", "a.npy", "a/b.npy", "a/c/d.npy"]
    assert fs.glob("a/**/*.npy") == ["a/b.npy", "a/c/d.npy"]
    expected = {"size": len(npy(W)), "tensor": "a/b", "dtype": "float32", "shape": (3, 4)}
    assert expected.items() <= fs.info("a/b.npy").items()
    assert fs.du("a") == len(npy(W)) + len(npy(np.int8(1)))
    assert not fs.exists("a/b")
    with fsspec.open_files(f"bundle://a/*.npy::{tmp_path}/ckpt") as files:
        assert [file.read() for file in files] == [npy(W)]


def test_mistakes_are_named(tmp_path):
    fs = saved(tmp_path, {"a/w:0": W})
    with pytest.raises(FileNotFoundError, match=r"is at 'a/w%3A0\.npy'"):
        fs.open("a/w:0")
    with pytest.raises(FileNotFoundError, match="no file 'b'"):
        fs.ls("b")
    with pytest.raises(IsADirectoryError):
        fs.open("a")
    with pytest.raises(cb.InvalidArgumentError, match="checkpoint is missing"):
        fsspec.open("bundle://w.npy")
    with pytest.raises(cb.InvalidArgumentError, match="no option 'anon'"):
        fsspec.open(f"bundle://w.npy::{tmp_path}/ckpt", anon=True)
    with pytest.raises(cb.CheckpointNotFoundError):
        fsspec.open(f"bundle://w.npy::{tmp_path}/other")


def test_a_missing_shard_is_not_an_empty_tree(tmp_path):
    shutil.copy(golden.ROOT / "v1_sharded" / "model.ckpt-00000-of-00002", tmp_path)
    with pytest.raises(cb.NotFoundError, match="shard 1"):
        tree(tmp_path / "model.ckpt").find("")


def test_it_is_read_only(tmp_path):
    fs = saved(tmp_path, {"w": W})
    for change in (
        lambda: fs.open("w.npy", "wb"),
        lambda: fs.rm("w.npy"),
        lambda: fs.mkdir("new"),
        lambda: fs.pipe("new.npy", b""),
        lambda: fs.cp("w.npy", "new.npy"),
        lambda: fs.put(__file__, "new.npy"),
    ):
        with pytest.raises(PermissionError, match="read-only"):
            change()


@pytest.mark.parametrize("record", golden.params(readable_here) + corpus.params(readable_here))
def test_tensorflows_files(record):
    fs, arrays = tree(record.prefix), {}
    listed = {info["tensor"]: info for info in fs.find("", detail=True).values()}
    assert listed.keys() == record.tensors.keys()
    for name in list(record.digests):
        info, dtype = listed[name], dtypes.BY_NAME[listed[name]["dtype"]]
        if not info["size"]:
            with pytest.raises(cb.UnsupportedError, match="final NUL"):
                fs.open(info["name"])
            arrays[name] = cb.load(record.prefix, [name])[name]
            continue
        data = piecemeal(fs, info["name"], info["size"] // (7 if len(listed) < 100 else 1))
        assert len(data) == info["size"]
        array = np.load(io.BytesIO(data), allow_pickle=False)
        arrays[name] = array.view(dtype.numpy) if dtype.itemsize else array.astype(object)
    record.check(arrays)


def test_strings_are_exact_or_refused(tmp_path, caplog):
    texts = {"plain": [b"", b"a\0b", b"\xff"], "graph": b"graph\0", "ragged": [b"a\0", b"b"]}
    texts["lopsided"] = [b"x" * 2**20] + [b""] * 300
    fs = saved(tmp_path, {name: np.array(value, object) for name, value in texts.items()})
    for name in ("plain", "graph"):
        assert np.load(fs.open(f"{name}.npy"), allow_pickle=False).tolist() == texts[name]
    for name in ("ragged", "lopsided"):
        with pytest.raises(cb.UnsupportedError, match=rf"'{name}'.*cloudbundle\.load"):
            fs.get(f"{name}.npy", str(tmp_path / "one.npy"))
    fs.get("", str(tmp_path / "out"), recursive=True)
    assert sorted(os.listdir(tmp_path / "out")) == ["graph.npy", "plain.npy"]
    assert "'ragged'" in caplog.text


def test_variants_are_listed_but_refused():
    fs = tree(golden.record("variant_iterator/ckpt").prefix)
    (path,) = fs.glob("**/ITERATOR_STATE.npy")
    with pytest.raises(cb.UnsupportedError, match="cannot hold variant"):
        fs.open(path)


def test_get_stays_in_its_target(tmp_path):
    names = ["../../up", "/abs", f"{tmp_path}/abs", "..", ".", "a", "a/b", "a.npy", "a.npy/b", "a/"]
    names += ["a//b", "..\\..\\up", "x::y", "*", "[a]", "nul", "\udcff\n", "é" * 200, "~/home"]
    fs = saved(tmp_path / "in", {name: np.int64(n) for n, name in enumerate(names)})
    target = tmp_path / "deep" / "er" / "target"
    fs.get("/", str(target), recursive=True)
    written = {p for p in tmp_path.rglob("*") if p.is_file() and p.parent.name != "in"}
    assert written == {target / path_of(name) for name in names}
    assert [np.load(target / path_of(name)) for name in names] == list(range(len(names)))


@pytest.mark.parametrize("source", ["w.npy", "w*", "model", "mod*"])
def test_get_keeps_the_name_of_a_source_at_the_top(tmp_path, source):
    fs = saved(tmp_path / "in", {"w": W, "model/b": W})
    (tmp_path / "out").mkdir()
    fs.get(source, tmp_path / "out", recursive=True)
    copies = [p.relative_to(tmp_path / "out") for p in (tmp_path / "out").rglob("*.npy")]
    assert copies == [Path("w.npy" if source[0] == "w" else "model/b.npy")]


def test_get_refuses_to_let_names_collide_on_a_case_blind_disk(tmp_path):
    fs = saved(tmp_path / "in", {"A/w": W, "a/w": W + 1})
    (tmp_path / "out" / "A").mkdir(parents=True)
    if not (tmp_path / "out" / "a").exists():
        (tmp_path / "out" / "a").symlink_to("A")
    with pytest.raises(cb.AlreadyExistsError, match="another tensor"):
        fs.get("", str(tmp_path / "out"), recursive=True)
    np.testing.assert_array_equal(np.load(tmp_path / "out/A/w.npy"), W)


@pytest.mark.parametrize("sources", [["h0/w.npy", "h1/w.npy"], ["h0", "h1"]])
def test_a_list_of_sources_never_puts_two_tensors_in_one_file(tmp_path, sources):
    fs, out = saved(tmp_path, {"h0/w": W, "h1/w": -W}), f"{tmp_path}/out/"
    with pytest.raises(cb.AlreadyExistsError, match="another tensor, 'h0/w'"):
        fs.get(sources, out, recursive=True)
    np.testing.assert_array_equal(np.load(out + "w.npy"), W)
    fs.get(["h1/w.npy", "h1/w.npy"], out)
    np.testing.assert_array_equal(np.load(out + "w.npy"), -W)


def test_a_dot_is_the_root(tmp_path):
    fs = saved(tmp_path, {"w": W, "./w": -W, ".w": W})
    assert fs.ls(".") == fs.ls("./") == fs.ls("")
    assert [fs.info(path)["tensor"] for path in ("./w.npy", "./.w.npy")] == ["w", ".w"]
    fs.get(".", str(tmp_path / "out"), recursive=True)
    np.testing.assert_array_equal(np.load(tmp_path / "out/w.npy"), W)
    np.testing.assert_array_equal(np.load(tmp_path / "out/%2E/w.npy"), -W)


@pytest.fixture(scope="module")
def layouts(tmp_path_factory):
    array = np.arange(7 * 6 * 5, dtype=np.float64).reshape(7, 6, 5)
    rows = [cb.Slice(array[a : a + 3], (a, 0, 0), array.shape) for a in (0, 3, 6)]
    folder = tmp_path_factory.mktemp("layouts")
    saved(folder, {"whole": array, "rows": rows, "columns": in_columns(array)})
    return folder / "ckpt", npy(array)


@given(
    name=st.sampled_from(["whole", "rows", "columns"]),
    verify=st.sampled_from(["auto", "always", "never"]),
    moves=st.lists(st.tuples(st.none() | st.integers(0, 1900), st.integers(0, 700)), max_size=9),
)
def test_seeks_and_reads_match_a_real_file(layouts, name, verify, moves):
    fs, model = tree(layouts[0], verify=verify), io.BytesIO(layouts[1])
    with fs.open(f"{name}.npy", block_size=100) as file:
        for position, size in moves:
            if position is not None:
                assert file.seek(position) == model.seek(position)
                assert fs.cat_file(f"{name}.npy", -position, size) == layouts[1][-position:size]
            assert file.read(size) == model.read(size)
        assert file.read() == model.read()


@pytest.mark.parametrize("sliced", [False, True])
def test_ranged_reads_fetch_only_what_they_need(cloud_store, sliced):
    tensors = {"big": in_columns(BIG) if sliced else BIG}
    cb.save(cloud_store.url("ckpt"), tensors, storage_options=cloud_store.options)
    front, expected = cloud_store.proxied(), npy(BIG)
    fs = tree(front.url("ckpt"), target_options=front.options)
    with fs.open("big.npy") as file:
        assert fs.find("", detail=True)["big.npy"]["size"] == len(expected)
        assert file.readline() == expected[:128]
        assert not data_requests(front)
        file.seek(3_000_001)
        assert file.read(1000) == expected[3_000_001:3_001_001]
    assert fs.cat_file("big.npy", -10) == expected[-10:]
    assert sum(request.bytes_down for request in data_requests(front)) == 1004 + 12

    front.proxy.clear()
    np.testing.assert_array_equal(np.load(fs.open("big.npy")), BIG)
    assert sum(request.bytes_down for request in data_requests(front)) == BIG.nbytes
    assert len(data_requests(front)) < 16  # the number of NumPy's reads


def test_a_v1_slice_is_fetched_once(cloud_store):
    record, front = golden.record("v1_sliced/model.ckpt"), cloud_store.proxied()
    fs = tree(record.upload(cloud_store), target_options=front.options)
    front.proxy.clear()
    data = piecemeal(fs, "float32.npy", 2)
    assert golden.digest(np.load(io.BytesIO(data))) == record.digests["float32"]
    assert sum(request.is_download for request in front.proxy.requests) <= 3


@pytest.mark.parametrize("sliced", [False, True])
@pytest.mark.parametrize("damaged", [5, BIG.nbytes - 1])
def test_a_whole_read_is_checked_however_it_is_cut(tmp_path, sliced, damaged):
    fs = saved(tmp_path, {"big": in_columns(BIG) if sliced else BIG})
    data = tmp_path / "ckpt.data-00000-of-00001"
    content = bytearray(data.read_bytes())
    content[damaged] ^= 1
    data.write_bytes(content)
    file = fs.open("big.npy")
    for attempt in (
        lambda: np.load(file),
        file.read,  # trying again must not hand out the rest
        lambda: fs.cat("big.npy"),
        lambda: piecemeal(fs, "big.npy", 99_999),
        lambda: fs.get("big.npy", str(tmp_path / "out" / "big.npy")),
        lambda: tree(tmp_path / "ckpt", verify="always").cat_file("big.npy", 200, 2**16),
    ):
        with pytest.raises(cb.ChecksumError, match="'big'"):
            attempt()
    assert not list(tmp_path.glob("out/*"))
    assert np.load(tree(tmp_path / "ckpt", verify="never").open("big.npy")).shape == BIG.shape


def test_pickles_stay_with_their_checkpoint(tmp_path, monkeypatch):
    saved(tmp_path, {"w": W})
    monkeypatch.chdir(tmp_path)
    file = fsspec.open("bundle://w.npy::./ckpt").open()
    file.seek(130)
    pickled, key = pickle.dumps(file), file.fs.ukey("w.npy")
    monkeypatch.chdir(tmp_path.parent)
    assert pickle.loads(pickled).read() == npy(W)[130:]

    cb.save(tmp_path / "ckpt", {"w": W + 1}, overwrite=True)
    with pytest.raises(cb.ChangedError):
        pickle.loads(pickled)
    assert tree(tmp_path / "ckpt").cat("w.npy") == npy(W + 1)
    assert tree(tmp_path / "ckpt").ukey("w.npy") != key


def test_dask_reads_blocks(tmp_path):
    dask = pytest.importorskip("dask")
    from dask.bytes import read_bytes

    saved(tmp_path, {"a/w": W})
    _, (blocks,) = read_bytes(f"bundle://a/*.npy::{tmp_path}/ckpt", blocksize=50)
    blocks = pickle.loads(pickle.dumps(blocks))
    assert b"".join(dask.compute(*blocks, scheduler="sync")) == npy(W)
