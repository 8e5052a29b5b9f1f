"""One safe path for each tensor name, and back. A path depends on no other name."""

from __future__ import annotations

import re
from urllib.parse import unquote

from cloudbundle.format.keys import to_key

SUFFIX = ".npy"

_EMPTY = "%"
_CONTINUED = "%+/"
_LONGEST = 240  # bytes; with the marks above and the escapes of `_WHOLE`, within a disk's 255

# Spelled out, since what `isprintable` says changes with the version of Python.
_ANYWHERE = re.compile(
    r'[%\\:*?\[\]<>"|\x00-\x1f\x7f-\x9f\u200b-\u200f\u2028-\u202e\u2060-\u206f\ufeff\udc80-\udcff]'
)
# Windows drops a final dot or space, and has devices. No folder may be named like a file.
_WHOLE = re.compile(
    r"[. ]\Z|\.(?=npy\Z)"
    r"|\A(?=(?:con|conin\$|conout\$|prn|aux|nul|(?:com|lpt)[0-9¹²³]) *(?:\.|\Z)).",
    re.IGNORECASE | re.ASCII,
)


def path_of(name: str) -> str:
    return "/".join(map(_part, name.split("/"))) + SUFFIX


def name_of(path: str) -> str | None:
    """None if no name has this path."""
    parts = path.removesuffix(SUFFIX).replace(_CONTINUED, "").split("/")
    name = "/".join("" if p == _EMPTY else unquote(p, errors="surrogateescape") for p in parts)
    return name if path_of(name) == path else None


def _part(part: str) -> str:
    runs = [_ANYWHERE.sub(_escape, part)]
    if len(runs[0].encode(errors="replace")) > _LONGEST:
        runs, size = [""], 0
        for character in part:
            escaped = _ANYWHERE.sub(_escape, character)
            length = len(escaped.encode(errors="replace"))
            if size + length > _LONGEST:
                runs.append("")
                size = 0
            runs[-1] += escaped
            size += length
    return _CONTINUED.join(_WHOLE.sub(_escape, run) for run in runs) or _EMPTY


def _escape(match: re.Match[str]) -> str:
    return "".join(f"%{byte:02X}" for byte in to_key(match[0]))
