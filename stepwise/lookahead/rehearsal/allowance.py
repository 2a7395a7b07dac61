"""How much time the whole process gives to rehearsals.

Each graph has only a few rehearsed, but an app may build a new graph for every request. A rehearsal that is waiting
also keeps its run's state alive. So each takes its CPU time from one allowance before it is queued.
"""

from __future__ import annotations

import threading
import time

from stepwise.runtime import clock, forks

RESERVED_S = 1.0  # for each rehearsal, until it is known what it took
MOST_S = 16.0  # the allowance at first, and after a long rest
REFILL_SHARE = 0.01  # of the time that passes
DELAY_OF_EXIT_S = {"on": 0.15, "observe": 2.0}


class _Allowance:
    """`_lock` guards the seconds that are left, as of `_at`. Only the rehearsals' thread uses `_exit_began`."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.RLock()  # the collector may finish an abandoned run while this is held
        self._left_s, self._at = MOST_S, clock.monotonic()
        self._exit_began: float | None = None

    def reserve(self) -> bool:
        """Take the time for one rehearsal, if there is that much."""
        with self._lock:
            now = clock.monotonic()
            self._left_s, self._at = min(MOST_S, self._left_s + (now - self._at) * REFILL_SHARE), now
            if enough := self._left_s >= RESERVED_S:
                self._left_s -= RESERVED_S
            return enough

    def settle(self, spent_s: float) -> None:
        with self._lock:
            self._left_s += RESERVED_S - spent_s

    def delays_exit(self, mode: str) -> bool:
        """Whether the process is ending, and has waited long enough for all of its rehearsals together."""
        if threading.main_thread().is_alive():
            return False
        self._exit_began = self._exit_began or time.monotonic()
        return time.monotonic() - self._exit_began > DELAY_OF_EXIT_S[mode]


ALLOWANCE = _Allowance()
forks.in_child(ALLOWANCE.reset)
