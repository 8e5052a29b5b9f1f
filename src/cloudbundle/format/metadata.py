"""The metadata of a safetensors file, kept in a bundle in a field that TensorFlow skips."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress

from google.protobuf.message import DecodeError

from cloudbundle.format import wire
from cloudbundle.format.entry import Entry


def with_metadata(entry: Entry, metadata: Mapping[str, str]) -> Entry:
    """One entry carries it rather than the header, as entries survive a merge."""
    field = wire.EntryMetadata(json=json.dumps(dict(metadata)).encode())
    return entry._replace(extra=entry.extra + field.SerializeToString())


def metadata_of(entries: Iterable[Entry]) -> dict[str, str]:
    metadata: dict[str, str] = {}
    for extra in (entry.extra for entry in entries if entry.extra):
        with suppress(DecodeError, ValueError, RecursionError):  # others may use the number too
            found = json.loads(wire.EntryMetadata.FromString(extra).json)
            if isinstance(found, dict) and all(isinstance(text, str) for text in found.values()):
                json.dumps(found, ensure_ascii=False).encode()  # no lone surrogates
                metadata.update(found)
    return metadata
