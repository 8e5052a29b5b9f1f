"""Real processes: killed with SIGKILL in mid-job, frozen with SIGSTOP, and racing."""

import contextlib
import itertools
import multiprocessing
import os
import signal
import sys
from functools import partial

import pytest

import cloudbundle as cb
from cloudbundle.env import resolve
from cloudbundle.testing import FaultEnv
from tests.commit import jobs

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="needs fork and POSIX signals"),
    pytest.mark.filterwarnings("ignore:.*fork"),
]
slow = partial(pytest.param, marks=pytest.mark.slow)
KINDS = ["local", slow("minio")]
LOST = (cb.AlreadyExistsError, cb.ChangedError, cb.NotFoundError)


@pytest.fixture
def start():
    """Runs a function in a new process, which ends with the test at the latest."""
    processes = []

    def start(function, *arguments):
        process = multiprocessing.get_context("fork").Process(target=function, args=arguments)
        processes.append(process)
        process.start()
        return process

    yield start
    for process in processes:
        process.kill()
        process.join()


def signalling(env, number, change):
    """An Env whose process sends itself a signal after that many changes to the store."""
    changes = itertools.count(1)

    def hook(call):
        counts = call.after and call.operation in ("finish", "write", "publish", "delete")
        if counts and next(changes) == change:
            os.kill(os.getpid(), number)

    return FaultEnv(env, hook)


def merge(path, mark, env, overwrite):
    sources = [f"{path.rpartition('/')[0]}/part-{mark}-{name}" for name in "ab"]
    cb.merge_bundles(sources, path, overwrite=overwrite, env=env)


@pytest.mark.parametrize("job", [jobs.save, slow(merge), slow(jobs.sharded)])
@pytest.mark.parametrize("kind", KINDS)
def test_sigkill_after_each_change(make_store, start, kind, job):
    store = make_store(kind)
    env, marks = resolve(store.url(), store.options)[0], []
    for change in itertools.count(1):
        path = jobs.fresh_prefix(store)
        jobs.save(path, 1, env)
        if job is merge:
            jobs.merge_inputs(path, 2, env)
        victim = start(job, path, 2, signalling(env, signal.SIGKILL, change), True)
        victim.join(120)
        if victim.exitcode == 0:
            break
        assert victim.exitcode == -signal.SIGKILL
        marks.append(jobs.mark_at(path, env))
        with contextlib.suppress(cb.AlreadyExistsError):
            job(path, 2, env, True)
        cb.gc(path.removesuffix("ckpt"), delete=True, older_than=0, env=env)
        assert jobs.mark_at(path, env) == 2 and len(jobs.names_at(path, env)) == 3
    assert marks == sorted(marks) and set(marks) == {1, 2}


@pytest.mark.parametrize("kind", KINDS)
def test_processes_race_while_a_reader_watches(make_store, start, kind):
    store = make_store(kind)
    env, path = resolve(store.url("ckpt"), store.options)
    jobs.save(path, 1, env)
    won = multiprocessing.get_context("fork").Array("b", 100)

    def compete(job, first):
        for mark in range(first, first + 8):
            with contextlib.suppress(*LOST):
                job(path, mark, env, True)
                won[mark] = True

    entrants = (jobs.save, jobs.stream, jobs.sharded, jobs.save)
    rivals = [start(compete, job, 10 * n) for n, job in enumerate(entrants, 1)]
    while any(rival.is_alive() for rival in rivals):
        with contextlib.suppress(cb.ChangedError):
            assert jobs.mark_at(path, env)
        rivals[0].join(0.02)
    assert [rival.exitcode for rival in rivals] == [0] * 4
    assert won[jobs.mark_at(path, env)]


@pytest.mark.slow
@pytest.mark.parametrize("change", range(2, 7))
def test_a_frozen_writer_wakes_after_two_rivals(make_store, start, change):
    store = make_store("minio")
    env, path = resolve(store.url("ckpt"), store.options)
    jobs.save(path, 1, env)

    def sleeper():
        with contextlib.suppress(*LOST):
            jobs.save(path, 2, signalling(env, signal.SIGSTOP, change), True)

    process = start(sleeper)
    os.waitpid(process.pid, os.WUNTRACED)
    for mark in (3, 1):
        jobs.save(path, mark, env, overwrite=True)
    os.kill(process.pid, signal.SIGCONT)
    process.join(120)
    assert (process.exitcode, jobs.mark_at(path, env)) == (0, 1)
    assert len(jobs.names_at(path, env)) == 3
