"""Local disk, through the operating system's own calls."""

from __future__ import annotations

import errno
import json
import os
import re
import stat
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

from cloudbundle.env.base import (
    ABSENT,
    TEMP_PATTERN,
    Buffer,
    Env,
    FileInfo,
    Settings,
    Upload,
    temp_name,
)
from cloudbundle.env.folder_lock import lock_folder
from cloudbundle.errors import (
    AccessDeniedError,
    AlreadyExistsError,
    ChangedError,
    CloudBundleError,
    InvalidArgumentError,
    NotFoundError,
    StorageError,
    TruncatedError,
    UnsupportedError,
)
from cloudbundle.sizes import MIB

_BINARY = getattr(os, "O_BINARY", 0)
_NO_WAIT = getattr(os, "O_NONBLOCK", 0)  # opening a named pipe would hang
_MAX_BUFFERS = 1024  # IOV_MAX on Linux and macOS
_MISSING = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR)


class LocalEnv(Env):
    """Stages in a temp file beside the target, and publishes by link or rename."""

    remote = False

    def __init__(self, **options: Any) -> None:
        # Pieces this small are still in the CPU's cache when their checksum is taken.
        defaults = Settings(concurrency=min(os.cpu_count() or 1, 8), request_size=MIB)
        self.settings = defaults.take(options)  # options for buckets mean nothing here

    def normalize(self, path: str) -> str:
        if not path or "\0" in path:
            raise InvalidArgumentError(f"{path!r} is not a path.")
        if url := re.match(r"\w\w+://", path):
            raise InvalidArgumentError(
                f"this Env serves local paths, not {url[0]}. Leave env= out."
            )
        path = os.path.expanduser(path)
        # abspath alone would resolve `link/..` by text, which is not where the system goes.
        absolute = os.path.realpath(path) if ".." in path.split("/") else os.path.abspath(path)
        is_folder = os.path.basename(path) in ("", ".", "..")
        return absolute.replace(os.sep, "/").rstrip("/") + "/" * is_folder

    def stat(self, path: str) -> FileInfo:
        with _translated(path):
            return _describe(path, os.stat(path))

    def list(self, prefix: str, *, recursive: bool = False) -> Iterator[FileInfo]:
        return self._list(prefix, recursive, frozenset())

    def _list(self, prefix: str, recursive: bool, above: frozenset[str]) -> Iterator[FileInfo]:
        folder, _, start = prefix.rpartition("/")
        try:
            with _translated(folder):
                names = [name for name in os.listdir(folder + "/") if name.startswith(start)]
        except NotFoundError:
            return
        above |= {os.path.realpath(folder)} if recursive else set()
        for name in names:
            path = f"{folder}/{name}"
            try:
                yield self.stat(path)
            except NotFoundError:  # a folder, or a file that has just gone
                if recursive and os.path.realpath(path) not in above:
                    yield from self._list(path + "/", recursive, above)

    def read_into(
        self, path: str, offset: int, buffers: Sequence[Buffer], *, version: str | None = None
    ) -> FileInfo:
        with _reading(path) as (descriptor, info):
            if version not in (None, info.version):
                raise ChangedError(
                    "the file was replaced after it was opened. Open it again.", path=path
                )
            for first in range(0, len(buffers), _MAX_BUFFERS):
                offset = _fill(descriptor, info, offset, buffers[first : first + _MAX_BUFFERS])
            return info

    def read(self, path: str, *, limit: int | None = None) -> tuple[bytes, FileInfo]:
        with _reading(path) as (descriptor, info), open(descriptor, "rb", closefd=False) as file:
            return file.read(info.size if limit is None else min(info.size, limit)), info

    def write(
        self, path: str, data: bytes, *, expect: str | None = None, durable: bool = True
    ) -> None:
        upload = self.open_write(path, durable=durable)
        try:
            upload.put(0, memoryview(data))
            upload.finish()
            if expect in (None, ABSENT):
                return upload.publish(path, replace=expect is None)
            with self.lock(path):
                if self.version(path) != expect:
                    raise ChangedError("another writer has changed the file.", path=path)
                upload.publish(path, replace=True)
        finally:
            upload.discard()

    def open_write(self, path: str, *, size_hint: int = 0, durable: bool = True) -> Upload:
        upload = _LocalUpload(self, _make_room(path, durable), self.settings.request_size, durable)
        upload.create()
        return upload

    def reopen(self, handle: str) -> Upload:
        with suppress(ValueError, TypeError):
            temp, part_size, durable, finished = json.loads(handle)
            # Handles are read from stored records, which must not lead us to delete other files.
            if re.search(TEMP_PATTERN + r"\Z", temp):
                return _LocalUpload(self, temp, part_size, durable, finished)
        raise InvalidArgumentError("this is not the handle of an upload to local disk.")

    def stage_copy(self, source: FileInfo, path: str, *, durable: bool = True) -> Upload:
        upload = _LocalUpload(self, _make_room(path, durable), 0, durable, finished=True)
        try:
            if not _link(os.path.realpath(source.path), upload.temp):
                raise UnsupportedError("a hard link cannot be made here.", path=path)
            if self.version(upload.temp) != source.version:
                raise ChangedError("the file was replaced while being copied.", path=source.path)
            if durable and os.name == "posix":  # elsewhere fsync needs a writable file
                with _reading(upload.temp) as (descriptor, _):
                    os.fsync(descriptor)
        except BaseException:
            upload.discard()
            raise
        return upload

    def delete(self, path: str) -> None:
        with suppress(NotFoundError), _translated(path):
            os.unlink(path)

    def lock(self, path: str) -> AbstractContextManager[bool]:
        return lock_folder(os.path.dirname(path), self.settings.deadline)

    def has_atomic_move(self, path: str) -> bool:
        return True

    def rename(self, source: str, target: str) -> None:
        with _translated(source):
            os.replace(source, target)

    def same_store(self, other: Env) -> bool:
        return isinstance(other, LocalEnv)


