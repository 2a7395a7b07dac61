"""How quickly large traces and large stores open. Prints each figure beside its limit, and exits 1 on a miss.

Run it on a quiet machine: `uv run python -m tests.bench.viewer`. The files are copies of one real run of twelve steps
and 36 spans. Each command has a fresh process, so its time includes starting Python.
"""

import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import stepwise
from stepwise.trace import recorder
from stepwise.trace.format import encode
from stepwise.trace.model import Needs
from tests.support.server import server
from tests.support.twelve import twelve_steps

RUNS_A_FILE = 100


def template():
    server.expect(lag_s=0.05)
    with recorder.listen() as traces:
        stepwise.wrap(twelve_steps().compile(), store_traces=False).invoke({"question": "q"})
    for span in traces[0].spans:
        span.name = "gpt-4o-mini" if span.kind == "model" else span.name
    return traces[0]


def shifted(span, ids, ms):
    times = {name: getattr(span, name) + ms for name in ("start_ms", "end_ms", "asked_ms", "got_ms")}
    needs = span.needs and Needs([need + ids for need in span.needs.after], (span.needs.since or 1) + ids)
    return replace(span, id=span.id + ids, parent=span.parent and span.parent + ids, needs=needs, **times)


def long_run(trace, spans):
    size, laps = len(trace.spans), -(-spans // len(trace.spans))
    copies = [shifted(span, lap * size, lap * trace.total_ms) for lap in range(laps) for span in trace.spans]
    for span in copies[1::90]:  # so that the audit has something to replay
        span.retries, span.retry_ms = 1, 10.0
    return replace(trace, total_ms=laps * trace.total_ms, spans=copies[:spans])


def fill(home, trace, runs):
    (home / "traces").mkdir(parents=True)
    for first in range(0, runs, RUNS_A_FILE):
        numbers = range(first, first + RUNS_A_FILE)
        copies = (replace(trace, id=f"{n:016x}", started_at=trace.started_at - runs + n) for n in numbers)
        (file := home / "traces" / f"{first}.jsonl").write_bytes(b"".join(map(encode, copies)))
        os.utime(file, (trace.started_at - runs + numbers.stop,) * 2)


def measured(home, *arguments):
    """Seconds on the clock, CPU seconds and peak megabytes, which read no lower than this process's own."""
    began = time.perf_counter()
    line, environment = [sys.executable, "-m", "stepwise.cli", *arguments], os.environ | {"STEPWISE_HOME": str(home)}
    process = subprocess.Popen(line, stdout=subprocess.DEVNULL, env=environment)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, arguments
    return time.perf_counter() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000


def main():
    trace, missed = template(), False
    with tempfile.TemporaryDirectory() as folder:
        home = Path(folder)
        fill(home, trace, 10_000)
        for spans in (10_000, 100_000):
            (home / f"{spans}.jsonl").write_bytes(encode(long_run(trace, spans)))
        cases = [
            ("show, 10,000 spans", 2, ["show", f"{home}/10000.jsonl"]),
            ("show, 100,000 spans", 15, ["show", f"{home}/100000.jsonl"]),
            ("show --json, 100,000 spans", 15, ["show", f"{home}/100000.jsonl", "--json"]),
            ("stats, 10,000 runs", 5, ["stats"]),
            ("runs, of 10,000", None, ["runs"]),
            ("audit, 500 of 10,000", None, ["audit"]),
        ]
        for name, limit_s, arguments in cases:
            wall_s, cpu_s, megabytes = measured(home, *arguments)
            miss = bool(limit_s) and (wall_s > limit_s or megabytes > 1000)
            limit = f"limit {limit_s} s and 1,000 MB" if limit_s else ""
            print(f"{name:<28}{wall_s:6.2f} s ({cpu_s:5.2f} CPU) {megabytes:5.0f} MB  {limit}{'  MISS' * miss}")
            missed |= miss
    return missed


if __name__ == "__main__":
    sys.exit(main())
