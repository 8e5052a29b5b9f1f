"""TensorFlow checkpoints on local disk, S3 and GCS, without TensorFlow."""

from cloudbundle.api import (
    delete,
    exists,
    list_checkpoints,
    load,
    open,
    restore,
    restore_tensors,
    save,
)
from cloudbundle.bundle.merge import merge_bundles
from cloudbundle.bundle.reader import BundleReader
from cloudbundle.bundle.run import ShardReceipt
from cloudbundle.bundle.shard_commit import commit_shards
from cloudbundle.bundle.shard_writer import ShardWriter, write_shard
from cloudbundle.bundle.tensor import StoredSlice, Tensor
from cloudbundle.bundle.values import Slice
from cloudbundle.bundle.writer import BundleWriter
from cloudbundle.env.base import Env
from cloudbundle.errors import (
    AccessDeniedError,
    AlreadyExistsError,
    ChangedError,
    CheckpointNotFoundError,
    ChecksumError,
    CloudBundleError,
    CorruptError,
    InvalidArgumentError,
    MismatchError,
    NotFoundError,
    OutcomeUnknownError,
    StorageError,
    TensorNotFoundError,
    TruncatedError,
    UnsupportedError,
)
from cloudbundle.format.entry import Header
from cloudbundle.format.variants import Variant
from cloudbundle.ops.verify import VerifyReport, verify

__version__ = "0.1.0"

__all__ = [
    "AccessDeniedError",
    "AlreadyExistsError",
    "BundleReader",
    "BundleWriter",
    "ChangedError",
    "CheckpointNotFoundError",
    "ChecksumError",
    "CloudBundleError",
    "CorruptError",
    "Env",
    "Header",
    "InvalidArgumentError",
    "MismatchError",
    "NotFoundError",
    "OutcomeUnknownError",
    "ShardReceipt",
    "ShardWriter",
    "Slice",
    "StorageError",
    "StoredSlice",
    "Tensor",
    "TensorNotFoundError",
    "TruncatedError",
    "UnsupportedError",
    "Variant",
    "VerifyReport",
    "commit_shards",
    "delete",
    "exists",
    "list_checkpoints",
    "load",
    "merge_bundles",
    "open",
    "restore",
    "restore_tensors",
    "save",
    "verify",
    "write_shard",
]
