"""A state file steers no write or delete out of its folder."""

import contextlib

import pytest

import cloudbundle as cb


def prune(run, elsewhere):
    manager = cb.CheckpointManager(run, max_to_keep=1)
    for step in (2, 3):
        manager.save(step, {"w": step})


JOBS = {
    "delete": lambda run, _: cb.delete(run),
    "delete by the state file": lambda run, _: cb.delete(run / "checkpoint"),
    "move": lambda run, elsewhere: cb.copy(run, elsewhere, move=True),
    "merge": lambda run, elsewhere: cb.merge_bundles([run], elsewhere, delete_sources=True),
    "gc": lambda run, _: cb.gc(run, delete=True, older_than=0),
    "prune": prune,
    "sync": lambda run, elsewhere: cb.sync(run, elsewhere, overwrite=True),
    "save over": lambda run, _: cb.save(run, {"w": 0}, overwrite=True),
}


@pytest.mark.parametrize("absolute", [False, True])
@pytest.mark.parametrize("job", JOBS)
def test_a_checkpoint_outside_stays_as_it_was(tmp_path, job, absolute):
    run, victim = tmp_path / "run", tmp_path / "victim"
    cb.save(victim / "ckpt-1", {"w": 1})
    before = {file.name: file.read_bytes() for file in victim.iterdir()}
    recorded = (victim / "ckpt-1").as_posix() if absolute else "../victim/ckpt-1"
    run.mkdir()
    (run / "checkpoint").write_text(
        f'model_checkpoint_path: "{recorded}"\nall_model_checkpoint_paths: "{recorded}"\n'
        "all_model_checkpoint_timestamps: 5\n"
    )
    assert cb.load(run) == {"w": 1}
    with contextlib.suppress(cb.InvalidArgumentError, cb.CheckpointNotFoundError):
        JOBS[job](run, tmp_path / "elsewhere")
    assert {file.name: file.read_bytes() for file in victim.iterdir()} == before
