"""How time and memory grow with the job. Each size gets fresh processes."""

import tempfile
from functools import partial

from benchmarks.harness import Worker, race
from benchmarks.report import megabytes, print_table, seconds

TITLE = "Ten times the work, on local disk"


def measure(settings):
    lines = []
    for workload in ("model", "many", "strings", "slices"):
        small, big = _measure(workload, 1), _measure(workload, 10)
        for work in small:
            one, ten = small[work], big[work]
            times = seconds(one), seconds(ten), f"{ten['seconds'] / one['seconds']:.1f}x"
            added = [megabytes(run["rss_peak"] - run["rss_before"]) for run in (one, ten)]
            peak = f"{ten['rss_peak'] / one['rss_peak']:.1f}x"
            lines.append([f"{work} `{workload}`", *times, *added, peak])
    heading = ["Work", "Time", "At 10x", "Growth", "RSS added", "At 10x", "Growth of peak RSS"]
    print_table(TITLE, heading, lines)
    return []


def _measure(workload, scale):
    found = {}
    with tempfile.TemporaryDirectory() as folder:
        place = {"workload": workload, "scale": scale, "path": f"{folder}/ckpt"}
        job = "ours.save_sliced" if workload == "slices" else "ours.save"
        with Worker() as worker:
            first = worker(job, **place)

            def save():
                worker("ours.delete", **place)
                return worker(job, **place)

            found["save"] = first | {"seconds": race(ours=save)["ours"]["seconds"]}
        with Worker() as worker:
            load = partial(worker, "ours.load", **place)
            found["load"] = load() | {"seconds": race(ours=load)["ours"]["seconds"]}
    return found  # the memory is that of the first run, when nothing freed can be reused
