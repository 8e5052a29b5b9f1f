"""`cloudbundle ls`."""

from __future__ import annotations

from typing import Any

import click

from cloudbundle import api
from cloudbundle.cli.common import counted, json_flag, print_json, print_table, storage_flag
from cloudbundle.env import resolve
from cloudbundle.errors import CheckpointNotFoundError, printable
from cloudbundle.sizes import format_size


@click.command("ls")
@click.argument("path")
@click.option("--checkpoints", is_flag=True, help="List the checkpoints in the folder PATH.")
@click.option("--tree", is_flag=True, help="Show the object graph of a TF2 checkpoint.")
@json_flag
@storage_flag
def command(
    path: str, checkpoints: bool, tree: bool, as_json: bool, storage_options: dict[str, Any]
) -> None:
    """List the tensors of a checkpoint.

    \b
    Examples:
      cloudbundle ls s3://bucket/run/ckpt-900
      cloudbundle ls --checkpoints ./run
      cloudbundle ls --tree ./saved_model
      cloudbundle ls --json -o token=anon gs://public-bucket/model.ckpt
    """
    if tree and checkpoints:
        raise click.UsageError("--tree shows one checkpoint, so it cannot go with --checkpoints.")
    if tree:
        from cloudbundle.cli.tree import print_tree  # a plain listing must start quickly

        return print_tree(api.open(path, storage_options=storage_options), as_json)
    if checkpoints:
        return _list_checkpoints(path, as_json, storage_options)
    tensors = list(api.open(path, storage_options=storage_options).values())
    if as_json:
        return print_json(
            [
                {"name": t.name, "dtype": t.dtype_name, "shape": t.shape, "nbytes": t.nbytes}
                for t in tensors
            ]
        )
    rows = ((t.name, t.dtype_name, str(list(t.shape)), format_size(t.nbytes)) for t in tensors)
    print_table(("name", "dtype", "shape", "size"), rows)
    elements, size = sum(t.size for t in tensors), format_size(sum(t.nbytes for t in tensors))
    click.echo(f"{counted(len(tensors), 'tensor')}, {counted(elements, 'element')}, {size}")


def _list_checkpoints(folder: str, as_json: bool, storage_options: dict[str, Any]) -> None:
    found = api.list_checkpoints(folder, storage_options=storage_options)
    if not found:
        _, shown = resolve(folder, storage_options)
        raise CheckpointNotFoundError(
            "no checkpoint is in this folder. Check the path.", path=shown
        )
    if as_json:
        print_json(found)
    else:
        click.echo("\n".join(map(printable, found)))
