"""The tests that every Env should pass."""

from __future__ import annotations

import gc
import multiprocessing
import pickle
import random
import re
import time
from contextlib import suppress
from typing import ClassVar

import pytest

from cloudbundle.env.base import ABSENT, TEMP_PATTERN, Env, Upload
from cloudbundle.errors import (
    AlreadyExistsError,
    ChangedError,
    CloudBundleError,
    NotFoundError,
    TruncatedError,
    UnsupportedError,
)
from cloudbundle.threads import run_all

_DATA = bytes(range(256)) * 4


def _stage(env: Env, path: str, data: bytes) -> Upload:
    upload = env.open_write(path, size_hint=len(data))
    _put_all(upload, data)
    return upload


def _put_all(upload: Upload, data: bytes) -> None:
    size, view = upload.part_size, memoryview(data)
    numbers = range(-(-len(data) // size))[::-1]
    run_all(lambda n: upload.put(n, view[n * size : (n + 1) * size]), numbers, 4)
    upload.finish()


def _names(env: Env, folder: str, start: str = "", *, recursive: bool = True) -> list[str]:
    """What is in the folder, hidden uploads included."""
    found = [info.path for info in env.list(folder + start, recursive=recursive)]
    found += [f"{upload.path} (unfinished)" for upload in env.unfinished_uploads(folder + start)]
    return sorted(path.removeprefix(folder) for path in found)


class EnvConformance:
    """Subclass this as `Test...`, with two fixtures: `env`, and `folder`, an empty one's path
    with a final `/`.
    """

    preconditions: ClassVar[bool] = True
    """False for a store that ignores conditions on writes. Those cases are then left out."""
    atomic_conditions: ClassVar[bool] = True
    """False for a store that checks conditions, but not atomically."""

    def __init_subclass__(cls) -> None:
        for name in vars(EnvConformance):
            conditional = name.startswith(("test_condition", "test_race")) and not cls.preconditions
            if conditional or (name.startswith("test_race") and not cls.atomic_conditions):
                setattr(cls, name, None)

    @pytest.mark.parametrize("data", [b"", b"\r", b"line\r\n--\r\n\r", _DATA], ids=len)
    def test_small_files_round_trip(self, env: Env, folder: str, data: bytes) -> None:
        env.write(folder + "new/folder/f", data)
        upload = _stage(env, folder + "g", data)
        upload.publish(folder + "g")
        upload.discard()
        for path in (folder + "new/folder/f", folder + "g"):
            got, info = env.read(path)
            assert (got, info.path, info.size) == (data, path, len(data))
            for limit in (0, 1, 5000):
                assert env.read(path, limit=limit)[0] == data[:limit]
        assert _names(env, folder) == ["g", "new/folder/f"]

    def test_all_calls_agree_on_the_version(self, env: Env, folder: str) -> None:
        path, seen = folder + "f", set()
        for data in (b"one", b"two"):
            env.write(path, data)
            infos = [env.stat(path), env.read(path)[1], *env.list(path)]
            infos += [env.read_into(path, 1, [bytearray(1)]), env.read_into(path, 0, [])]
            assert {(info.size, info.version) for info in infos} == {(3, env.version(path))}
            assert infos[0].mtime == 0 or abs(infos[0].mtime - time.time()) < 900
            seen.add(infos[0].version)
        assert len(seen - {ABSENT}) == 2

    def test_ranges_fill_any_buffers(self, env: Env, folder: str) -> None:
        data = random.Random(0).randbytes(700_000)
        env.write(folder + "f", data)
        buffers = [bytearray(n) for n in [0, 1, 300_000, 0, *[100] * 3000, 8]]
        env.read_into(folder + "f", 7, [*buffers[:-1], memoryview(buffers[-1]).cast("I", (2, 1))])
        assert b"".join(buffers) == data[7:600_016]

    def test_ranges_at_the_end(self, env: Env, folder: str) -> None:
        path = folder + "f"
        env.write(path, _DATA)
        env.read_into(path, 1023, [last := bytearray(1)])
        assert last == b"\xff"
        for offset in (0, 5, 1024, 2000):
            assert env.read_into(path, offset, [bytearray()]).size == 1024
        for offset in (1023, 1024, 2000):
            with pytest.raises(TruncatedError):
                env.read_into(path, offset, [bytearray(2)])

    @pytest.mark.parametrize("new", [_DATA[::-1], b"short"], ids=len)
    def test_a_pinned_read_never_mixes(self, env: Env, folder: str, new: bytes) -> None:
        env.write(folder + "f", _DATA)
        version = env.version(folder + "f")
        env.write(folder + "f", new)
        for buffers in ([bytearray(8)], []):
            with pytest.raises(ChangedError):
                env.read_into(folder + "f", 100, buffers, version=version)

    def test_missing_files_and_folders(self, env: Env, folder: str) -> None:
        env.write(folder + "dir/f", b"x")
        for path in (folder + "none", folder + "dir"):
            assert not env.exists(path)
            for call in (env.stat, env.read, lambda p: env.read_into(p, 0, [bytearray(1)])):
                with pytest.raises(NotFoundError):
                    call(path)
        env.delete(folder + "none")
        with suppress(CloudBundleError):
            env.delete(folder + "dir")
        assert _names(env, folder, "none/") == []
        assert _names(env, folder) == ["dir/f"]

    def test_listing_is_by_string_prefix(self, env: Env, folder: str) -> None:
        for name in ("c-1", "c-10", "c-1.d/x", "c-1.d/e/y", "d"):
            env.write(folder + name, b"x")
        assert _names(env, folder, "c-1", recursive=False) == ["c-1", "c-10"]
        assert _names(env, folder, "c-1.") == ["c-1.d/e/y", "c-1.d/x"]
        assert _names(env, folder, recursive=False) == ["c-1", "c-10", "d"]

    def test_nothing_is_stale(self, env: Env, folder: str) -> None:
        other = pickle.loads(pickle.dumps(env))
        env.write(folder + "a", b"1")
        assert _names(env, folder) == ["a"]
        other.write(folder + "a", b"123")
        other.write(folder + "b", b"")
        assert sorted(info.size for info in env.list(folder)) == [0, 3]
        assert env.read(folder + "a")[0] == b"123"
        other.delete(folder + "a")
        assert not env.exists(folder + "a")

    @pytest.mark.filterwarnings("ignore:.*fork")
    @pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="no fork")
    def test_it_works_after_fork(self, env: Env, folder: str) -> None:
        env.write(folder + "f", _DATA)
        child = multiprocessing.get_context("fork").Process(
            target=env.read, args=[folder + "f"], daemon=True
        )
        child.start()
        child.join(120)
        assert (child.exitcode, env.read(folder + "f")[0]) == (0, _DATA)

    @pytest.mark.parametrize("name", ["a[1]", "a*", "a?", "a#1", "a%31", "a+ 1", "a::1", "é&日"])
    def test_names_are_literal(self, env: Env, folder: str, name: str) -> None:
        env.write(folder + "a1", b"neighbour")
        upload = _stage(env, folder + name, b"ours")
        upload.publish(folder + name)
        upload.discard()
        assert env.read(folder + name)[0] == b"ours"
        assert _names(env, folder, name) == [name]
        env.delete(folder + name)
        assert _names(env, folder) == ["a1"]
        assert env.read(folder + "a1")[0] == b"neighbour"

    def test_parts_come_in_any_order(self, env: Env, folder: str) -> None:
        upload = env.open_write(folder + "f", size_hint=1)
        data = random.Random(1).randbytes(2 * upload.part_size + 5)
        _put_all(upload, data)
        assert not env.exists(folder + "f")
        assert all(re.search(TEMP_PATTERN + "$", info.path) for info in env.list(folder))
        upload.publish(folder + "f")
        upload.discard()
        assert env.read(folder + "f")[0] == data
        assert _names(env, folder) == ["f"]

    @pytest.mark.parametrize("finished", [False, True])
    def test_a_failed_write_leaves_nothing(self, env: Env, folder: str, finished: bool) -> None:
        env.write(folder + "f", b"old")
        upload = env.open_write(folder + "f")
        upload.put(0, memoryview(b"new"))
        if finished:
            upload.finish()
        upload.discard()
        upload.discard()
        assert env.read(folder + "f")[0] == b"old"
        assert _names(env, folder) == ["f"]

    def test_an_abandoned_upload_is_never_published(self, env: Env, folder: str) -> None:
        env.write(folder + "f", b"old")
        upload = env.open_write(folder + "f")
        handle = upload.handle()
        upload.put(0, memoryview(b"new"))
        del upload
        gc.collect(1)
        assert env.read(folder + "f")[0] == b"old"
        env.reopen(handle).discard()
        assert _names(env, folder) == ["f"]

    def test_a_discarded_upload_cannot_be_published(self, env: Env, folder: str) -> None:
        handle = _stage(env, folder + "f", _DATA).handle()
        env.reopen(handle).discard()
        with pytest.raises(NotFoundError):
            env.reopen(handle).publish(folder + "f")
        assert _names(env, folder) == []

    def test_publishing_can_be_handed_over_and_repeated(self, env: Env, folder: str) -> None:
        upload = _stage(env, folder + "f", _DATA)
        other = pickle.loads(pickle.dumps(env))
        other.reopen(upload.handle()).publish(folder + "f")
        other.reopen(upload.handle()).publish(folder + "f")
        upload.publish(folder + "f")
        upload.discard()
        assert env.read(folder + "f")[0] == _DATA
        assert _names(env, folder) == ["f"]

    def test_an_upload_resumes_with_other_bytes(self, env: Env, folder: str) -> None:
        first = env.open_write(folder + "f")
        handle = first.handle()
        first.put(0, memoryview(_DATA))
        second = env.reopen(handle)
        _put_all(second, _DATA[::-1])
        second.publish(folder + "f")
        second.discard()
        first.discard()
        assert env.read(folder + "f")[0] == _DATA[::-1]
        assert _names(env, folder) == ["f"]

    @pytest.mark.parametrize("name", ["f", "other"])
    @pytest.mark.parametrize("replace", [False, True])
    def test_publishing(self, env: Env, folder: str, name: str, replace: bool) -> None:
        if replace:
            env.write(folder + name, b"old")
        upload = _stage(env, folder + "f", _DATA)
        upload.publish(folder + name, replace=replace)
        upload.discard()
        assert env.read(folder + name)[0] == _DATA
        assert _names(env, folder) == [name]

    @pytest.mark.parametrize("name", ["f", "other"])
    def test_conditional_publish_refuses_equal_bytes(
        self, env: Env, folder: str, name: str
    ) -> None:
        ours, theirs = _stage(env, folder + "f", _DATA), _stage(env, folder + name, _DATA)
        theirs.publish(folder + name)
        with pytest.raises(AlreadyExistsError):
            ours.publish(folder + name)
        ours.discard()
        theirs.discard()
        assert _names(env, folder) == [name]

    def test_conditional_write(self, env: Env, folder: str) -> None:
        path = folder + "f"
        env.write(path, b"one", expect=ABSENT)
        for data in (b"one", b""):
            with pytest.raises(AlreadyExistsError):
                env.write(path, data, expect=ABSENT)
        first = env.version(path)
        env.write(path, b"two", expect=first)
        with pytest.raises(ChangedError):
            env.write(path, b"two", expect=first)
        assert env.read(path)[0] == b"two"
        assert _names(env, folder) == ["f"]

    def test_race_has_one_winner(self, env: Env, folder: str) -> None:
        def compete(upload: Upload) -> bool:
            try:
                upload.publish(folder + "f")
            except AlreadyExistsError:
                return False
            finally:
                upload.discard()
            return True

        won = run_all(compete, [_stage(env, folder + "f", bytes([n])) for n in range(6)], 6)
        assert won.count(True) == 1
        assert env.read(folder + "f")[0] == bytes([won.index(True)])

    @pytest.mark.parametrize("data", [b"", _DATA], ids=len)
    def test_copy_is_pinned_or_unsupported(self, env: Env, folder: str, data: bytes) -> None:
        env.write(folder + "a[1]", data)
        source = env.stat(folder + "a[1]")
        try:
            env.copy(source.path, folder + "b")
        except UnsupportedError:
            assert _names(env, folder) == ["a[1]"]
            return
        env.write(source.path, b"replaced")
        assert env.read(folder + "b")[0] == data
        with pytest.raises(ChangedError):
            env.stage_copy(source, folder + "c")
        assert _names(env, folder) == ["a[1]", "b"]

    def test_rename_works_as_declared(self, env: Env, folder: str) -> None:
        env.write(folder + "a", b"new")
        env.write(folder + "b", b"old")
        if env.has_atomic_move(folder + "b"):
            env.rename(folder + "a", folder + "b")
            assert (_names(env, folder), env.read(folder + "b")[0]) == (["b"], b"new")
        else:
            with pytest.raises(UnsupportedError):
                env.rename(folder + "a", folder + "b")
            assert (_names(env, folder), env.read(folder + "b")[0]) == (["a", "b"], b"old")

    def test_lock_is_reentrant_and_leaves_nothing(self, env: Env, folder: str) -> None:
        env.write(folder + "f", b"")
        with env.lock(folder + "f") as outer, env.lock(folder + "g") as inner:
            assert outer == inner
        assert _names(env, folder) == ["f"]
