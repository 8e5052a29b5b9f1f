"""Readers in threads, forked children, process pools and event loops."""

import asyncio
import gc
import multiprocessing
import os
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest

import cloudbundle as cb
from tests.support import require

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")

TENSORS = {f"t{n:02d}": np.arange(n, n + 600.0).reshape(30, 20) for n in range(24)}
TENSORS["wide"] = np.arange(600_000, dtype=np.int32).reshape(30, -1)
TENSORS["words"] = np.array([b"%d" % n for n in range(30)], object)


@pytest.fixture
def ckpt(store):
    cb.save(store.url("ckpt"), TENSORS, max_shard_size=50_000, storage_options=store.options)
    return cb.open(store.url("ckpt"), storage_options=store.options)


def check(tensors):
    assert list(tensors) == list(TENSORS)
    for name, expected in TENSORS.items():
        assert np.array_equal(tensors[name], expected), name


def test_threads_share_a_reader(ckpt):
    everyone = threading.Barrier(8, timeout=120)

    def work(number):
        everyone.wait()
        if number % 4 == 0:
            return ckpt.read()
        if number % 4 == 1:
            assert all(np.array_equal(ckpt[n][number], TENSORS[n][number]) for n in list(ckpt)[::3])
        return {name: tensor.read() for name, tensor in ckpt.items()}

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        with ThreadPoolExecutor(8) as pool:
            results = list(pool.map(work, range(8)))
    finally:
        sys.setswitchinterval(interval)
    for tensors in results:
        check(tensors)
    for name in TENSORS:  # an array that was read ahead goes to one caller only
        assert len({tensors[name].ctypes.data for tensors in results}) == 8


def test_a_reader_survives_a_fork_in_mid_read(store, ckpt):
    require(hasattr(os, "fork"), "needs fork")
    reading, stop = threading.Event(), threading.Event()

    def keep_reading():
        while not stop.is_set():
            check(ckpt.read())
            reading.set()

    def in_child(number):
        check(ckpt)
        cb.save(store.url(f"child{number}"), ckpt, storage_options=store.options)

    fork = multiprocessing.get_context("fork")
    children = [fork.Process(target=in_child, args=[n], daemon=True) for n in range(2)]
    with ThreadPoolExecutor(1) as pool:
        parent = pool.submit(keep_reading)
        reading.wait(120)
        for child in children:
            child.start()
        stop.set()
        parent.result()
    for child in children:
        child.join(120)
    assert [child.exitcode for child in children] == [0, 0]
    check(ckpt)
    check(cb.load(store.url("child1"), storage_options=store.options))


def test_a_child_leaves_the_writer_of_its_parent_alone(store):
    require(hasattr(os, "fork"), "needs fork")
    with cb.BundleWriter(store.url("ckpt"), storage_options=store.options) as writer:
        for name, value in TENSORS.items():
            writer.add(name, value)
        child = multiprocessing.get_context("fork").Process(target=writer.abort, daemon=True)
        child.start()
        child.join(120)
    assert child.exitcode == 0
    check(cb.load(store.url("ckpt"), storage_options=store.options))


@pytest.fixture(scope="module")
def processes():
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        yield pool


def test_a_process_pool_reads_pickled_tensors(ckpt, processes):
    check(dict(zip(ckpt, processes.map(np.asarray, ckpt.values()), strict=True)))
    check(processes.submit(cb.BundleReader.read, ckpt).result())


def test_an_error_comes_back_from_a_process_whole(store, ckpt, processes):
    tensor = ckpt["wide"]
    cb.save(ckpt.path, {"wide": 0}, overwrite=True, storage_options=store.options)
    with pytest.raises(cb.ChangedError, match=r"ckpt.*replaced") as caught:
        processes.submit(np.asarray, tensor).result()
    assert caught.value.path.startswith(ckpt.path)


def test_inside_a_running_event_loop(store):
    path, options = store.url("ckpt"), {"storage_options": store.options}

    async def notebook_cell():
        cb.save(path, TENSORS, **options)
        check(cb.load(path, **options))
        with cb.open(path, **options) as ckpt:
            for tensors in await asyncio.gather(*(asyncio.to_thread(ckpt.read) for _ in range(3))):
                check(tensors)
        cb.delete(path, **options)

    asyncio.run(notebook_cell())
    assert store.files() == []


def resources():
    gc.collect()
    return len(os.listdir("/dev/fd")), threading.active_count(), sys.getallocatedblocks()


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "kind", ["local", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("s3", "gcs"))]
)
def test_ten_thousand_opens_leak_nothing(make_store, kind):
    require(os.path.isdir("/dev/fd"), "needs /dev/fd")
    store = make_store(kind)
    path, options = store.url("ckpt"), {"storage_options": store.options}
    cb.save(path, {"step": 7}, **options)

    def open_and_close(count):
        for number in range(count):
            with cb.open(path, **options) as ckpt:
                assert number % 20 or ckpt["step"].read() == 7

    open_and_close(300)
    descriptors, threads, blocks = resources()
    open_and_close(10_000)
    after = resources()
    assert after[0] <= descriptors and after[1] <= threads
    assert after[2] - blocks < 5000  # anything kept for each open would be 10,000
