"""A run's blocking model calls are sent one at a time, in the order in which the run will ask for them.

Building and writing a request takes milliseconds of CPU. Threads that do it at once share the GIL, so all their
requests would go out at the end, in any order. One at a time, the last goes out no later and the first much sooner, so
the run can handle the first answers while the rest are still to come. An early read's answer is reported in the same
order, since that builds the requests which use it. Async calls need none of this: their loop keeps them in order.
"""

from __future__ import annotations

import itertools
import threading
import time

CHECK_S = 0.008  # how often a waiting call looks whether the call ahead is blocked where no tap sees it
MOST_CHECKS = 8  # a busy process hides that, so it waits no longer


class SendOrder:
    """One run's. A call must `give_way` when it begins to wait for anything. `_lock` guards every field."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # the collector may end an abandoned call while this is held
        self._working: object = None  # the call that the others wait for
        self._waiting: dict[tuple[int, int], tuple[object, threading.Event]] = {}  # by superstep, then by arrival
        self._arrivals = itertools.count()

    def go_first(self, call: object) -> None:
        """A call of the real run is about to be sent. It waits for no early one."""
        with self._lock:
            self._working = call

    def wait(self, call: object, superstep: int) -> None:
        """Block until no call is working that the run needs sooner, or that began first."""
        with self._lock:
            if self._working is None:
                self._working = call
                return
            position, may_go = (superstep, next(self._arrivals)), threading.Event()
            self._waiting[position] = call, may_go
        for _ in range(MOST_CHECKS):
            cpu_s = time.process_time()
            if may_go.wait(CHECK_S) or time.process_time() - cpu_s < CHECK_S / 2:
                break
        with self._lock:
            if self._waiting.pop(position, None):
                self._working = call

    def give_way(self, call: object) -> None:
        """Let the next call go, if it is waiting for this one."""
        if call is None or self._working is not call:
            return
        with self._lock:
            if self._working is call and self._waiting:
                self._working, may_go = self._waiting.pop(min(self._waiting))
                may_go.set()
            elif self._working is call:
                self._working = None
