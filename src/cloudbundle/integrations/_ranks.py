"""Steps that the ranks of a torch.distributed group take together, and fail together."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch.distributed as dist

from cloudbundle.errors import CloudBundleError, InvalidArgumentError

T = TypeVar("T")
R = TypeVar("R")


class Ranks:
    """Without a process group, this process is the only rank."""

    def __init__(self, group: Any) -> None:
        joined = dist.is_available() and dist.is_initialized()
        self._group = group
        self.rank: int = dist.get_rank(group) if joined else 0
        self.size: int = dist.get_world_size(group) if joined else 1
        if self.rank < 0:
            raise InvalidArgumentError("this process is not in the group. Call on its ranks only.")
        self._leader = 0 if group is None else dist.get_global_rank(group, 0)

    def step(
        self,
        work: Callable[[], T],
        decide: Callable[[list[T]], Sequence[R]] = lambda results: [],
        undo: Callable[[], object] = lambda: None,
    ) -> Any:
        """Every rank works; then the first decides on an answer for each, or undoes a failure.

        An error in either is raised on all ranks, so that none is left waiting.
        """
        result, own_error = _attempt(work)
        reports = self._gather((result, self._portable(own_error)))
        replies = None
        if reports is not None:
            failure = next((error for _, error in reports if error), None)
            answers: Sequence[R | None] | None = None
            if failure:
                _attempt(undo)
            else:
                answers, own_error = _attempt(lambda: decide([one for one, _ in reports]))
                failure = self._portable(own_error)
            replies = [(answer, failure) for answer in answers or [None] * self.size]
        answer, failure = self._scatter(replies)
        if own_error or failure:
            raise own_error or failure
        return answer

    def _portable(self, error: Exception | None) -> CloudBundleError | None:
        """Other libraries' errors may not survive pickling."""
        if isinstance(error, CloudBundleError):
            message = f"on rank {self.rank}: {error.message}"
            return type(error)(message, path=error.path, tensor=error.tensor)
        if error:
            return CloudBundleError(f"on rank {self.rank}: {type(error).__name__}: {error}")
        return None

    def _gather(self, report: Any) -> list[Any] | None:
        if self.size == 1:
            return [report]
        reports = None if self.rank else [None] * self.size
        dist.gather_object(report, reports, dst=self._leader, group=self._group)
        return reports

    def _scatter(self, replies: list[Any] | None) -> Any:
        received = replies[:1] if replies else [None]
        if self.size > 1:
            dist.scatter_object_list(received, replies, src=self._leader, group=self._group)
        return received[0]


def _attempt(work: Callable[[], T]) -> tuple[T | None, Exception | None]:
    try:
        return work(), None
    except Exception as error:
        return None, error
