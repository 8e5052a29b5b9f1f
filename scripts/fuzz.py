"""Fuzz the parsers with malformed files, for a number of CPU minutes each. Needs Linux.

    python scripts/fuzz.py                          ten minutes for each parser
    python scripts/fuzz.py --minutes 1 index v1     only these
    python scripts/fuzz.py --logs DIR               go on from the totals that DIR holds

A find does not end the run. Its traceback and its files are kept in the log folder, once for
each kind, and the exit status is 1. Needing over 1 GiB or 10 CPU seconds counts as a find.
"""

import argparse
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MEMORY_CAP = 1 << 30
HANG_SECONDS = 10
ROUND_SECONDS = 60


class Hang(BaseException):
    pass


def totals(logs, parser):
    """CPU seconds and examples so far."""
    ledger = logs / f"{parser}.jsonl"
    lines = ledger.read_text().splitlines() if ledger.exists() else []
    batches = [json.loads(line) for line in lines]
    return sum(b["seconds"] for b in batches), sum(b["examples"] for b in batches)


def keep_find(logs, name, report, folder):
    home = logs / "finds" / name
    if not home.exists():
        shutil.copytree(folder, home)
        (home / "report.txt").write_text(report, errors="backslashreplace")
        print(f"Found {home}", flush=True)


def fuzz(target, logs, folder, seconds):
    """One round, in this process."""
    from hypothesis import HealthCheck, Phase, given, settings, strategies
    from hypothesis.errors import HypothesisException

    def hang(*_):
        raise Hang

    @settings(
        max_examples=200,
        database=None,
        deadline=None,
        derandomize=False,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(strategies.data())
    def batch(data):
        nonlocal examples
        signal.setitimer(signal.ITIMER_PROF, HANG_SECONDS)
        try:
            target(data.draw, folder)
        except HypothesisException:
            raise
        except (Exception, Hang) as error:
            frames = traceback.extract_tb(error.__traceback__)
            last = [frame for frame in frames if frame.filename.startswith(str(ROOT))][-1]
            name = f"{target.__name__}-{type(error).__name__}-{last.name.strip('<>')}-{last.lineno}"
            keep_find(logs, name, traceback.format_exc(), folder)
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
        examples += 1

    signal.signal(signal.SIGPROF, hang)
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP))
    end = time.process_time() + seconds
    while (start := time.process_time()) < end:
        examples = 0
        batch()
        with open(logs / f"{target.__name__}.jsonl", "a") as ledger:
            spent = time.process_time() - start
            print(json.dumps({"seconds": spent, "examples": examples}), file=ledger)


def run_round(parser, logs, minutes):
    """In a child, which may crash. Whether the parser needs another round."""
    left = minutes * 60 - totals(logs, parser)[0]
    if left <= 0:
        return False
    # Idle threads and their arenas would use up the address space.
    environ = {**os.environ, "MALLOC_ARENA_MAX": "1", "OPENBLAS_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, parser, "--logs", logs, "--child", folder]
        command += ["--minutes", str(min(left, ROUND_SECONDS) / 60)]
        before = totals(logs, parser)
        if status := subprocess.call(command, env=environ):
            keep_find(logs, f"{parser}-exit{status}", f"The process ended with {status}.", folder)
    return totals(logs, parser) != before


def main():
    sys.path[:0] = [str(ROOT / "src"), str(ROOT)]
    from tests.fuzz.targets import TARGETS

    options = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    options.add_argument("parsers", nargs="*", metavar="PARSER", help=", ".join(TARGETS))
    options.add_argument("--minutes", type=float, default=10, help="CPU minutes for each parser")
    options.add_argument("--jobs", type=int, default=2, help="processes at a time")
    options.add_argument("--logs", type=Path, help="by default, a new temporary folder")
    options.add_argument("--child", type=Path, help=argparse.SUPPRESS)
    given = options.parse_args()
    parsers = pending = given.parsers or list(TARGETS)
    if not set(parsers) <= set(TARGETS):
        options.error(f"the parsers are {', '.join(TARGETS)}")
    logs = given.logs or Path(tempfile.mkdtemp(prefix="cloudbundle-fuzz-"))
    logs.mkdir(parents=True, exist_ok=True)
    if given.child:
        return fuzz(TARGETS[parsers[0]], logs, given.child, given.minutes * 60)

    with ThreadPoolExecutor(given.jobs) as pool:
        while pending:
            pending = sorted(pending, key=lambda parser: totals(logs, parser))
            again = list(pool.map(lambda parser: run_round(parser, logs, given.minutes), pending))
            pending = [parser for parser, more in zip(pending, again, strict=True) if more]
    for parser in parsers:
        seconds, examples = totals(logs, parser)
        print(f"{parser:12} {seconds / 60:5.1f} CPU minutes {examples:9,} examples")
    finds = sorted((logs / "finds").glob("*"))
    print(f"{len(finds)} finds. The logs are in {logs}.", *finds, sep="\n")
    return 1 if finds else 0


if __name__ == "__main__":
    sys.exit(main())
