"""The state of the GCS fake: buckets of unversioned objects, changed atomically."""

import base64
import dataclasses
import hashlib
import threading
import time
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any

import crc32c

Json = dict[str, Any]

_WRITABLE_FIELDS = (
    "cacheControl",
    "contentDisposition",
    "contentEncoding",
    "contentLanguage",
    "contentType",
    "customTime",
    "kmsKeyName",
    "metadata",
    "storageClass",
)


class Refusal(Exception):
    """An error reply."""

    def __init__(self, status: int, reason: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.reason = reason


@dataclass(frozen=True)
class Blob:
    """Bytes, with the fields of the object resource that describes them."""

    data: bytes | memoryview
    fields: Json

    def replace(self, **fields: Any) -> "Blob":
        return dataclasses.replace(self, fields={**self.fields, **fields})


def new_blob(data: bytes | memoryview, claims: Json, *, components: int = 0) -> Blob:
    """A blob with the client's metadata. Refuses checksums that the data does not have."""
    fields: Json = {"size": str(len(data))}
    fields["crc32c"] = base64.b64encode(crc32c.crc32c(data).to_bytes(4, "big")).decode()
    if components:
        fields["componentCount"] = components
    else:
        fields["md5Hash"] = base64.b64encode(hashlib.md5(data).digest()).decode()
    for key, label in (("crc32c", "CRC32C"), ("md5Hash", "MD5 hash")):
        if key in fields and claims.get(key, fields[key]) != fields[key]:
            raise Refusal(
                400,
                "invalid",
                f'Provided {label} "{claims[key]}" doesn\'t match '
                f'calculated {label} "{fields[key]}".',
            )
    return with_metadata(Blob(data, fields), claims)


def with_metadata(blob: Blob, claims: Json) -> Blob:
    """The same bytes, with all of their writable fields replaced."""
    kept = {key: value for key, value in blob.fields.items() if key not in _WRITABLE_FIELDS}
    given = {key: claims[key] for key in _WRITABLE_FIELDS if claims.get(key)}
    defaults = {"contentType": "application/octet-stream", "storageClass": "STANDARD"}
    return Blob(blob.data, {**kept, **defaults, **given})


def check_conditions(blob: Blob | None, conditions: Json, side: str = "") -> None:
    """Apply `ifGenerationMatch` and its kin; `side="Source"` takes those of a copy's source."""
    for counter in ("Generation", "Metageneration"):
        actual = int(blob.fields[counter.lower()]) if blob else 0
        if int(conditions.get(f"if{side}{counter}Match", actual)) != actual:
            raise Refusal(412, "conditionNotMet", "A precondition of the request did not hold.")
        if int(conditions.get(f"if{side}{counter}NotMatch", -1)) == actual:
            raise Refusal(304, "notModified", "")


class Buckets:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._buckets: dict[str, dict[str, Blob]] = {}
        self._generation = 0

    def names(self) -> list[str]:
        return sorted(self._buckets)

    def create(self, bucket: str) -> None:
        with self.lock:
            if bucket in self._buckets:
                raise Refusal(409, "conflict", "The bucket exists already.")
            self._buckets[bucket] = {}

    def objects(self, bucket: str) -> dict[str, Blob]:
        if bucket not in self._buckets:
            raise Refusal(404, "notFound", "The specified bucket does not exist.")
        return self._buckets[bucket]

    def get(self, bucket: str, name: str, generation: str | int | None = None) -> Blob:
        blob = self.objects(bucket).get(name)
        if blob is None or (generation and str(generation) != blob.fields["generation"]):
            raise Refusal(404, "notFound", f"No such object: {bucket}/{name}")
        return blob

    def put(self, bucket: str, name: str, blob: Blob, conditions: Json) -> Blob:
        if not 0 < len(name.encode()) <= 1024 or name in (".", "..") or {"\r", "\n"} & set(name):
            raise Refusal(400, "invalid", "The specified object name is not valid.")
        with self.lock:
            objects = self.objects(bucket)
            check_conditions(objects.get(name), conditions)
            self._generation = max(self._generation + 1, time.time_ns() // 1000)
            now = datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.%f")[:-3] + "Z"
            objects[name] = blob.replace(
                kind="storage#object",
                id=f"{bucket}/{name}/{self._generation}",
                bucket=bucket,
                name=name,
                generation=str(self._generation),
                metageneration="1",
                etag=base64.b64encode(self._generation.to_bytes(8, "big")).decode(),
                timeCreated=now,
                updated=now,
            )
            return objects[name]

    def delete(self, bucket: str, name: str, query: Json) -> None:
        with self.lock:
            check_conditions(self.get(bucket, name, query.get("generation")), query)
            del self.objects(bucket)[name]

    def patch(self, bucket: str, name: str, changes: Json, query: Json) -> Blob:
        with self.lock:
            blob = self.get(bucket, name, query.get("generation"))
            check_conditions(blob, query)
            fields = {**blob.fields, **changes}
            if changes.get("metadata"):
                merged = {**blob.fields.get("metadata", {}), **changes["metadata"]}
                fields["metadata"] = {k: v for k, v in merged.items() if v is not None}
            metageneration = str(int(blob.fields["metageneration"]) + 1)
            blob = with_metadata(blob, fields).replace(metageneration=metageneration)
            self.objects(bucket)[name] = blob
            return blob

    def compose(self, bucket: str, name: str, request: Json, query: Json) -> Blob:
        sources = request.get("sourceObjects", [])
        if not 1 <= len(sources) <= 32:
            raise Refusal(400, "invalid", f"Compose takes 1 to 32 sources, not {len(sources)}.")
        with self.lock:
            blobs = [self.get(bucket, each["name"], each.get("generation")) for each in sources]
            for blob, source in zip(blobs, sources, strict=True):
                check_conditions(blob, source.get("objectPreconditions", {}))
            whole = new_blob(
                b"".join(blob.data for blob in blobs),
                request.get("destination") or {},
                components=sum(blob.fields.get("componentCount", 1) for blob in blobs),
            )
            whole = self.put(bucket, name, whole, query)
            if request.get("deleteSourceObjects"):
                for source_name in {source["name"] for source in sources} - {name}:
                    del self.objects(bucket)[source_name]
            return whole

    def move(self, bucket: str, source: str, target: str, query: Json) -> Blob:
        if source == target:
            raise Refusal(400, "invalid", "Source and destination object names must differ.")
        with self.lock:
            blob = self.get(bucket, source)
            check_conditions(blob, query, "Source")
            moved = self.put(bucket, target, blob, query)
            del self.objects(bucket)[source]
            return moved

    def page(self, bucket: str, query: Json) -> Json:
        """One page of a listing. Objects and prefixes both count towards its length."""
        prefix, delimiter = query.get("prefix", ""), query.get("delimiter")
        start, end = query.get("startOffset", ""), query.get("endOffset")
        with self.lock:
            objects = dict(self.objects(bucket))
        rows: dict[str, Blob | None] = {}
        for name, blob in objects.items():
            if name.startswith(prefix) and name >= start and (not end or name < end):
                cut = name.find(delimiter, len(prefix)) if delimiter else -1
                if cut < 0:
                    rows[name] = blob
                else:
                    rows[name[: cut + len(delimiter)]] = None
        after = bytes.fromhex(query.get("pageToken", "")).decode()
        names = sorted(name for name in rows if name > after)
        shown = names[: min(int(query.get("maxResults", 1000)), 1000)]
        page = {
            "kind": "storage#objects",
            "items": [blob.fields for name in shown if (blob := rows[name])],
            "prefixes": [name for name in shown if rows[name] is None],
            "nextPageToken": len(shown) < len(names) and shown[-1].encode().hex(),
        }
        return {key: value for key, value in page.items() if value}  # GCS omits empty fields.
