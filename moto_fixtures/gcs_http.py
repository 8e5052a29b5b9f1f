"""A fake of the GCS JSON API, in memory: `python -m moto_fixtures.gcs_http PORT [--no-move]`.

It has no access control, versioning, batch calls or rate limits. `GET /unfinished/BUCKET`,
which GCS lacks, lists the resumable uploads that were neither finished nor cancelled.
"""

import json
import re
import sys
import threading
import uuid
from dataclasses import dataclass, field
from typing import ClassVar
from urllib.parse import parse_qsl, unquote, urlsplit

from .gcs_objects import Blob, Buckets, Json, Refusal, check_conditions, new_blob, with_metadata
from .http_base import Handler, LoopbackServer

_CHUNK_UNIT = 256 * 1024
_BUCKET = "/storage/v1/b/([^/]+)"
_OBJECT = _BUCKET + "/o/([^/]+)"
_ROUTES = [
    ("GET", "/storage/v1/b/?", "list_buckets"),
    ("POST", "/storage/v1/b/?", "create_bucket"),
    ("GET", _BUCKET + "/?", "get_bucket"),
    ("GET", _BUCKET + "/o/?", "list_objects"),
    ("GET HEAD", "(?:/download)?" + _OBJECT, "get_object"),
    ("PATCH", _OBJECT, "patch_object"),
    ("DELETE", _OBJECT, "delete_object"),
    ("POST", _OBJECT + "/compose", "compose"),
    ("POST", _OBJECT + "/rewriteTo/b/([^/]+)/o/([^/]+)", "rewrite"),
    ("POST", _OBJECT + "/moveTo/o/([^/]+)", "move"),
    ("POST PUT DELETE", "/upload" + _BUCKET + "/o", "upload"),
    ("GET", "/unfinished/([^/]+)", "list_unfinished"),
]


@dataclass
class Reply:
    body: Json | bytes | memoryview = b""
    status: int = 200
    headers: dict[str, str] = field(default_factory=dict)


@dataclass
class ResumableUpload:
    bucket: str
    name: str
    claims: Json
    conditions: Json
    data: bytearray = field(default_factory=bytearray)
    outcome: Json | Refusal | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)


