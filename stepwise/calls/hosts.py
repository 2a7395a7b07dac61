"""How many calls each host takes at once, shared by every run in the process.

A host is narrowed when it refuses a call while ours are in flight, or when calls are seen to wait
their turn there. That wears off, since limits change. A busy machine can look like a queue, so the
second sort of evidence counts for little at first, and for more each time that it is seen again.
"""

from __future__ import annotations

import os
import threading
import time
from collections import deque
from concurrent.futures import Future
from typing import NamedTuple

NARROW_FOR_S = 300
FIRST_SUSPICION_S = 10
TRUSTED_FOR_S = 300
MAX_HOSTS = 1024
QUEUED = 1.7  # a call this many times slower than the host's best pace may have waited for a slot
SHORTEST_JUDGED_S = 0.02
CORE_WAIT = 3  # on a busy machine, a process may wait for a core this many times as long as it computes


class Departure(NamedTuple):
    at: float
    ahead: int  # the calls already in flight
    cpu_s: float = 0.0


class Host:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.early: set[Future[None]] = set()
        self.early_started = 0
        self.flying = 0
        self.repeating = 0  # real calls that wait to be sent again
        self._width: tuple[int, float] | None = None
        self._pace: dict[str, float] = {}
        self._ends: deque[float] = deque(maxlen=16)
        self._strikes = 0
        self._lag_s = 0.0  # how late the last call was that cannot have waited for another
        self._suspicion_s = self._parallel_until = 0.0

    def room(self, most: int) -> int:
        """How many more early calls may start. On a narrowed host one place is kept for the real run."""
        if self._width and time.monotonic() < self._width[1]:
            most = min(most, self._width[0] - 1)
        return 0 if self.repeating else most - len(self.early)

    def narrowed(self) -> bool:
        return self._width is not None and time.monotonic() < self._width[1]

    def narrow(self, width: int, seconds: float = NARROW_FOR_S) -> None:
        until = (now := time.monotonic()) + seconds
        if self._width and now < self._width[1]:
            width, until = min(width, self._width[0]), max(until, self._width[1])
        self._width = max(1, width), until

    def _suspect(self, now: float) -> None:
        if self._width and self._width[0] == 1 and now < self._width[1]:
            return
        again = self._width and now < self._width[1] + NARROW_FOR_S
        self._suspicion_s = min(NARROW_FOR_S, max(FIRST_SUSPICION_S, 3 * self._suspicion_s if again else 0))
        self._strikes = 0
        self.narrow(1, self._suspicion_s)

    def refused(self) -> None:
        self.narrow((len(self.early) + 1) // 2)

    def depart(self) -> Departure:
        with self.lock:
            self.flying += 1
            return Departure(time.monotonic(), self.flying - 1, time.process_time())

    def arrive(self, departure: Departure, model: str | None, tokens: int | None) -> None:
        """Note a call's end. It waited for a slot if it was slow, and ended one service time after another."""
        now = time.monotonic()
        with self.lock:
            self.flying -= 1
            if model is None:
                return
            work, took = (tokens or 0) + 20, now - departure.at
            expected = self._pace.get(model, took / work) * work
            self._pace[model] = min(expected, took) / work
            alone = not self._ends or now - self._ends[-1] > 0.5 * expected
            followed = any(0.7 < (now - end) / expected < 1.3 for end in self._ends if end > departure.at)
            if not self._ends or self._ends[-1] <= departure.at:
                self._lag_s = max(0.0, took - expected)
            self._ends.append(now)
            if not alone:  # two calls were served at once, so slow ones are only slow
                self._parallel_until = now + TRUSTED_FOR_S
            # The delay may be this process's own work, and its wait for a core, which makes unqueued calls late too.
            cpu_s = time.process_time() - departure.cpu_s
            ours = cpu_s + min(self._lag_s, CORE_WAIT * cpu_s) > took - expected
            if departure.ahead and expected > SHORTEST_JUDGED_S and not (ours and took > QUEUED * expected):
                self._strikes = self._strikes + 1 if took > QUEUED * expected and followed and alone else 0
                if self._strikes >= 2 and now >= self._parallel_until:
                    self._suspect(now)


_hosts: dict[str | None, Host] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_hosts.clear)


def host(name: str | None, *, pooled: bool = False) -> Host:
    """The host by name. Work done in this process counts as the host None.

    Early calls that wait in pools are counted apart: they take no room there, and nobody can wait for them to end.
    """
    name = f"{name} pooled" if pooled else name
    if name not in _hosts and len(_hosts) >= MAX_HOSTS:
        _hosts.pop(next(iter(_hosts)), None)
    return _hosts.get(name) or _hosts.setdefault(name, Host())
