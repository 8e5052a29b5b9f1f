"""The names of a checkpoint's files."""

from __future__ import annotations

import re

INDEX, META, STATE = ".index", ".meta", "checkpoint"
SAFETENSORS, SAFETENSORS_INDEX = ".safetensors", ".safetensors.index.json"
SAVED_MODEL_PREFIX = "variables/variables"

DATA = re.compile(r"(?s)(?P<prefix>.+)\.data-(?P<shard>[0-9]{5,10})-of-(?P<count>[0-9]{5,10})")
MEMBER = re.compile(r"(?s)(?P<prefix>.+)\.(?:index|meta|data-[0-9?*]+-of-[0-9?*]+|data-?\*|\*)")
V1_SHARD = re.compile(r"(?s)(?P<prefix>.+)(?<!\.data)-(?P<shard>[0-9]{5})-of-(?P<count>[0-9]{5})")
V1_PATTERN = re.compile(r"(?s)(?P<prefix>.+?)-(?:(?:\?{5}|\*)-of-(?P<count>[0-9]{5}|\?{5}|\*)|\*)")

# Endings of what an unfinished job leaves behind, as pieces of regular expressions.
RUN_RECORD = r"\.run-[0-9a-f]{16}-(?:claim-[0-9]+|plan|receipt-[0-9]+-[0-9a-f]+)"
COPY_NOTE = r"\.copy-[0-9a-f]{16}"
TF_ATOMIC_WRITE, TF_DATA_WRITE = r"\.tmp[0-9a-f]{32}", r"\.tempstate[0-9]+"
TF_SHARDED_SAVE = r"_temp(?:_[0-9a-f]{32})?/"
# Whatever looks like one is never read or copied. Deleting it takes an exact match of the above.
TEMPORARY = re.compile(
    rf"\.(?:tmp|run)-[0-9a-f]{{16}}|{COPY_NOTE}|(?:{TF_ATOMIC_WRITE}|{TF_DATA_WRITE})\Z"
    rf"|{TF_SHARDED_SAVE}part-[0-9]{{5}}[^/]*\Z"
)


def data_path(prefix: str, shard: int, count: int) -> str:
    return f"{prefix}.data-{shard:05d}-of-{count:05d}"


def data_count(prefix: str, path: str) -> int | None:
    """The N of a path that names one of this prefix's N data files."""
    match = DATA.fullmatch(path)
    return int(match["count"]) if match and match["prefix"] == prefix else None


def v1_path(prefix: str, shard: int, count: int) -> str:
    return f"{prefix}-{shard:05d}-of-{count:05d}"


def folder_of(path: str) -> str:
    """With its final slash."""
    return path[: path.rfind("/") + 1]


def as_folder(path: str) -> str:
    return path.removesuffix("/") + "/"


def is_root(path: str) -> bool:
    """Whether it is the top of a disk, bucket or host, where a suffix would name another one."""
    return path.endswith("/") and "/" not in path.split("://", 1)[-1].rstrip("/")


def base_of(path: str) -> str:
    return path[path.rfind("/") + 1 :]
