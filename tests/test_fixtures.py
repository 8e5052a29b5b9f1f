"""The test infrastructure itself: other tests prove nothing if it is wrong."""

import base64
import http.client
import json
import os
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import crc32c
import fsspec
import ml_dtypes
import numpy as np
import pytest

from moto_fixtures.proxy import Fault, at_random, first
from tests.support import golden
from tests.support.oracle import OracleError

ROOT = Path(__file__).resolve().parents[1]
DATA = bytes(range(256)) * 4
slow = pytest.mark.slow


def filesystem(store):
    options = {"skip_instance_cache": True, "use_listings_cache": False, **store.options}
    return fsspec.core.url_to_fs(store.url(), **options)[0]


def checksum(data):
    return base64.b64encode(crc32c.crc32c(data).to_bytes(4, "big")).decode()


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.mark.parametrize(
    "kind", ["local", "s3", "gcs", "gcs-emulator", pytest.param("moto", marks=slow)]
)
def test_raw_access_and_fsspec_see_the_same_files(make_store, kind):
    store = make_store(kind)
    fs = filesystem(store)
    store.put("a/b c+[1]é", b"raw\r")
    fs.pipe_file(store.url("z"), b"fsspec")
    assert store.files() == ["a/b c+[1]é", "z"]
    assert fs.cat_file(store.url("a/b c+[1]é")) == b"raw\r"
    assert store.get("z") == b"fsspec"
    store.remove("z")
    with pytest.raises(FileNotFoundError):
        store.get("z")


def test_unfinished_uploads_are_listed(cloud_store):
    file = filesystem(cloud_store).open(cloud_store.url("big"), "wb", block_size=5 << 20)
    file.write(bytes(6 << 20))
    assert (cloud_store.files(), cloud_store.unfinished_uploads()) == ([], ["big"])
    file.close()
    assert (cloud_store.files(), cloud_store.unfinished_uploads()) == (["big"], [])


@slow
def test_a_subprocess_needs_only_the_environment(cloud_store):
    code = "import fsspec, sys; fsspec.url_to_fs(sys.argv[1])[0].pipe_file(sys.argv[1], b'hi')"
    environ = {**os.environ, **cloud_store.environ}
    subprocess.run([sys.executable, "-c", code, cloud_store.url("x")], env=environ, check=True)
    assert cloud_store.get("x") == b"hi"


def test_default_endpoints_are_closed_loopback_ports():
    for name in ("AWS_ENDPOINT_URL", "STORAGE_EMULATOR_HOST", "GCE_METADATA_HOST"):
        host, port = os.environ[name].removeprefix("http://").split(":")
        assert host == "127.0.0.1"
        assert not listens(int(port))


def test_a_server_dies_with_its_parent():
    code = "from moto_fixtures import *\nwith gcs_server() as s: print(s.port, flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], cwd=ROOT, **pipes) as parent:
        port = int(parent.stdout.readline())
        assert listens(port)
        parent.kill()
    deadline = time.monotonic() + 60
    while listens(port):
        assert time.monotonic() < deadline
        time.sleep(0.02)


@slow
@pytest.mark.parametrize(
    ("ci", "allowed", "summary"),
    [
        ("", "", "2 skipped"),
        ("true", "", "1 failed, 1 error"),
        ("true", "1", "2 skipped"),
        ("true", "corpus", "1 failed, 1 skipped"),
    ],
)
def test_skips_fail_in_ci(tmp_path, ci, allowed, summary):
    head = "from tests.support import require\n"
    (tmp_path / "test_module.py").write_text(head + "require(False, 'needs the corpus')")
    (tmp_path / "test_call.py").write_text(head + "def test(): require(False, 'needs MinIO')")
    options = ["-p", "tests.conftest", "--continue-on-collection-errors", str(tmp_path)]
    environ = {**os.environ, "CI": ci, "CLOUDBUNDLE_ALLOW_SKIPS": allowed, "PYTEST_ADDOPTS": ""}
    command = [sys.executable, "-m", "pytest", *options]
    done = subprocess.run(command, cwd=ROOT, env=environ, capture_output=True, text=True)
    assert f"= {summary} in" in done.stdout