class GcsHandler(Handler):
    buckets = Buckets()
    uploads: ClassVar[dict[str, ResumableUpload]] = {}
    can_move = True

    def serve(self) -> None:
        url = urlsplit(self.path)
        self.query = dict(parse_qsl(url.query))
        self.body = self.read_body()
        try:
            reply = self._route(url.path)
        except Refusal as refusal:
            reply = self._error(refusal)
        except (KeyError, ValueError) as error:
            reply = self._error(Refusal(400, "invalid", f"Malformed request: {error!r}"))
        body, headers = reply.body, reply.headers
        if isinstance(body, dict):
            body = json.dumps(body).encode()
            headers["Content-Type"] = "application/json; charset=UTF-8"
        self.send_head(reply.status, [*headers.items(), ("Content-Length", str(len(body)))])
        if self.command != "HEAD":
            self.wfile.write(body)

    def _route(self, path: str) -> Reply:
        for methods, pattern, action in _ROUTES:
            if self.command in methods.split() and (match := re.fullmatch(pattern, path)):
                return getattr(self, action)(*map(unquote, match.groups()))
        raise Refusal(404, "notFound", "Not Found")

    def _error(self, refusal: Refusal) -> Reply:
        status, message = refusal.status, str(refusal)
        if status == 304 or self.query.get("alt") == "media":  # Downloads fail in plain text.
            return Reply(message.encode(), status)
        detail = {"message": message, "domain": "global", "reason": refusal.reason}
        return Reply({"error": {"code": status, "message": message, "errors": [detail]}}, status)

    def _json(self) -> Json:
        return json.loads(self.body or b"{}") or {}

    def _claims(self, resource: Json) -> Json:
        """The new object's fields, with those that the query and X-Goog-Hash give."""
        claims = dict(resource)
        if key := self.query.get("kmsKeyName") or self.query.get("destinationKmsKeyName"):
            claims["kmsKeyName"] = key
        hashes = ",".join(self.headers.get_all("X-Goog-Hash", []))
        for kind, value in re.findall(r"(crc32c|md5)=([^,\s]+)", hashes):
            claims["md5Hash" if kind == "md5" else kind] = value
        return claims

    def list_buckets(self) -> Reply:
        items = [self.get_bucket(name).body for name in self.buckets.names()]
        return Reply({"kind": "storage#buckets", "items": items})

    def create_bucket(self) -> Reply:
        name = self._json()["name"]
        self.buckets.create(name)
        return self.get_bucket(name)

    def get_bucket(self, bucket: str) -> Reply:
        self.buckets.objects(bucket)
        return Reply(
            {"kind": "storage#bucket", "id": bucket, "name": bucket, "storageClass": "STANDARD"}
        )

    def list_objects(self, bucket: str) -> Reply:
        return Reply(self.buckets.page(bucket, self.query))

    def get_object(self, bucket: str, name: str) -> Reply:
        blob = self.buckets.get(bucket, name, self.query.get("generation"))
        check_conditions(blob, self.query)
        return self._download(blob) if self.query.get("alt") == "media" else Reply(blob.fields)

    def _download(self, blob: Blob) -> Reply:
        fields, size = blob.fields, len(blob.data)
        md5 = f",md5={fields['md5Hash']}" if "md5Hash" in fields else ""
        headers = {
            "Content-Type": fields["contentType"],
            "ETag": fields["etag"],
            "x-goog-generation": fields["generation"],
            "x-goog-metageneration": fields["metageneration"],
            "x-goog-hash": f"crc32c={fields['crc32c']}{md5}",
            "x-goog-stored-content-length": str(size),
            "x-goog-stored-content-encoding": "identity",
        }
        match = re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))
        first, last = match.groups() if match else ("", "")
        if not (first or last) or (first and last and int(last) < int(first)):
            return Reply(blob.data, 200, headers)  # HTTP says to ignore a malformed range.
        start = int(first) if first else max(size - int(last), 0)
        stop = min(int(last) + 1, size) if first and last else size
        if start >= size:
            return Reply(
                b"Request range not satisfiable", 416, {"Content-Range": f"bytes */{size}"}
            )
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
        return Reply(memoryview(blob.data)[start:stop], 206, headers)

    def patch_object(self, bucket: str, name: str) -> Reply:
        return Reply(self.buckets.patch(bucket, name, self._json(), self.query).fields)

    def delete_object(self, bucket: str, name: str) -> Reply:
        self.buckets.delete(bucket, name, self.query)
        return Reply(status=204)

    def compose(self, bucket: str, name: str) -> Reply:
        request = self._json()
        request["destination"] = self._claims(request.get("destination") or {})
        return Reply(self.buckets.compose(bucket, name, request, self.query).fields)

    def rewrite(self, bucket: str, source: str, target_bucket: str, target: str) -> Reply:
        with self.buckets.lock:
            blob = self.buckets.get(bucket, source, self.query.get("sourceGeneration"))
            check_conditions(blob, self.query, "Source")
            size = len(blob.data)
            step = int(self.query.get("maxBytesRewrittenPerCall", size))
            copied = min(int(self.query.get("rewriteToken", 0)) + step, size)
            reply: Json = {
                "kind": "storage#rewriteResponse",
                "totalBytesRewritten": str(copied),
                "objectSize": str(size),
                "done": copied == size,
            }
            if copied < size:
                return Reply({**reply, "rewriteToken": str(copied)})
            blob = with_metadata(blob, self._claims(self._json() or blob.fields))
            copy = self.buckets.put(target_bucket, target, blob, self.query)
            return Reply({**reply, "resource": copy.fields})

    def move(self, bucket: str, source: str, target: str) -> Reply:
        if not self.can_move:
            raise Refusal(400, "invalid", "This bucket does not support moving objects.")
        return Reply(self.buckets.move(bucket, source, target, self.query).fields)

    def upload(self, bucket: str) -> Reply:
        if "upload_id" in self.query:
            return self._resume(self.query["upload_id"])
        kind = self.query["uploadType"]
        if kind == "resumable":
            return self._start_resumable(bucket)
        if kind == "multipart":
            resource, data = _split_multipart(self.headers.get_boundary(""), self.body)
        else:
            resource, data = {"contentType": self.headers.get("Content-Type")}, self.body
        blob = new_blob(data, self._claims(resource))
        name = self.query.get("name") or resource["name"]
        return Reply(self.buckets.put(bucket, name, blob, self.query).fields)

    def _start_resumable(self, bucket: str) -> Reply:
        claims = {"contentType": self.headers.get("X-Upload-Content-Type"), **self._json()}
        name = self.query.get("name") or claims["name"]
        check_conditions(self.buckets.objects(bucket).get(name), self.query)
        upload_id = uuid.uuid4().hex
        self.uploads[upload_id] = ResumableUpload(bucket, name, self._claims(claims), self.query)
        location = f"http://{self.headers['Host']}{self.path}&upload_id={upload_id}"
        return Reply(headers={"Location": location, "X-GUploader-UploadID": upload_id})

    def _resume(self, upload_id: str) -> Reply:
        upload = self.uploads.get(upload_id)
        if upload is None:
            raise Refusal(404, "notFound", "No such upload.")
        with upload.lock:
            if upload.outcome is None and self.command == "DELETE":
                upload.outcome = Refusal(499, "clientClosedRequest", "The upload was cancelled.")
            elif upload.outcome is None and self._append(upload):
                try:
                    blob = new_blob(memoryview(upload.data), self._claims(upload.claims))
                    blob = self.buckets.put(upload.bucket, upload.name, blob, upload.conditions)
                    upload.outcome = blob.fields
                except Refusal as refusal:
                    upload.outcome = refusal.with_traceback(None)
            if upload.outcome is None:
                held = len(upload.data)
                return Reply(status=308, headers={"Range": f"bytes=0-{held - 1}"} if held else {})
            upload.data = bytearray()
            if isinstance(upload.outcome, Refusal):
                return self._error(upload.outcome)
            return Reply(upload.outcome)

    def _append(self, upload: ResumableUpload) -> bool:
        """Take in one chunk, and say whether the upload is now whole."""
        body, held = memoryview(self.body), len(upload.data)
        header = self.headers.get("Content-Range", f"bytes 0-{len(body) - 1}/{len(body)}")
        match = re.fullmatch(r"bytes (?:\*|(\d+)-(-?\d+))/(\*|\d+)", header)
        if match is None:
            raise Refusal(400, "invalid", "Failed to parse the Content-Range header.")
        start, stop = (int(match[1]), int(match[2]) + 1) if match[1] else (held, held)
        total = None if match[3] == "*" else int(match[3])
        if stop - start != len(body) or start > held or (total is not None and total < stop):
            raise Refusal(400, "invalid", f"{header} does not follow the {held} bytes received.")
        if body and stop != total:
            if len(body) < _CHUNK_UNIT:
                raise Refusal(400, "invalid", f"Only the last chunk may be under {_CHUNK_UNIT}.")
            body = body[: len(body) - stop % _CHUNK_UNIT]
        upload.data += body[held - start :]  # Bytes that are held already are never replaced.
        return len(upload.data) == total

    def list_unfinished(self, bucket: str) -> Reply:
        uploads = list(self.uploads.values())
        return Reply({"names": [u.name for u in uploads if u.bucket == bucket and not u.outcome]})


def _split_multipart(boundary: str, body: bytes) -> tuple[Json, memoryview]:
    """The resource and the data. Lines end as the first does, so a final CR stays in the data."""
    delimiter = b"--" + boundary.encode()
    first = body.index(delimiter) + len(delimiter)
    newline = b"\r\n" if body[first : first + 1] == b"\r" else b"\n"
    second = body.index(newline + delimiter, first)
    resource = json.loads(body[body.index(newline * 2, first) : second])
    start = body.index(newline * 2, second + len(newline)) + 2 * len(newline)
    if match := re.search(rb"(?i)content-type: *([^\r\n]+)", body[second:start]):
        resource.setdefault("contentType", match[1].decode())
    return resource, memoryview(body)[start : body.rindex(newline + delimiter + b"--")]


if __name__ == "__main__":
    GcsHandler.can_move = "--no-move" not in sys.argv
    LoopbackServer(int(sys.argv[1]), GcsHandler).serve_forever()
