"""What stepwise costs where it can gain nothing. Prints each figure beside its limit, and exits 1 on a miss.

Run it on a quiet machine: `uv run python tests/bench/overhead.py`.
"""

import gc
import os
import subprocess
import sys
import tempfile
import time
import tracemalloc
from typing import TypedDict

from langgraph.graph import START, StateGraph

import stepwise
from stepwise.trace import recorder, store

CONFIG = {"recursion_limit": 10_000}
IMPORT_COST = """
import time, langgraph.graph
began = time.perf_counter()
import stepwise
stepwise.wrap  # an attribute that loads lazily counts too
print((time.perf_counter() - began) * 1000)
"""
HELP = "from stepwise.cli import main; main()"


class State(TypedDict):
    rows: list
    laps: int


def empty(state):
    return {}


def chain(steps):
    builder = StateGraph(State).add_sequence([(f"step{number}", empty) for number in range(steps)])
    return builder.add_edge(START, "step0").compile()


def loop(steps):
    """LangGraph's own cost for a step grows with the number of nodes, so scaling is measured in laps."""
    builder = StateGraph(State).add_node("lap", lambda state: {"laps": state["laps"] + 1}).add_edge(START, "lap")
    return builder.add_conditional_edges("lap", lambda s: "lap" if s["laps"] < steps else "__end__").compile()


def one_megabyte():
    return {"rows": [{"id": number, "text": f"{number:0100}"} for number in range(10_000)], "laps": 0}


def ratio(graph, baseline):
    """Of the best times over interleaved runs, with the writing of the trace included."""
    given, best = one_megabyte(), [float("inf")] * 2
    for _ in range(7):
        for side, candidate in enumerate([graph, baseline]):
            gc.collect()
            began = time.perf_counter()
            candidate.invoke(given, CONFIG)
            store.flush()
            best[side] = min(best[side], time.perf_counter() - began)
    return best[0] / best[1]


def untraced_steps():
    with recorder.listen() as traces:
        stepwise.wrap(chain(200)).invoke(one_megabyte(), CONFIG)
    return 200 - sum(span.kind == "step" for trace in traces for span in trace.spans)


def memory_growth_kb():
    """From run 1,000, when the caches are warm, to run 5,000."""
    graph, sizes = stepwise.wrap(chain(3)), []
    tracemalloc.start()
    for runs in 1000, 4000:
        for _ in range(runs):
            graph.invoke({"rows": []})
        store.flush()
        gc.collect()
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    return (sizes[1] - sizes[0]) / 1000


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True)


def langgraph_modules_in_help():
    imports = python("-X", "importtime", "-c", HELP, "--help").stderr.splitlines()
    return sum(line.rpartition("|")[2].strip().startswith("langgraph") for line in imports)


FIGURES = [
    ("200 empty steps over 1 MB, times plain", 1.5, lambda: ratio(stepwise.wrap(chain(200)), chain(200))),
    ("steps of those missing from the trace", 0, untraced_steps),
    ("2,000 steps, times 200", 12, lambda: ratio(stepwise.wrap(loop(2000)), stepwise.wrap(loop(200)))),
    ("memory growth over 5,000 runs, KB", 200, memory_growth_kb),
    (
        "import stepwise after LangGraph, ms",
        100,
        lambda: min(float(python("-c", IMPORT_COST).stdout) for _ in range(5)),
    ),
    ("LangGraph modules that --help imports", 0, langgraph_modules_in_help),
]


def main():
    missed = False
    with tempfile.TemporaryDirectory() as home:
        os.environ |= {"STEPWISE_HOME": home, "STEPWISE_STRICT": "1"}
        print(f"{'':42}{'measured':>9}{'limit':>7}")
        for name, limit, measure in FIGURES:
            figure = measure()
            missed |= figure > limit
            print(f"{name:42}{figure:9.2f}{limit:7}{'  MISSED' * (figure > limit)}", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