class GcsBucket:
    """Raw calls on a new bucket. Each gives the status and the parsed reply."""

    def __init__(self, server):
        self.server = server
        self.name = server.new_bucket().removeprefix("gs://")
        self.objects = f"/storage/v1/b/{self.name}/o"

    def call(self, method, tail, body=None, headers=None, *, root=""):
        status, _, reply = self.server.request(method, root + self.objects + tail, body, headers)
        return status, json.loads(reply) if reply.startswith(b'{"') else reply

    def put(self, name, data, query="", headers=None):
        tail = f"?uploadType=media&name={name}&{query}"
        return self.call("POST", tail, data, headers, root="/upload")

    def read(self, name, query="", headers=None):
        return self.call("GET", f"/{name}?alt=media&{query}", None, headers, root="/download")

    def start(self, resource, query=""):
        path = f"/upload{self.objects}?uploadType=resumable&{query}"
        location = self.server.request("POST", path, resource)[1]["Location"]
        return location.removeprefix(self.server.endpoint)

    def send(self, upload, data, span):
        status, headers, _ = self.server.request(
            "PUT", upload, data, {"Content-Range": f"bytes {span}"}
        )
        return status, headers["Range"]


@pytest.fixture
def bucket(gcs):
    return GcsBucket(gcs)


class TestGcsFake:
    def test_one_of_many_rivals_creates_an_object(self, bucket):
        def create(n):
            return bucket.put("x", bytes([n]) * 100_000, "ifGenerationMatch=0")[0]

        with ThreadPoolExecutor(16) as pool:
            statuses = list(pool.map(create, range(16)))
        assert sorted(statuses) == [200] + [412] * 15
        assert bucket.read("x")[1][0] == statuses.index(200)

    def test_generations_pin_reads_writes_and_deletes(self, bucket):
        old = bucket.put("x", b"same")[1]["generation"]
        new = bucket.put("x", b"same", f"ifGenerationMatch={old}")[1]["generation"]
        assert bucket.read("x", f"generation={new}") == (200, b"same")
        assert bucket.read("x", f"generation={old}")[0] == 404
        assert bucket.read("x", f"ifGenerationMatch={old}")[0] == 412
        assert bucket.put("x", b"late", f"ifGenerationMatch={old}")[0] == 412
        assert bucket.call("DELETE", f"/x?ifGenerationMatch={old}")[0] == 412
        assert bucket.call("DELETE", f"/x?ifGenerationMatch={new}")[0] == 204
        assert bucket.put("x", b"late", f"ifGenerationMatch={new}")[0] == 412

    def test_ranges(self, bucket):
        bucket.put("x", b"0123456789")
        spans = {"2-4": b"234", "8-99": b"89", "7-": b"789", "-2": b"89"}
        for span, data in spans.items():
            assert bucket.read("x", headers={"Range": f"bytes={span}"}) == (206, data)
        assert bucket.read("x", headers={"Range": "bytes=10-"})[0] == 416

    def test_a_wrong_checksum_stores_nothing(self, bucket):
        assert bucket.put("x", b"a", headers={"X-Goog-Hash": f"crc32c={checksum(b'b')}"})[0] == 400
        upload = bucket.start({"name": "x", "crc32c": checksum(b"b")})
        assert bucket.send(upload, b"a", "0-0/1")[0] == 400
        assert bucket.read("x")[0] == 404

    @pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
    def test_a_multipart_upload_keeps_a_final_cr(self, bucket, newline):
        data = b"\r\n\r\n\n\n\r"
        resource = {"name": "x", "crc32c": checksum(data), "metadata": {"k": "v"}}
        lines = [b"--B", b"Content-Type: application/json", b"", json.dumps(resource).encode()]
        lines += [b"--B", b"Content-Type: a/b", b"", data, b"--B--"]
        headers = {"Content-Type": "multipart/related; boundary=B"}
        body = newline.join(lines)
        _, stored = bucket.call("POST", "?uploadType=multipart", body, headers, root="/upload")
        assert (stored["metadata"], bucket.read("x")[1]) == ({"k": "v"}, data)

    def test_a_resumable_upload_checks_its_precondition_at_the_end(self, bucket):
        unit = 256 * 1024
        upload = bucket.start({"name": "x"}, "ifGenerationMatch=0")
        assert bucket.send(upload, bytes(unit + 5), f"0-{unit + 4}/*") == (308, "bytes=0-262143")
        bucket.put("x", b"rival")
        assert bucket.send(upload, b"z", f"{unit}-{unit}/{unit + 1}")[0] == 412
        assert bucket.read("x")[1] == b"rival"

    def test_a_cancelled_upload_cannot_finish(self, bucket):
        upload = bucket.start({"name": "x"})
        assert bucket.server.request("DELETE", upload)[0] == 499
        assert bucket.send(upload, b"z", "0-0/1")[0] == 499
        assert bucket.read("x")[0] == 404

    def test_compose(self, bucket):
        part = {"name": "p", "generation": bucket.put("p", b"ab")[1]["generation"]}
        request = {"sourceObjects": [part] * 32, "destination": {"metadata": {"k": "v"}}}
        _, whole = bucket.call("POST", "/w/compose?ifGenerationMatch=0", request)
        assert (whole["crc32c"], whole["metadata"]) == (checksum(b"ab" * 32), {"k": "v"})
        assert bucket.call("POST", "/w/compose?ifGenerationMatch=0", request)[0] == 412
        assert bucket.call("POST", "/w/compose", {"sourceObjects": [part] * 33})[0] == 400
        bucket.put("p", b"changed")
        assert bucket.call("POST", "/w/compose", request)[0] == 404

    @pytest.mark.parametrize("verb", ["moveTo", "rewriteTo/b/{}"])
    def test_move_and_rewrite_check_both_ends(self, bucket, verb):
        generation = bucket.put("a", b"new")[1]["generation"]
        bucket.put("b", b"old")
        path = f"/a/{verb.format(bucket.name)}/o/b"
        assert bucket.call("POST", f"{path}?ifGenerationMatch=0")[0] == 412
        assert bucket.call("POST", f"{path}?ifSourceGenerationMatch=1")[0] == 412
        assert bucket.call("POST", f"{path}?ifSourceGenerationMatch={generation}")[0] == 200
        assert bucket.read("b")[1] == b"new"
        assert bucket.read("a")[0] == (404 if verb == "moveTo" else 200)

    def test_move_can_be_switched_off(self, gcs_no_move):
        bucket = GcsBucket(gcs_no_move)
        bucket.put("a", b"")
        assert bucket.call("POST", "/a/moveTo/o/b")[0] == 400

    def test_listing_pages(self, bucket):
        for name in ("d/a", "d/b/1", "d/b/2", "d/c", "e"):
            bucket.put(name, b"")
        query = "?prefix=d/&delimiter=/&maxResults=2"
        _, page = bucket.call("GET", query)
        assert ([item["name"] for item in page["items"]], page["prefixes"]) == (["d/a"], ["d/b/"])
        _, page = bucket.call("GET", f"{query}&pageToken={page['nextPageToken']}")
        assert [item["name"] for item in page["items"]] == ["d/c"]
        assert "nextPageToken" not in page


