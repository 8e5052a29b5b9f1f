"""`cloudbundle latest`."""

from __future__ import annotations

from typing import Any

import click

from cloudbundle.cli.common import storage_flag
from cloudbundle.env import resolve
from cloudbundle.errors import CheckpointNotFoundError, printable
from cloudbundle.format import names
from cloudbundle.ops.history import newest_complete


@click.command("latest")
@click.argument("folder")
@storage_flag
def command(folder: str, storage_options: dict[str, Any]) -> None:
    """Print the path of the newest complete checkpoint in a training folder.

    One with a missing or short file is skipped, with a warning. If there is none, the exit
    status is 1.

    \b
    Examples:
      cloudbundle latest s3://bucket/run
      cloudbundle cp "$(cloudbundle latest ./run)" gs://bucket/best/
    """
    env, path = resolve(folder, storage_options)
    is_state = names.base_of(path) == names.STATE and env.exists(path)
    path = names.folder_of(path) if is_state else path.removesuffix("/") + "/"
    name = newest_complete(env, path)
    if name is None:
        raise CheckpointNotFoundError(
            "no complete checkpoint is directly in this folder. Check the path.", path=path
        )
    click.echo(printable(path + name))
