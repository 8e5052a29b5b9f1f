"""The read side of `tf.train`, with the same arguments and return types, on any URL.

Each function that takes a path also takes `storage_options=` or `env=`.
"""

from cloudbundle.train import dtypes, errors
from cloudbundle.train.dtypes import DType
from cloudbundle.train.reader import (
    CheckpointReader,
    NewCheckpointReader,
    list_variables,
    load_checkpoint,
    load_variable,
)
from cloudbundle.train.state import (
    checkpoint_exists,
    checkpoints_iterator,
    get_checkpoint_state,
    latest_checkpoint,
)

__all__ = [
    "CheckpointReader",
    "DType",
    "NewCheckpointReader",
    "checkpoint_exists",
    "checkpoints_iterator",
    "dtypes",
    "errors",
    "get_checkpoint_state",
    "latest_checkpoint",
    "list_variables",
    "load_checkpoint",
    "load_variable",
]


def __getattr__(name: str) -> object:
    """The dtypes and error classes, as in `train.float32` and `train.NotFoundError`."""
    for module in (dtypes, errors):
        if name in module.__all__:
            return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
