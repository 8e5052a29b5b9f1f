"""Staging a copy of a whole file, inside the store where that is possible."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing, suppress

from cloudbundle.dtypes import Array
from cloudbundle.engine.fetch import stream
from cloudbundle.engine.files import DataFiles
from cloudbundle.engine.upload import Uploader, discard
from cloudbundle.env.base import Env, Upload
from cloudbundle.errors import UnsupportedError
from cloudbundle.progress import Meter

Inspect = Callable[[Array], None]


def stage_file(
    files: DataFiles,
    shard: int,
    env: Env,
    path: str,
    *,
    durable: bool,
    budget: int,
    meter: Meter,
    inspect: Inspect | None = None,
) -> Upload:
    """`inspect` sees the bytes, in order, only if they have to pass through this process."""
    source = files.info(shard)
    if files.env.same_store(env):
        with suppress(UnsupportedError):
            upload = env.stage_copy(source, path, durable=durable)
            meter.advance(source.size)
            return upload
    upload = env.open_write(path, size_hint=source.size, durable=durable)
    try:
        pour(files, shard, env, upload, budget=budget, meter=meter, inspect=inspect)
    except BaseException:
        discard(env, [upload])
        raise
    return upload


def pour(
    files: DataFiles,
    shard: int,
    env: Env,
    upload: Upload,
    *,
    budget: int,
    meter: Meter,
    inspect: Inspect | None = None,
) -> None:
    """Stream a file into an upload and finish it. After a failure the upload is the caller's."""
    half = max(budget // 2, 1)
    uploader = Uploader(env, half, meter)
    try:
        uploader.begin(upload)
        with closing(stream(files, shard, half)) as chunks:
            for chunk in chunks:
                if inspect:
                    inspect(chunk)
                uploader.write(chunk.data)
        uploader.finish()
    finally:
        uploader.stop()
