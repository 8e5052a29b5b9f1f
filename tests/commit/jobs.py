"""Whole jobs that write a checkpoint, and the means to interrupt and to judge them."""

import contextlib
import itertools
import threading

import numpy as np

import cloudbundle as cb
from cloudbundle.env import resolve
from cloudbundle.testing import FaultEnv

CHANGES = {"write", "open_write", "stage_copy", "put", "finish", "publish", "discard", "delete"}
_numbers = itertools.count()


class Crash(BaseException):
    pass


def serial_env(store, **options):
    """One request at a time, so that a job takes the same steps in every run."""
    return resolve(store.url(), {**store.options, "concurrency": 1, **options})[0]


def fresh_prefix(store):
    return store.url(f"case-{next(_numbers)}/ckpt")


def tensors(mark):
    return {"a": np.full(4, mark, np.int32), "b": np.full(4, -mark, np.int32)}


def mark_at(path, env):
    """The mark of the whole checkpoint there, or None if there is none. A mix fails."""
    if not env.exists(path + ".index"):
        return None
    found = {name: array.tolist() for name, array in cb.load(path, env=env).items()}
    mark = found["a"][0]
    assert found == {name: array.tolist() for name, array in tensors(mark).items()}
    return mark


def names_at(path, env):
    """What follows the prefix in each of its files and unfinished uploads."""
    found = [*env.list(path), *env.unfinished_uploads(path)]
    return sorted(one.path.removeprefix(path) for one in found)


def save(path, mark, env, overwrite=False):
    cb.save(path, tensors(mark), max_shard_size=16, overwrite=overwrite, durable=False, env=env)


def stream(path, mark, env, overwrite=False):
    options = {"max_shard_size": 16, "overwrite": overwrite, "durable": False}
    with cb.BundleWriter(path, env=env, **options) as writer:
        for name, array in tensors(mark).items():
            writer.add(name, array)


def write_shards(path, mark, env, overwrite=False, run_id=None):
    options = {"run_id": run_id or f"run-{mark}", "overwrite": overwrite, "durable": False}
    return [
        cb.write_shard(path, dict([item]), rank=rank, world_size=2, env=env, **options)
        for rank, item in enumerate(tensors(mark).items())
    ]


def sharded(path, mark, env, overwrite=False, run_id=None):
    receipts = write_shards(path, mark, env, overwrite, run_id)
    cb.commit_shards(path, receipts, overwrite=overwrite, durable=False, env=env)


def merge_inputs(path, mark, env):
    sources = [f"{path.rpartition('/')[0]}/part-{mark}-{name}" for name in tensors(mark)]
    for source, item in zip(sources, tensors(mark).items(), strict=True):
        cb.save(source, dict([item]), durable=False, env=env)
    return sources


def steps_of(job, env):
    calls = []
    job(FaultEnv(env, calls.append))
    return calls


def at_step(env, step, action):
    """An Env that calls `action` at that step, counted as in `steps_of`."""
    steps = itertools.count()
    return FaultEnv(env, lambda call: action() if next(steps) == step else None)


def dying(env, when):
    """An Env that does nothing more, clean-up included, once `when(call)` is true."""
    dead = []

    def hook(call):
        if dead or when(call):
            dead.append(call)
            raise Crash

    return FaultEnv(env, hook)


def crash_before_index(job, path, mark, env, overwrite=False):
    doomed = dying(env, lambda call: call.operation == "write" and call.path.endswith(".index"))
    with contextlib.suppress(Crash):
        job(path, mark, doomed, overwrite)
        raise AssertionError("the job wrote no index")


class Chain:
    """A hook that counts serial round trips: the calls of the thread that made it, and one for
    each stretch in which other threads, all at once, make a call apiece."""

    def __init__(self):
        self._owner = threading.get_ident()
        self._callers = []

    def __call__(self, call):
        if not call.after and call.operation not in ("lock", "reopen", "handle"):
            self._callers.append(threading.get_ident() == self._owner)

    @property
    def length(self):
        return sum(len(list(run)) if own else 1 for own, run in itertools.groupby(self._callers))
