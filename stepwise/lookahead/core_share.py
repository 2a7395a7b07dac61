"""Measures how much of a core the system gives this process.

Under a container's CPU limit, or on a crowded host, a process is saturated long before it uses a whole core. While
we compute, some thread of ours wants the CPU throughout. So the process's CPU time over such a stretch, divided by
the time that passed, is its share.
"""

from __future__ import annotations

import time

from stepwise.runtime import clock

HALF_LIFE_S = 20.0  # a run that is shed measures nothing, so old evidence must fade
PRIOR_S = 0.1  # until there is this much evidence, the share is mostly taken to be a whole core
LONGEST_STRETCH_S = 0.25  # a longer one was held by something else, such as a debugger
Mark = tuple[float, float]


class CoreShare:
    """Any thread uses it with no lock. It holds an estimate, so a lost update costs nothing but speed."""

    def __init__(self) -> None:
        self._sums = 0.0, 0.0, clock.monotonic()  # CPU time and time passed, as they had faded by then

    @staticmethod
    def mark() -> Mark:
        return time.process_time(), clock.monotonic()

    def computed_since(self, began: Mark) -> None:
        """Note a stretch in which this thread did not sleep or wait for I/O."""
        cpu_s, now = self.mark()
        if now - began[1] < LONGEST_STRETCH_S:
            had_s, passed_s = self._faded(now)
            self._sums = had_s + cpu_s - began[0], passed_s + now - began[1], now

    @property
    def value(self) -> float:
        had_s, passed_s = self._faded(clock.monotonic())
        return min(1.0, (had_s + PRIOR_S) / (passed_s + PRIOR_S))

    def _faded(self, now: float) -> tuple[float, float]:
        had_s, passed_s, then = self._sums
        weight = 0.5 ** (max(0.0, now - then) / HALF_LIFE_S)
        return had_s * weight, passed_s * weight
