"""Disks that fail. The system calls are patched, since permissions do not bind root."""

import errno
import os

import pytest

from cloudbundle import errors
from cloudbundle.env import ABSENT, resolve
from cloudbundle.testing import Call, FaultEnv


def fail(monkeypatch, call, number):
    def failing(*arguments):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, call, failing)


@pytest.mark.parametrize(
    ("call", "number", "text"),
    [
        ("write", errno.ENOSPC, "disk is full"),
        ("fsync", errno.ENOSPC, "disk is full"),
        ("open", errno.EROFS, "read-only"),
        ("open", errno.EACCES, "permission denied"),
        ("replace", errno.EIO, "Check the path and the disk"),
    ],
)
def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch, call, number, text):
    env, path = resolve(tmp_path / "f")
    env.write(path, b"old")
    with monkeypatch.context() as patch, pytest.raises(errors.StorageError, match=text):
        fail(patch, call, number)
        env.write(path, b"new")
    assert (os.listdir(tmp_path), env.read(path)[0]) == (["f"], b"old")


def test_a_read_only_disk_is_not_a_missing_file(tmp_path, monkeypatch):
    env, path = resolve(tmp_path / "f")
    with monkeypatch.context() as patch, pytest.raises(errors.AccessDeniedError):
        fail(patch, "stat", errno.EACCES)
        env.exists(path)


def test_without_hard_links(tmp_path, monkeypatch):
    fail(monkeypatch, "link", errno.EPERM)
    env, path = resolve(tmp_path / "f")
    env.write(path, b"one", expect=ABSENT)
    with pytest.raises(errors.AlreadyExistsError):
        env.write(path, b"two", expect=ABSENT)
    with pytest.raises(errors.UnsupportedError):
        env.copy(path, path + "2")
    assert (os.listdir(tmp_path), env.read(path)[0]) == (["f"], b"one")


@pytest.mark.parametrize("after", [False, True])
def test_fault_env_fails_before_or_after(tmp_path, after):
    inner, path = resolve(tmp_path / "f")

    def hook(call):
        if call == Call("write", path, 3, after):
            raise errors.StorageError("injected")

    env = FaultEnv(inner, hook)
    with pytest.raises(errors.StorageError, match="injected"):
        env.write(path, b"new")
    assert env.exists(path) == after
    assert env.same_store(env) and not env.remote
