"""Reporting how far a transfer has come."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TypeAlias

Progress: TypeAlias = Callable[[int, int | None], object]
"""Called with the bytes done and the bytes in all, if known: from any thread, one at a time."""


class Meter:
    def __init__(self, progress: Progress | None = None, total: int | None = None) -> None:
        self.total = total
        self._progress = progress
        self._done = 0
        self._mutex = threading.Lock()

    def advance(self, size: int) -> None:
        if self._progress:
            with self._mutex:
                self._done += size
                total = None if self.total is None else max(self.total, self._done)
                self._progress(self._done, total)
