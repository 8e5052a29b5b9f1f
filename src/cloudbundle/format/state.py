"""The `checkpoint` file, which names the checkpoints of a training folder."""

from __future__ import annotations

import threading
import warnings
from dataclasses import dataclass

from cloudbundle.errors import CorruptError, printable
from cloudbundle.format import wire
from cloudbundle.sizes import MIB

MAX_SIZE = 16 * MIB
_filters_mutex = threading.Lock()  # overlapping `catch_warnings` restore each other's filters


class EmptyStateError(CorruptError):
    """The state file can be parsed, but names no checkpoint."""


@dataclass(frozen=True)
class State:
    latest: str
    paths: tuple[str, ...] = ()
    """Oldest first."""
    timestamps: tuple[float, ...] = ()
    last_preserved: float = 0.0


def parse_state(data: bytes) -> State:
    from google.protobuf import text_format

    fix = "Mend or remove it, or give the checkpoint's own path."
    if len(data) >= MAX_SIZE:
        raise CorruptError(f"it is too large to be a state file. {fix}")
    try:
        with _filters_mutex, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about the lone backslashes of a typed Windows path
            message = text_format.Merge(data.decode("utf-8-sig"), wire.CheckpointState())
    except UnicodeError as error:
        raise CorruptError(f"the state file is not UTF-8 text. {fix}") from error
    except (text_format.Error, ValueError) as error:
        reason = printable(str(error)[:200])
        hint = " A backslash in a path must be written twice." * ("\\" in str(error))
        raise CorruptError(f"the state file cannot be parsed ({reason}).{hint} {fix}") from error
    if not message.model_checkpoint_path:
        raise EmptyStateError(f"the state file is empty, or has no model_checkpoint_path. {fix}")
    return State(
        message.model_checkpoint_path,
        tuple(message.all_model_checkpoint_paths),
        tuple(message.all_model_checkpoint_timestamps),
        message.last_preserved_timestamp,
    )


def format_state(state: State) -> bytes:
    from google.protobuf import text_format

    message = wire.CheckpointState(
        model_checkpoint_path=state.latest,
        all_model_checkpoint_paths=state.paths,
        all_model_checkpoint_timestamps=state.timestamps,
        last_preserved_timestamp=state.last_preserved,
    )
    return text_format.MessageToString(message, as_utf8=True).encode()
