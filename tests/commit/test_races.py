"""Rivals for one prefix, stalled at chosen steps, and readers and deletes among them."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import cloudbundle as cb
from cloudbundle.testing import FaultEnv
from tests.commit import jobs

SEEN_BY_RIVALS = {"list", "read", "stat", "write", "publish", "delete", "lock"}
slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture(params=["local", "gcs", slow("s3"), slow("gcs-no-move")])
def any_store(request, make_store):
    return make_store(request.param)


@pytest.fixture(params=["local", "gcs", slow("s3")])
def store(request, make_store):
    return make_store(request.param)


def attempt(job, *arguments):
    """Whether the job succeeded. It gets a thread of its own, as a lock is re-entrant."""
    with ThreadPoolExecutor(1) as pool:
        try:
            pool.submit(job, *arguments).result()
        except (cb.AlreadyExistsError, cb.ChangedError, cb.NotFoundError, cb.MismatchError):
            return False
        except cb.StorageError as error:
            assert "locked" in str(error)
            return False
    return True


def impatient_env(store):
    return jobs.serial_env(store, **({"deadline": 0.001} if store.kind == "local" else {}))


def stalls(store, env, job, overwrite):
    """For each step that rivals can notice: a prefix, and a function that runs the job there."""

    def prepared():
        path = jobs.fresh_prefix(store)
        if overwrite:
            jobs.save(path, 1, env)
        return path

    model = prepared()
    for step, call in enumerate(jobs.steps_of(lambda env: job(model, 2, env, overwrite), env)):
        if call.operation in SEEN_BY_RIVALS and not call.after:
            print(call)
            path = prepared()

            def run(meanwhile, path=path, step=step):
                return attempt(job, path, 2, jobs.at_step(env, step, meanwhile), overwrite)

            yield path, run


@pytest.mark.parametrize(
    ("kind", "job", "rivals"),
    [
        ("local", jobs.save, [3]),
        ("gcs", jobs.save, [1, 1]),  # the old bytes come back, but must not bring the old version
        slow("local", jobs.save, [1, 1]),
        slow("local", jobs.sharded, [3, 4]),
        slow("s3", jobs.save, [1, 1]),
        slow("s3", jobs.sharded, [3]),
        slow("gcs", jobs.sharded, [3]),
        slow("gcs-no-move", jobs.save, [3, 4]),
    ],
)
def test_an_overwrite_that_stalls_while_rivals_finish(make_store, kind, job, rivals):
    store = make_store(kind)
    env, outcomes = impatient_env(store), set()
    for path, run in stalls(store, env, job, overwrite=True):
        won, seen = [], []

        def meanwhile(path=path, won=won, seen=seen):
            seen.append(jobs.mark_at(path, env))
            won += [mark for mark in rivals if attempt(jobs.save, path, mark, env, True)]

        succeeded = run(meanwhile)
        is_last = succeeded and (seen != [2] or not won)
        assert jobs.mark_at(path, env) == (2 if is_last else won[-1])
        outcomes.add(succeeded)
    assert outcomes == {True, False}


def test_of_two_first_saves_exactly_one_wins(any_store):
    env = impatient_env(any_store)
    for path, run in stalls(any_store, env, jobs.save, overwrite=False):
        rival = []
        ours = run(lambda path=path, rival=rival: rival.append(attempt(jobs.save, path, 3, env)))
        assert [not ours] == rival
        assert jobs.mark_at(path, env) == (2 if ours else 3)
        assert len(jobs.names_at(path, env)) == 3


@pytest.mark.parametrize("overwrite", [False, slow(True)])
def test_a_delete_during_a_save_leaves_the_new_checkpoint_or_none(store, overwrite):
    env = impatient_env(store)
    for path, run in stalls(store, env, jobs.save, overwrite):
        seen = []

        def meanwhile(path=path, seen=seen):
            seen.append(jobs.mark_at(path, env))
            attempt(partial(cb.delete, path, env=env))

        succeeded = run(meanwhile)
        assert jobs.mark_at(path, env) in (2, None)
        if succeeded and seen != [2]:
            assert jobs.mark_at(path, env) == 2


def test_a_delete_that_stalls_takes_the_index_whose_data_it_took(cloud_store):
    env, path = jobs.serial_env(cloud_store), cloud_store.url("ckpt")
    listed, saved = threading.Event(), threading.Event()

    def pause_deleter(call):
        if call.operation == "delete":
            listed.set()
            assert saved.wait(60)

    with ThreadPoolExecutor(1) as pool:
        deletes = []

        def start_deleter(call):
            if call.operation == "write" and not call.after:
                deletes.append(pool.submit(cb.delete, path, env=FaultEnv(env, pause_deleter)))
                assert listed.wait(60)

        jobs.save(path, 2, FaultEnv(env, start_deleter))
        saved.set()
        deletes[0].result()
    assert jobs.names_at(path, env) == []


def test_a_winner_that_wakes_after_a_delete_and_a_new_save_deletes_nothing(cloud_store):
    env, path = jobs.serial_env(cloud_store), cloud_store.url("ckpt")
    jobs.save(path, 1, env)

    def hook(call):
        if call.operation == "write" and call.after:
            cb.delete(path, env=env)
            jobs.save(path, 3, env)  # under the names of the first

    jobs.save(path, 2, FaultEnv(env, hook), overwrite=True)
    assert jobs.mark_at(path, env) == 3


def test_a_beaten_committer_never_deletes_names_that_can_come_back(cloud_store):
    env, path = jobs.serial_env(cloud_store), cloud_store.url("ckpt")
    receipts, deleted = jobs.write_shards(path, 2, env), []
    rival = cb.BundleWriter(path, env=env)
    rival.add("a", np.arange(3))

    def hook(call):
        if call.operation == "write" and call.path.endswith(".index") and not call.after:
            rival.finish()  # with N = 1, so the next writer may take our 2
        if call.operation == "delete":
            deleted.append(call.path)

    with pytest.raises(cb.AlreadyExistsError):
        cb.commit_shards(path, receipts, env=FaultEnv(env, hook))
    assert deleted and not [name for name in deleted if ".data-" in name]


def interleave(env, actors, seed):
    """Run the actors in seeded turns of a few steps each. Gives whether each succeeded."""
    dice, paused = random.Random(seed), threading.Semaphore(0)
    turns, results = [threading.Semaphore(0) for _ in actors], {}

    def play(number):
        def hook(call):
            if call.operation in SEEN_BY_RIVALS | {"discard"} and not call.after:
                paused.release()
                turns[number].acquire()

        turns[number].acquire()
        try:
            results[number] = attempt(actors[number], FaultEnv(env, hook))
        finally:
            results.setdefault(number)
            paused.release()

    with ThreadPoolExecutor(len(actors)) as pool:
        players = [pool.submit(play, number) for number in range(len(actors))]
        while waiting := [n for n in range(len(actors)) if n not in results]:
            number = dice.choice(waiting)
            for _ in range(dice.choice([1, 1, 2, 3, 5, 8])):
                if number not in results:
                    turns[number].release()
                    paused.acquire()
    for player in players:
        player.result()
    return [results[number] for number in range(len(actors))]


def one_file(path, mark, env, overwrite):
    cb.save(path, jobs.tensors(mark), overwrite=overwrite, durable=False, env=env)


@pytest.mark.parametrize("seeds", [range(2), slow(range(2, 10))], ids=["few", "many"])
def test_four_rivals_in_random_turns(any_store, seeds):
    env = impatient_env(any_store)
    for seed in seeds:
        print("seed", seed)
        path, old = jobs.fresh_prefix(any_store), [1] * (seed % 2)
        if old:
            jobs.save(path, 1, env)
        receipts = jobs.write_shards(path, 2, env, overwrite=True)

        def commit(env, path=path, receipts=receipts):
            cb.commit_shards(path, receipts, overwrite=True, durable=False, env=env)

        saves = [
            partial(job, path, n, overwrite=True) for n, job in ((3, jobs.save), (4, one_file))
        ]
        results = interleave(env, [commit, commit, *saves], seed)
        winners = [mark for mark, won in zip((2, 2, 3, 4), results, strict=True) if won]
        assert jobs.mark_at(path, env) in (winners or old or [None])


@pytest.mark.parametrize("seeds", [range(1), slow(range(1, 6))], ids=["few", "many"])
def test_two_committers_of_one_run_both_succeed(any_store, seeds):
    env = impatient_env(any_store)
    for seed in seeds:
        path = jobs.fresh_prefix(any_store)
        first, second = (jobs.write_shards(path, mark, env, run_id="r") for mark in (2, 3))
        commits = [
            lambda env, path=path, given=given: cb.commit_shards(path, given, env=env)
            for given in (first, second)
        ]
        results = interleave(env, commits, seed)
        assert all(results) or (any_store.kind == "local" and any(results))  # no wait for the lock
        assert jobs.mark_at(path, env) in (2, 3)
        assert len(jobs.names_at(path, env)) == 3


@pytest.mark.parametrize("seeds", [range(2), slow(range(2, 14))], ids=["few", "many"])
def test_a_save_and_a_delete_in_random_turns(store, seeds):
    env = impatient_env(store)
    for seed in seeds:
        path = jobs.fresh_prefix(store)
        if seed % 2:
            jobs.save(path, 1, env)
        save = partial(jobs.save, path, 2, overwrite=True)
        interleave(env, [save, lambda env, path=path: cb.delete(path, env=env)], seed)
        assert jobs.mark_at(path, env) in (2, None)


@pytest.mark.parametrize("job", [jobs.save, slow(jobs.sharded)])
def test_a_reader_gets_old_values_or_changed_error(any_store, env, job):
    path, readers, outcomes = any_store.url("ckpt"), [], set()
    jobs.save(path, 1, env)

    def read(reader, name, mark):
        try:
            values = reader[name][1:3] if name == "b" else reader[name].read()
        except cb.ChangedError:
            return outcomes.add("changed")
        assert abs(values[0]) == mark
        return outcomes.add("read")

    def hook(call):
        if call.after and call.operation in ("write", "publish", "delete"):
            mark, reader = jobs.mark_at(path, env), cb.open(path, env=env)
            readers.extend([(reader, mark), (cb.open(path, env=env), mark)])
            read(reader, "a", mark)

    job(path, 2, FaultEnv(env, hook), overwrite=True)
    for reader, mark in readers:
        with reader:
            read(reader, "b", mark)
            read(reader, "a", mark)
    assert outcomes == {"read", "changed"}


def test_numbers_rise_in_a_bucket_and_stay_gap_free_on_disk(any_store, env, path):
    for mark in (1, 2, 3):
        jobs.save(path, mark, env, overwrite=True)
    count = 2 if any_store.kind == "local" else 4
    files = [f"ckpt.data-0000{shard}-of-0000{count}" for shard in (0, 1)]
    assert any_store.files() == [*files, "ckpt.index"]


def test_numbers_wrap_before_six_digits(cloud_store):
    env, path = jobs.serial_env(cloud_store), cloud_store.url("ckpt")
    cloud_store.put("ckpt.data-00000-of-99998", b"left by a crash")
    for mark, count in ((1, 99999), (2, 2), (3, 3)):
        jobs.save(path, mark, env, overwrite=True)
        files = [f".data-0000{shard}-of-{count:05}" for shard in (0, 1)]
        assert (jobs.mark_at(path, env), jobs.names_at(path, env)) == (mark, [*files, ".index"])


def test_a_data_set_named_like_v1_shards_is_no_part_of_the_checkpoint(store):
    env, path = jobs.serial_env(store), store.url("train")
    store.put("train-00000-of-00001", bytes(100))
    jobs.save(path, 1, env)
    jobs.save(path, 2, env, overwrite=True)
    cb.delete(path + ".index", env=env)
    assert store.files() == ["train-00000-of-00001"]
