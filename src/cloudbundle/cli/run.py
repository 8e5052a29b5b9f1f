"""`cloudbundle run`."""

from __future__ import annotations

import builtins
import os
import sys
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any

import click

from cloudbundle.cli import common


@click.command(
    "run",
    context_settings={"allow_interspersed_args": False},
    short_help="Run a script that reads checkpoints, without TensorFlow.",
)
@click.argument("script", type=click.Path(exists=True, dir_okay=False))
@click.argument("args", nargs=-1)
@common.storage_flag
def command(script: str, args: tuple[str, ...], storage_options: dict[str, Any]) -> None:
    """Run a Python script unchanged, with a stand-in for TensorFlow that reads checkpoints.

    The stand-in has tf.train's read functions, tf.errors and the dtypes. Everything after SCRIPT
    belongs to the script, and its exit code is the command's.

    \b
    Examples:
      cloudbundle run convert.py --checkpoint s3://bucket/bert/model.ckpt --out bert.pt
      cloudbundle run -o anon=true inspect_weights.py s3://bucket/run
    """
    from cloudbundle.train import opening, stand_in

    opening.url_options.update(storage_options)
    sys.argv = [script, *args]
    if not getattr(sys.flags, "safe_path", sys.flags.isolated):  # else Python adds no folder
        sys.path[0] = os.path.dirname(os.path.realpath(script))
    stand_in.install()
    _run_as_main(os.path.abspath(script))


def _run_as_main(path: str) -> None:
    """Unlike with runpy, the module stays `__main__` for threads and exit handlers."""
    loader, main = SourceFileLoader("__main__", path), ModuleType("__main__")
    vars(main).update(__file__=path, __loader__=loader, __cached__=None, __builtins__=builtins)
    sys.modules["__main__"] = main
    try:
        exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))
    except Exception as error:  # shown as Python would, from the script's own frame on
        frames = error.__traceback__ and error.__traceback__.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        sys.exit(1)
