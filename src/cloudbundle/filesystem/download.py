"""Writing the files of one `get` to local disk."""

from __future__ import annotations

import os
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from cloudbundle.env.base import temp_name
from cloudbundle.errors import AlreadyExistsError


class Download:
    def __init__(self, *, recursive: bool = False) -> None:
        self.recursive = recursive
        self._written: dict[str, list[tuple[str, str]]] = {}

    @contextmanager
    def create(self, path: str, tensor: str) -> Iterator[BinaryIO]:
        """The file appears only if the block ends well, since a checksum can fail last."""
        twins = self._written.setdefault(unicodedata.normalize("NFC", path).casefold(), [])
        # fsspec drops the folders of a list of sources, and some disks ignore case.
        for twin, other in twins:
            if other != tensor and os.path.exists(path) and os.path.samefile(twin, path):
                raise AlreadyExistsError(
                    f"another tensor, {other!r}, was just written to this file. "
                    "Get the two into different folders.",
                    path=path,
                    tensor=tensor,
                )
        folder = Path(path).parent
        folder.mkdir(parents=True, exist_ok=True)
        temp = folder / temp_name("")
        try:
            with temp.open("xb") as out:
                yield out
            temp.replace(path)
        finally:
            temp.unlink(missing_ok=True)
        twins.append((path, tensor))