class TestProxy:
    def test_records_requests_and_bytes(self, cloud_store):
        store = cloud_store.proxied()
        fs = filesystem(store)
        fs.pipe_file(store.url("x"), DATA * 3000)
        assert [request.is_upload for request in store.proxy.requests] == [True]
        assert store.proxy.bytes_up >= len(DATA) * 3000
        store.proxy.clear()
        assert fs.cat_file(store.url("x"), start=1024, end=None) == DATA * 2999
        (request,) = [request for request in store.proxy.requests if request.is_download]
        assert (request.status, request.bytes_down) == (206, len(DATA) * 2999)

    @pytest.mark.parametrize("fault", [500, 503, 429, Fault.DROP, Fault.RESET, Fault.LOSE_REPLY])
    @slow
    def test_real_clients_retry_transient_faults(self, cloud_store, fault):
        cloud_store.put("x", DATA)
        store = cloud_store.proxied(rule=first(1, fault))
        assert filesystem(store).cat_file(store.url("x"), start=1, end=900) == DATA[1:900]
        assert [request.fault for request in store.proxy.requests] == [fault, None]

    def test_relays_a_refusal_that_comes_before_the_body_ends(self, make_store):
        front = make_store("minio").proxied().proxy
        assert front.request("PUT", "/unsigned/x", bytes(32 << 20))[0] in (403, 404)

    def test_spoils_downloads(self, cloud_store):
        cloud_store.put("x", DATA)
        store = cloud_store.proxied(rule=lambda _: Fault.IGNORE_RANGE)
        fs = filesystem(store)
        assert fs.cat_file(store.url("x"), start=1, end=4) == DATA
        store.proxy.rule = lambda _: Fault.FLIP_DOWN
        assert fs.cat_file(store.url("x"), start=1, end=4) == bytes([1, 3, 3])

    def test_spoils_uploads(self, make_store):
        store = make_store("gcs").proxied(rule=lambda _: Fault.FLIP_UP)
        filesystem(store).pipe_file(store.url("x"), b"aa")
        assert store.get("x") == b"a`"

    @pytest.mark.parametrize(("fault", "status"), [(Fault.LOSE_REPLY, 200), (Fault.DROP, 404)])
    def test_a_lost_reply_differs_from_a_lost_request(self, make_store, fault, status):
        front = make_store("gcs").proxied().proxy
        bucket = GcsBucket(front)
        front.rule = first(1, fault)
        with pytest.raises(ConnectionError):
            bucket.put("x", DATA)
        assert bucket.read("x")[0] == status

    @pytest.mark.parametrize("fault", [Fault.STALL, Fault.STALL_BODY])
    def test_stalls(self, make_store, fault):
        front = make_store("gcs").proxied(rule=first(1, fault)).proxy
        connection = http.client.HTTPConnection("127.0.0.1", front.port, timeout=0.2)
        connection.request("GET", "/storage/v1/b")
        with pytest.raises(TimeoutError):
            connection.getresponse().read()
        connection.close()

    def test_stays_down(self, make_store):
        front = make_store("gcs").proxied(rule=first(1, Fault.DOWN)).proxy
        for _ in range(3):
            with pytest.raises(ConnectionError):
                front.new_bucket()

    def test_counts_concurrency(self, make_store):
        front = make_store("gcs").proxied().proxy
        for _ in range(5):
            front.new_bucket()
        assert front.peak_concurrency == 1

        def hold_until_all_have_come(_):
            while len(front.requests) < 9:
                time.sleep(0.005)

        front.rule = hold_until_all_have_come
        threads = [threading.Thread(target=front.new_bucket) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert front.peak_concurrency == 4

    def test_a_seed_fixes_the_faults(self):
        runs = [list(map(at_random(0.1, seed=seed), range(1000))) for seed in (1, 1, 2)]
        assert runs[0] == runs[1] != runs[2]
        assert 850 < runs[0].count(None) < 950


@slow
class TestOracle:
    def test_values_travel_both_ways(self, tf_oracle, tmp_path):
        arrays = {
            "bfloat16": np.array([[1.5, -2]], ml_dtypes.bfloat16),
            "empty": np.zeros((0, 2), "int64"),
            "qint8": np.array([-3, 4], "i1").view([("qint8", "i1")]),
            "scalar": np.array(b"a\0", object),
        }
        tf_oracle.save(tmp_path / "ckpt", arrays)
        loaded = tf_oracle.load(tmp_path / "ckpt")
        assert list(loaded) == list(arrays)
        for name, array in arrays.items():
            np.testing.assert_array_equal(loaded[name], array, strict=True)

    def test_merges_slices(self, tf_oracle, tmp_path):
        parts = [tmp_path / "a", tmp_path / "b"]
        for n, part in enumerate(parts):
            tf_oracle.save(part, [("w", np.array([n + 5.0]), f"2 {n},1")])
        tf_oracle.merge(parts, tmp_path / "ckpt")
        assert tf_oracle.load(tmp_path / "ckpt")["w"].tolist() == [5, 6]
        assert tf_oracle.restore(tmp_path / "ckpt", "w", "float64", "2 1,1").tolist() == [6]

    def test_errors_come_back(self, tf_oracle):
        with pytest.raises(OracleError, match="InvalidArgumentError"):
            tf_oracle.run("tf.reshape([1, 2], [3])")
        assert tf_oracle.run("print('noise'); result = tf.constant(x) + 1", x=np.int8(1)) == 2

    @pytest.mark.parametrize(
        "record", golden.params(lambda r: not {"TF cannot join", "merge input"} & set(r.traits))
    )
    def test_golden_files_hold_what_is_expected(self, tf_oracle, record):
        record.check(tf_oracle.load(record.prefix))
