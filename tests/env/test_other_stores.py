"""HTTP, archives and the generic fallback."""

import base64
import logging
import pickle
import re
import traceback
import zipfile

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from cloudbundle import errors
from cloudbundle.env import resolve

DATA = bytes(range(256)) * 8


def serving(data, seen):
    def answer(request):
        seen.append(request)
        if "missing" in request.path:
            return 404, {}, b""
        if not (span := re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("Range", ""))):
            return 200, {"ETag": "v"}, data
        first, last = int(span[1]), min(int(span[2]), len(data) - 1)
        if first > last:
            return 416, {}, b""
        headers = {"ETag": "v", "Content-Range": f"bytes {first}-{last}/{len(data)}"}
        return 206, headers, data[first : last + 1]

    return answer


def test_http_keeps_the_login_and_the_signature_to_itself(scripted):
    seen, elsewhere = [], []
    url = scripted(serving(DATA, seen))
    env, path = resolve(url.replace("//", "//me:pw@") + "/a b?sig=x%2Fy", {"headers": {"K": "1"}})
    env = pickle.loads(pickle.dumps(env))
    info = env.read_into(path + ".index", 3, [buffer := bytearray(9)])
    assert (buffer, info.path, len(seen)) == (DATA[3:12], url + "/a b.index", 1)
    assert (seen[0].path, seen[0].headers["K"]) == ("/a%20b.index?sig=x%2Fy", "1")
    assert seen[0].headers["Authorization"] == "Basic " + base64.b64encode(b"me:pw").decode()
    assert env.stat(info.path) == info == env.read(info.path)[1]
    assert not env.exists(path + "missing")
    env.read(scripted(serving(DATA, elsewhere)) + "/f")
    assert (elsewhere[0].path, elsewhere[0].headers["Authorization"]) == ("/f", None)


def test_http_limits(scripted):
    env, path = resolve(scripted(serving(b"", [])) + "/f")
    assert env.read(path, limit=5)[0] == b""
    with pytest.raises(errors.TruncatedError):
        env.read_into(path, 0, [bytearray(1)])
    for call in (env.list, env.open_write, env.delete):
        with pytest.raises(errors.UnsupportedError):
            call(path)


@pytest.mark.parametrize("content_range", ["bytes 6-9/20", "bytes 4-9/20", "nonsense"])
def test_the_wrong_range_is_refused(scripted, content_range):
    env, path = resolve(scripted(lambda _: (206, {"Content-Range": content_range}, b"1234")) + "/f")
    with pytest.raises(errors.StorageError, match="Check proxies"):
        env.read_into(path, 4, [bytearray(4)])


@pytest.mark.parametrize("status", [403, 500, 302])
def test_a_signed_url_is_in_no_error_or_log(scripted, status, caplog):
    caplog.set_level(logging.DEBUG)
    url = scripted(lambda request: (status, {"Location": request.path}, b"")) + "/f?sig=hunter2"
    env, path = resolve(url, {"deadline": 0.3})
    with pytest.raises(errors.StorageError) as caught:
        env.read(path)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value)) + caplog.text


@pytest.mark.parametrize("outer", ["local", "minio", "http"])
def test_zip(tmp_path, outer, request, scripted):
    url, options = tmp_path / "run.zip", {}
    with zipfile.ZipFile(url, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("run/c[1].index", DATA)
        archive.writestr("run/c1.index", b"")
        archive.writestr("top", b"")
    if outer == "minio":
        server, packed = request.getfixturevalue("minio"), url.read_bytes()
        url, options = server.new_bucket() + "/run.zip", {"s3": server.storage_options}
        resolve(url, server.storage_options)[0].write(url, packed)
    elif outer == "http":
        url = scripted(serving(url.read_bytes(), [])) + "/run.zip?sig=1"
    env, path = resolve(f"zip://run/c[1]::{url}", options)
    env = pickle.loads(pickle.dumps(env))
    assert [info.path for info in env.list(path)] == ["zip://run/c[1].index"]
    assert len(list(env.list("zip://", recursive=True))) == 3
    for offset in (1000, 7):
        env.read_into(path + ".index", offset, [buffer := bytearray(9)])
        assert buffer == DATA[offset : offset + 9]
    assert not env.exists(path)
    with pytest.raises(errors.UnsupportedError, match="read-only"):
        env.write(path, b"")


def test_a_missing_or_broken_archive(tmp_path):
    with pytest.raises(errors.NotFoundError, match=r"a\.zip"):
        resolve(f"zip://c::{tmp_path}/a.zip")
    (tmp_path / "a.zip").write_bytes(b"not one")
    with pytest.raises(errors.StorageError, match="not a zip"):
        resolve(f"zip://c::{tmp_path}/a.zip")


def test_a_generic_refusal_is_not_a_missing_file():
    class Locked(MemoryFileSystem):
        def info(self, path):
            raise PermissionError(path)

    fsspec.register_implementation("locked", Locked, clobber=True)
    env, path = resolve("locked://me:hunter2@host/f?sig=hunter2")
    with pytest.raises(errors.AccessDeniedError) as caught:
        env.exists(path)
    assert caught.value.path == "locked://host/f"
