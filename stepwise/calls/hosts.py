"""How many calls each host takes at once, shared by every run in the process.

A host is narrowed, which lowers its limit, when it refuses a call while ours are in flight or appears
to queue requests. That wears off, since limits change. A busy machine can look like a queue, so the
second sort of evidence counts for little at first, and for more each time that it is seen again.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from typing import NamedTuple

from stepwise.calls.table import Entry
from stepwise.runtime import forks
from stepwise.runtime.cooldown import CoolDown

NARROW_FOR_S = 300
FIRST_SUSPICION_S = 10
TRUSTED_FOR_S = 300
MAX_HOSTS = 1024
QUEUED = 1.7  # a call this many times slower than the host's best pace may have waited for a slot
SHORTEST_JUDGED_S = 0.02
CORE_WAIT = 3  # on a busy machine, a process may wait for a core this many times as long as it computes


class SentCall(NamedTuple):
    at: float
    ahead: int  # the calls already in flight
    cpu_s: float = 0.0


class Host:
    """What this process has learnt of one host's concurrency. Any thread uses it, and changes it under `lock`."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.early: set[Entry] = set()  # its early calls in flight
        self.early_started = 0
        self.flying = 0
        self.repeating = 0  # real calls that wait to be sent again
        self._width = 1  # how many calls it takes at once while `_narrowed`
        self._narrowed, self._suspected, self._parallel = CoolDown(), CoolDown(), CoolDown()
        self._pace: dict[str, float] = {}  # the least seconds a token seen, by model
        self._ends: deque[float] = deque(maxlen=16)
        self._strikes = 0  # calls in a row that appeared to queue
        self._lag_s = 0.0  # how late the last call was that cannot have waited for another

    def room(self, most: int) -> int:
        """How many more early calls may start. On a narrowed host one slot is kept for the real run."""
        if self._narrowed.active:
            most = min(most, self._width - 1)
        return 0 if self.repeating else most - len(self.early)

    def narrowed(self) -> bool:
        return self._narrowed.active

    def narrow(self, width: int, seconds: float = NARROW_FOR_S) -> None:
        self._width = max(1, min(width, self._width) if self._narrowed.active else width)
        self._narrowed.start(max(seconds, self._narrowed.left_s))

    def _suspect(self) -> None:
        """Narrow a host that appears to queue, for three times as long as last time if that was recent."""
        if self._narrowed.active and self._width == 1:
            return
        if self._narrowed.left_s <= -NARROW_FOR_S:
            self._suspected.reset()
        self._suspected.back_off(FIRST_SUSPICION_S, NARROW_FOR_S, factor=3)
        self._strikes = 0
        self.narrow(1, self._suspected.left_s)

    def refused(self) -> None:
        self.narrow((len(self.early) + 1) // 2)

    def depart(self) -> SentCall:
        with self.lock:
            self.flying += 1
            return SentCall(time.monotonic(), self.flying - 1, time.process_time())

    def arrive(self, departure: SentCall, model: str | None, tokens: int | None) -> None:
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
                self._parallel.start(TRUSTED_FOR_S)
            # The delay may be this process's own work, and its wait for a core, which makes unqueued calls late too.
            cpu_s = time.process_time() - departure.cpu_s
            ours = cpu_s + min(self._lag_s, CORE_WAIT * cpu_s) > took - expected
            if departure.ahead and expected > SHORTEST_JUDGED_S and not (ours and took > QUEUED * expected):
                self._strikes = self._strikes + 1 if took > QUEUED * expected and followed and alone else 0
                if self._strikes >= 2 and not self._parallel.active:
                    self._suspect()


_hosts: dict[str | None, Host] = {}
forks.in_child(_hosts.clear)


def host(name: str | None, *, pooled: bool = False) -> Host:
    """The host by name. Work done in this process counts as the host None.

    Early calls that wait in pools are counted apart: they take no room there, and nobody can wait for them to end.
    """
    name = f"{name} pooled" if pooled else name
    if name not in _hosts and len(_hosts) >= MAX_HOSTS:
        _hosts.pop(next(iter(_hosts)), None)
    return _hosts.get(name) or _hosts.setdefault(name, Host())