class _LocalUpload(Upload):
    def __init__(
        self, env: LocalEnv, temp: str, part_size: int, durable: bool, finished: bool = False
    ) -> None:
        self.part_size = part_size
        self.temp = temp
        self._env = env
        self._durable = durable
        self._finished = finished
        self._descriptor: int | None = None
        self._mutex = threading.Lock()

    def create(self) -> int:
        with self._mutex, _translated(self.temp):
            if self._descriptor is None:
                # A reopened upload may have been linked to a final name: never write through it.
                self._env.delete(self.temp)
                flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | _BINARY
                self._descriptor = os.open(self.temp, flags, 0o666)
            return self._descriptor

    def put(self, number: int, data: memoryview) -> None:
        descriptor = self.create() if self._descriptor is None else self._descriptor
        # File systems take one write to a file at a time, so the mutex costs nothing.
        with self._mutex, _translated(self.temp):
            os.lseek(descriptor, number * self.part_size, os.SEEK_SET)
            while data:
                data = data[os.write(descriptor, data) :]

    def finish(self) -> None:
        descriptor = self.create()
        with _translated(self.temp):
            # The kernel's own time stamps are too coarse to tell two quick saves apart.
            with suppress(OSError):
                os.utime(self.temp, ns=(time.time_ns(),) * 2)
            if self._durable:
                os.fsync(descriptor)
            self._close()
        self._finished = True

    def publish(self, path: str, *, replace: bool = False) -> None:
        with _translated(path):
            if replace:
                os.replace(self.temp, path)
            else:
                self._publish_new(path)
            if self._durable:
                _sync_folder(os.path.dirname(path))

    def _publish_new(self, path: str) -> None:
        # A link refuses to replace a file, and leaves the temp name for a repeated commit.
        try:
            if _link(self.temp, path):
                return
        except AlreadyExistsError:
            if os.path.samefile(self.temp, path):
                return
            raise
        with self._env.lock(path):
            if os.path.lexists(path):
                raise AlreadyExistsError("the file already exists.", path=path)
            os.replace(self.temp, path)

    def discard(self) -> None:
        with suppress(OSError):
            self._close()
        self._env.delete(self.temp)

    def handle(self) -> str:
        return json.dumps([self.temp, self.part_size, self._durable, self._finished])

    def _close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)


