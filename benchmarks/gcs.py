"""Two GCS servers behind the simulated link.

The peer is cloudbundle held to one connection. `model` is a single data file, so any gain comes
from transfers within that file. The emulator answers one request at a time, which hides the gain;
our own stand-in has a thread for each.
"""

import uuid
from functools import partial

import moto_fixtures
from benchmarks.harness import Worker, behind_link, counted, race
from benchmarks.report import Row, print_rows

TITLE = "GCS over a simulated link"
_SERVERS = {
    "our stand-in": moto_fixtures.gcs_server,
    "gcp-storage-emulator": moto_fixtures.gcs_emulator,
}


def measure(settings):
    for name, serve in _SERVERS.items():
        rows = []
        for workload in ("model", "many"):
            with serve() as near, behind_link(near, settings.link) as far, Worker() as worker:
                rows += _measure(workload, worker, near, far)
        print_rows(f"{TITLE}: {name}", rows)
    return []


def _measure(workload, worker, near, far):
    bucket = near.new_bucket()
    worker("ours.save", workload, path=f"{bucket}/ckpt", options=near.storage_options)

    def run(job, path, **limits):
        options = far.storage_options | limits
        return counted(partial(worker, job, workload, path=path, options=options), far)

    def save(**limits):
        path = f"{bucket}/{uuid.uuid4().hex}"
        figures = run("ours.save", path, **limits)
        worker("ours.check", workload, path=path, options=near.storage_options)
        worker("ours.delete", workload, path=path, options=near.storage_options)
        return figures

    for work, job in (("load", partial(run, "ours.load", f"{bucket}/ckpt")), ("save", save)):
        found = race(ours=job, serial=partial(job, concurrency=1))
        yield Row(f"{work} `{workload}`", found["ours"], "one connection", found["serial"])
