import contextlib
import threading

import pytest

from cloudbundle.env import resolve
from moto_fixtures.http_base import Handler, LoopbackServer
from moto_fixtures.proxy import proxy


class Link:
    """An Env behind a proxy, and a second one that goes straight to the same bucket."""

    def __init__(self, front, bucket, **options):
        self.front = front
        self.env, self.path = resolve(bucket + "/f", {**front.storage_options, **options})
        self.direct = resolve(bucket, front.upstream.storage_options)[0]
        self.folder = bucket + "/"

    def stage(self, data, env=None, name="f"):
        upload = (env or self.env).open_write(self.folder + name, size_hint=1)
        for number, start in enumerate(range(0, len(data), upload.part_size)):
            upload.put(number, memoryview(data)[start : start + upload.part_size])
        upload.finish()
        return upload

    def stored(self):
        return self.direct.read(self.path)[0]

    def names(self):
        """Files and unfinished uploads."""
        found = [*self.direct.list(self.folder), *self.direct.unfinished_uploads(self.folder)]
        return sorted(item.path.removeprefix(self.folder) for item in found)


@pytest.fixture(scope="session")
def proxy_for():
    """One proxy for each server, since a new address costs a new client."""
    with contextlib.ExitStack() as stack:
        fronts = {}

        def find(server):
            if server.port not in fronts:
                fronts[server.port] = stack.enter_context(proxy(server))
            return fronts[server.port]

        yield find


@pytest.fixture
def make_link(request, proxy_for):
    def make(kind, **options):
        server = request.getfixturevalue(kind)
        bucket, front = server.new_bucket(), proxy_for(server)
        front.rule, front.down = None, False
        front.clear()
        return Link(front, bucket, **{"deadline": 60, **options})

    return make


@pytest.fixture(params=["minio", "gcs"])
def kind(request):
    return request.param


@pytest.fixture
def link(make_link, kind):
    return make_link(kind)


@pytest.fixture
def scripted():
    """Starts a server whose `answer(request)` gives (status, headers, body). Gives its URL."""
    with contextlib.ExitStack() as stack:

        def start(answer):
            class Scripted(Handler):
                def serve(self):
                    self.body = self.read_body()
                    status, headers, body = answer(self)
                    self.send_head(status, [*{"Content-Length": len(body), **headers}.items()])
                    if self.command != "HEAD":
                        self.wfile.write(body)

            server = stack.enter_context(LoopbackServer(0, Scripted))
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            stack.callback(server.shutdown)
            return f"http://127.0.0.1:{server.server_address[1]}"

        yield start