def _describe(path: str, status: os.stat_result) -> FileInfo:
    if not stat.S_ISREG(status.st_mode):
        raise NotFoundError("this is not a file.", path=path)
    version = f"{status.st_ino}-{status.st_mtime_ns}-{status.st_size}"
    return FileInfo(path, status.st_size, status.st_mtime, version)


@contextmanager
def _reading(path: str) -> Iterator[tuple[int, FileInfo]]:
    with _translated(path):
        descriptor = os.open(path, os.O_RDONLY | _BINARY | _NO_WAIT)
        try:
            yield descriptor, _describe(path, os.fstat(descriptor))
        finally:
            os.close(descriptor)


def _fill(descriptor: int, info: FileInfo, offset: int, buffers: Sequence[Buffer]) -> int:
    """Fill the buffers and return the offset after them."""
    try:
        size = sum([buffer.nbytes for buffer in buffers])
    except AttributeError:
        size = sum(memoryview(buffer).nbytes for buffer in buffers)
    end = offset + size
    if not size or (
        end <= info.size
        and hasattr(os, "preadv")
        and os.preadv(descriptor, buffers, offset) == size
    ):
        return end
    # Windows has no preadv, and elsewhere it stops short of 2 GiB.
    if end <= info.size:
        with open(descriptor, "rb", closefd=False) as file:
            file.seek(offset)
            if sum(map(file.readinto, buffers)) == size:
                return end
    raise TruncatedError(f"the file has {info.size} bytes, but {end} are needed.", path=info.path)


def _make_room(path: str, durable: bool) -> str:
    """Create the folders above `path`, and choose a temp name beside it."""
    missing, folder = [], os.path.dirname(path)
    while not os.path.isdir(folder) and folder != os.path.dirname(folder):
        missing.append(folder)
        folder = os.path.dirname(folder)
    for folder in reversed(missing):
        with _translated(folder):
            with suppress(FileExistsError):
                os.mkdir(folder)
            if not os.path.isdir(folder):
                raise StorageError("a file is in the way of this folder. Move it.", path=folder)
            if durable:
                _sync_folder(os.path.dirname(folder))
    return temp_name(path)


def _link(source: str, target: str) -> bool:
    """Make a hard link, or say that the file system will not."""
    with _translated(target):
        try:
            os.link(source, target)
        except OSError as error:
            if error.errno in (errno.EEXIST, errno.ENOSPC, errno.EIO, *_MISSING):
                raise
            return False
    return True


def _sync_folder(folder: str) -> None:
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except PermissionError:  # Windows cannot open a folder
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network file systems
            raise
    finally:
        os.close(descriptor)


@contextmanager
def _translated(path: str) -> Iterator[None]:
    try:
        yield
    except CloudBundleError:
        raise
    except OSError as error:
        raise _translate(error, path) from error


def _translate(error: OSError, path: str) -> CloudBundleError:
    # Windows reports opening a folder as a refusal.
    if error.errno in _MISSING or (os.name == "nt" and os.path.isdir(path)):
        return NotFoundError("no such file. Check the path.", path=path)
    if error.errno == errno.EEXIST:
        return AlreadyExistsError("the file already exists.", path=path)
    if error.errno in (errno.EACCES, errno.EPERM):
        return AccessDeniedError(
            "permission denied. Check that you may use the file, and that its folder is not "
            "read-only.",
            path=path,
        )
    if error.errno == errno.EROFS:
        return AccessDeniedError("the file system is read-only. Write elsewhere.", path=path)
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return StorageError("the disk is full. Free some space, or write elsewhere.", path=path)
    if error.errno == errno.EXDEV:
        return UnsupportedError("a move between devices is not atomic. Copy it.", path=path)
    return StorageError(f"{error.strerror or error}. Check the path and the disk.", path=path)
