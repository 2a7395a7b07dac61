"""How long `stepwise show` takes on other tools' large traces. Exits 1 on a miss.

Run it on a quiet machine: `uv run python -m tests.bench.readers [FORMAT ...]`.
"""

import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support.foreign import WRITERS, Item

TARGETS = {10_000: 2.0, 100_000: 15.0}  # spans, and seconds
MAX_MB = 1_000
TEXT = "The parcel left the depot on Monday and has not been scanned since. " * 3


def write(name, spans, path):
    """One run of steps that each hold a model call and a tool call, with a prompt and an answer."""
    steps = spans // 3
    items = [Item(1, None, "chain", "run", 0, steps * 10)]
    for step in range(steps):
        at, own = step * 10, len(items) + 1
        items += [
            Item(own, 1, "chain", f"step{step % 12}", at, at + 10),
            Item(own + 1, own, "llm", "gpt-4o", at, at + 7, (100, 10), f"{step}: {TEXT}", f"{TEXT}{step}"),
            Item(own + 2, own, "tool", "search", at + 7, at + 10, None, f"parcel {step}", TEXT),
        ]
    path.write_text(json.dumps(WRITERS[name](items)))


def show(path):
    """Seconds, CPU seconds and peak megabytes of the whole command."""
    began = time.perf_counter()
    command = [sys.executable, "-m", "stepwise.cli", "show", str(path)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, env=os.environ | {"STEPWISE_HOME": str(path.parent)})
    _, status, used = os.wait4(process.pid, 0)
    assert status == 0
    megabytes = used.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    return time.perf_counter() - began, used.ru_utime + used.ru_stime, megabytes


def main():
    missed = False
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        for name in sys.argv[1:] or ("genai", "jaeger", "langsmith", "langfuse"):
            for spans, limit in TARGETS.items():
                # In another process, since a child's peak memory starts from its parent's.
                writer = multiprocessing.Process(target=write, args=(name, spans, path))
                writer.start()
                writer.join()
                seconds, cpu, megabytes = show(path)
                missed |= seconds > limit or megabytes > MAX_MB
                print(
                    f"{name:<10} {spans:>7,} spans, {path.stat().st_size / 1e6:3.0f} MB: {seconds:5.2f} s "
                    f"({cpu:5.2f} s of CPU; target {limit:.0f} s), {megabytes:4.0f} MB (target {MAX_MB:,} MB)"
                )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
