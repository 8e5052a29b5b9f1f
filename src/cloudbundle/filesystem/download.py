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
        self._written: dict[str, list[str]] = {}

    @contextmanager
    def create(self, path: str) -> Iterator[BinaryIO]:
        """The file appears only if the block ends well, since a checksum can fail last."""
        twins = self._written.setdefault(unicodedata.normalize("NFC", path).casefold(), [])
        for twin in twins:
            if twin != path and os.path.exists(path) and os.path.samefile(twin, path):
                raise AlreadyExistsError(
                    f"this disk does not tell it from {twin!r}, which is another tensor. "
                    "Get the two into different folders.",
                    path=path,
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
        twins.append(path)
