"""Every exception that cloudbundle raises on purpose."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class CloudBundleError(Exception):
    """The base class. `path` and `tensor` say where it went wrong, when that is known."""

    def __init__(self, message: str, *, path: str | None = None, tensor: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.path = path
        self.tensor = tensor

    def __str__(self) -> str:
        place = f"{printable(self.path)}: " if self.path else ""
        tensor = f"tensor {self.tensor!r}: " if self.tensor is not None else ""
        return place + tensor + "\n".join(map(printable, self.message.split("\n")))


class InvalidArgumentError(CloudBundleError, ValueError):
    """A path, name or option that cannot be used as given."""


class NotFoundError(CloudBundleError, FileNotFoundError):
    """A file or a bucket does not exist."""


class CheckpointNotFoundError(NotFoundError):
    """The path does not lead to exactly one checkpoint."""


class TensorNotFoundError(CloudBundleError, KeyError):
    """The checkpoint has no tensor of that name."""


class AlreadyExistsError(CloudBundleError, FileExistsError):
    """Something is already stored there, and replacing it was not asked for."""


class UnsupportedError(CloudBundleError):
    """A version, dtype, file format or storage feature that cannot be handled."""


class CorruptError(CloudBundleError):
    """Stored bytes are not what the format allows."""


class ChecksumError(CorruptError):
    """Stored bytes do not match their checksum."""


class TruncatedError(CorruptError):
    """A file ends before the bytes that should be in it."""


class MismatchError(CloudBundleError, ValueError):
    """Names, shapes, dtypes or slices that do not fit together."""


class StorageError(CloudBundleError, OSError):
    """The disk or the store failed."""


class AccessDeniedError(StorageError, PermissionError):
    """The credentials or the permissions do not allow it."""


class ChangedError(StorageError):
    """A file was replaced while it was in use."""


class OutcomeUnknownError(StorageError):
    """A write was sent, and whether it took effect could not be found out."""


@contextmanager
def naming(path: str, tensor: str | None = None) -> Iterator[None]:
    """Add the path and the tensor to errors from code that does not know them."""
    try:
        yield
    except CloudBundleError as error:
        error.path = error.path or path
        error.tensor = tensor if error.tensor is None else error.tensor
        raise


def printable(text: str) -> str:
    """The text with everything escaped that a terminal would act on or could not encode."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def some_of(items: Iterable[object], limit: int = 10) -> str:
    """A list for a message, cut short if it is long."""
    listed = list(items)
    rest = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(map(repr, listed[:limit])) + rest
