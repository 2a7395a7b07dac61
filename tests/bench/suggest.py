"""Does `stepwise suggest` keep its word? Records each workload with no settings, accepts the offers, and runs it again.

    uv run python -m tests.bench.suggest [NAME...] [--mode observe] [--module FILE --server FILE --url-variable NAME]

It exits with 1 if a workload misses its limit with all offers accepted, changes its result, or if a promised saving is
more than 25% from the measured one. Each offer is measured alone, and then all together. Use a quiet machine.

The workloads are those of `tests/bench/suggesting.py`, or of another module like it. `--server` is a script that
prints its URL, which the module finds in the environment variable that `--url-variable` names.
"""

import argparse
import asyncio
import importlib
import io
import os
import subprocess
import sys
import tempfile
import time
from contextlib import chdir, redirect_stdout
from pathlib import Path
from statistics import median

import stepwise
from stepwise.graph.compare import comparable
from stepwise.report.suggest import suggest
from stepwise.report.suggest.accepting import accept
from stepwise.settings import options
from stepwise.trace import store

HERE = Path(__file__).parent
RUNNER = asyncio.Runner()  # one loop for all runs, since a client keeps its connections
RECORDED, WARM_UP, TIMED = 6, 5, 5
PROMISE = 0.25
SLACK, FIXED_S, PER_CALL_S = 1.1, 0.05, 0.008  # over a limit, which counts only the server's delays


def runs(load, count, **settings):
    """The seconds that each run took, and the last result."""
    builder, ask = load.build()
    graph, times = stepwise.wrap(builder.compile(), **settings), []
    with redirect_stdout(io.StringIO()):
        for number in reversed(range(count)):
            given, began = ask(f"question {number}"), time.perf_counter()
            result = RUNNER.run(graph.ainvoke(given)) if load.is_async else graph.invoke(given)
            times.append(time.perf_counter() - began)
            store.flush()
    return times, comparable(result)


def measured(load, suggestions):
    """The median seconds with these accepted, in a folder and a home of their own, and the last result."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, chdir(folder):
        accept(suggestions)
        times, result = runs(load, WARM_UP + TIMED, home=folder)
    return median(times[WARM_UP:]), result


def judge(load, mode, folder):
    """Print a workload's figures, and return whether it holds."""
    _, expected = runs(load, RECORDED, mode=mode, home=folder)
    traces = [loaded.trace for loaded in store.runs(Path(folder))]
    advice = suggest(traces, options.load(home=folder))
    offers = [(each.id, advice.chosen([each.id]), each.saving_ms) for each in advice.suggestions]
    if len(offers) > 1:
        offers.append(("all", advice.suggestions, next(iter(advice.together_ms.values()), None)))
    (before_s, result), holds = measured(load, []), True
    after_s = before_s
    print(f"{load.name}: {before_s:.2f} s with no settings")
    for name, accepted, promised_ms in offers:
        after_s, result = measured(load, accepted)
        saved_ms = (before_s - after_s) * 1000
        kept = promised_ms is None or abs(promised_ms - saved_ms) <= PROMISE * saved_ms
        holds &= kept and result == expected
        value = accepted[-1].value if name != "all" else ""
        promised = "-" if promised_ms is None else f"{promised_ms:.0f}"
        print(f"  {name:15} promised {promised:>5} ms, saved {saved_ms:5.0f} ms {'ok ' if kept else 'OFF'} {value}")
    calls = sum(span.kind in ("model", "http") for span in traces[0].spans)
    reached = not load.limit or after_s <= load.limit * SLACK + FIXED_S + calls * PER_CALL_S
    print(f"  {after_s:.2f} s against a limit of {load.limit} s: {'reached' if reached else 'MISSED'}", flush=True)
    for line in [*advice.notes * (not reached), *["the result changed"] * (result != expected)]:
        print(f"  {line}")
    return holds and reached


def workloads(file):
    """Those that a module registers with its decorator `workload`, which keeps them in a list `WORKLOADS`."""
    sys.path.insert(0, str(file.parent))
    module = importlib.import_module(file.stem)
    return [load for load in module.workload.__globals__["WORKLOADS"] if load.build.__module__ == module.__name__]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("only", nargs="*")
    parser.add_argument("--mode", choices=["on", "observe"], default="on")
    parser.add_argument("--module", type=Path, default=HERE / "suggesting.py")
    parser.add_argument("--server", type=Path, default=HERE / "serving" / "stand_in.py")
    parser.add_argument("--url-variable", default="STAND_IN_URL")
    args, held = parser.parse_args(), []
    with subprocess.Popen([sys.executable, args.server], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        try:
            os.environ[args.url_variable] = server.stdout.readline().decode().strip()
            for load in workloads(args.module.resolve()):
                if not args.only or load.name in args.only:
                    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, chdir(folder):
                        held.append(judge(load, args.mode, folder))
        finally:
            server.kill()
    print(f"{sum(held)} of {len(held)} hold")
    return not (held and all(held))


if __name__ == "__main__":
    sys.exit(main())
