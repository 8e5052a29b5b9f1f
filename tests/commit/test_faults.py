"""Every storage call of every job fails in turn. No checkpoint may be lost, or be half there.

Buckets get a choice of the jobs; with CLOUDBUNDLE_ALL_FAULTS=1 and --slow they get all.
"""

import itertools
import os
from functools import partial

import pytest

import cloudbundle as cb
from tests.commit import jobs

OLD, NEW = 1, 2


class Case:
    """A prefix that is ready for a job, which can be run on any Env and any number of times."""

    def __init__(self, store, env, job, overwrite):
        self.path = path = jobs.fresh_prefix(store)
        self.env, self.overwrite, self.sources = env, overwrite, []
        self.consumes = job == "merge-and-delete"
        self.old = OLD if overwrite else None
        if overwrite:
            jobs.save(path, OLD, env)
        options = {"overwrite": overwrite, "durable": False}
        if job.startswith("merge"):
            self.sources = jobs.merge_inputs(path, NEW, env)
            self.run = partial(
                cb.merge_bundles, self.sources, path, delete_sources=self.consumes, **options
            )
        elif job == "commit":
            receipts = jobs.write_shards(path, NEW, env, overwrite)
            self.run = partial(cb.commit_shards, path, receipts, **options)
        elif job == "commit-by-run-id":
            jobs.write_shards(path, NEW, env, overwrite, "r")
            self.run = partial(cb.commit_shards, path, run_id="r", world_size=2, **options)
        elif job == "workers-with-new-run-id":
            ids = map(str, itertools.count())
            self.run = lambda env: jobs.sharded(path, NEW, env, overwrite, next(ids))
        else:
            function = {"save": jobs.save, "stream": jobs.stream, "workers": jobs.sharded}[job]
            self.run = partial(function, path, NEW, overwrite=overwrite)

    def check_and_rerun(self, outcome, may_refuse):
        mark = jobs.mark_at(self.path, self.env)
        if outcome is None:
            assert mark == NEW
        elif isinstance(outcome, jobs.Crash | cb.OutcomeUnknownError) or self.consumes:
            assert mark in (self.old, NEW)
        else:
            assert mark == self.old
        if mark != NEW or not self.consumes:
            for source in self.sources:
                assert len(cb.load(source, env=self.env)) == 1
        try:
            self.run(env=self.env)
        except cb.AlreadyExistsError:
            assert mark == NEW and may_refuse
        assert jobs.mark_at(self.path, self.env) == NEW


def fail():
    raise cb.StorageError("injected")


def faults(env, calls):
    """Calls that only look leave the same state whether they fail before or after."""
    for step, call in enumerate(calls):
        changes = call.operation in jobs.CHANGES
        if changes or not call.after:
            yield f"error at {call}", jobs.at_step(env, step, fail)
        if changes and call.after:
            steps = itertools.count()
            yield f"crash at {call}", jobs.dying(env, lambda _, s=steps, n=step: next(s) == n)


JOBS = [
    *itertools.product(["save", "stream", "merge", "workers", "commit"], [False, True]),
    ("merge-and-delete", False),
    ("merge-and-delete", True),
    ("commit-by-run-id", False),
    ("workers-with-new-run-id", False),
]
ON_BUCKETS = [("save", True), ("merge-and-delete", False), ("workers", False)]
QUICK = [*ON_BUCKETS, ("save", False), ("commit", True)]
CASES = [
    pytest.param(kind, *job, marks=() if kind == "local" and job in QUICK else pytest.mark.slow)
    for kind in ("local", "s3", "gcs", "gcs-no-move")
    for job in (JOBS if kind == "local" or os.environ.get("CLOUDBUNDLE_ALL_FAULTS") else ON_BUCKETS)
]


@pytest.mark.parametrize(("kind", "job", "overwrite"), CASES)
def test_any_failure_leaves_old_or_new_and_a_rerun_works(make_store, kind, job, overwrite):
    store = make_store(kind)
    env = jobs.serial_env(store)
    model = Case(store, env, job, overwrite)
    calls = jobs.steps_of(lambda env: model.run(env=env), env)
    assert len(jobs.names_at(model.path, env)) == 3
    marks = set()
    for label, faulty in faults(env, calls):
        print(label)
        case, outcome = Case(store, env, job, overwrite), None
        try:
            case.run(env=faulty)
        except (cb.CloudBundleError, jobs.Crash) as error:
            outcome = error
        marks.add(type(outcome))
        case.check_and_rerun(outcome, may_refuse=not job.startswith("commit"))
    assert {jobs.Crash, cb.StorageError} <= marks


def test_a_failed_save_leaves_only_the_old_files(env, path):
    jobs.save(path, OLD, env)
    before = jobs.names_at(path, env)
    for operation, ending in (("publish", "00001-of-00003"), ("write", ".index")):

        def hook(call, operation=operation, ending=ending):
            if call.operation == operation and call.path.endswith(ending):
                fail()

        with pytest.raises(cb.StorageError, match="injected"):
            jobs.save(path, NEW, jobs.FaultEnv(env, hook), overwrite=True)
        assert jobs.names_at(path, env) == before


def test_a_crashed_delete_leaves_no_index_without_data(any_store, env):
    for step in range(3):
        path, deletes = jobs.fresh_prefix(any_store), itertools.count()
        jobs.save(path, OLD, env)

        def is_due(call, deletes=deletes, step=step):
            return call.operation == "delete" and call.after and next(deletes) == step

        with pytest.raises(jobs.Crash):
            cb.delete(path, env=jobs.dying(env, is_due))
        assert jobs.mark_at(path, env) is None
        cb.delete(path, missing_ok=True, env=env)
        assert jobs.names_at(path, env) == []


def test_a_commit_whose_outcome_is_unknown_keeps_its_data(cloud_store):
    env, path = jobs.serial_env(cloud_store), cloud_store.url("ckpt")
    written = []

    def hook(call):
        if call.operation == "write" and call.after:
            written.append(call)
        if written and call.path.endswith(".index"):
            fail()

    with pytest.raises(cb.OutcomeUnknownError):
        jobs.save(path, NEW, jobs.FaultEnv(env, hook))
    assert jobs.mark_at(path, env) == NEW
