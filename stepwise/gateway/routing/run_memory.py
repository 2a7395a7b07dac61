"""What routing remembers of a run between its calls. It is used on the gateway loop.

Once a route's retries are spent, each repeat by `with_retry` or a step's retry policy is one request.
"""

from __future__ import annotations

import asyncio
from collections import defaultdict
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from stepwise.calls.handle import RunHandle
from stepwise.gateway.admission.controller import AdmissionController
from stepwise.gateway.admission.tickets import Ticket
from stepwise.gateway.loop import soon
from stepwise.gateway.singletons import shared


@dataclass
class Pin:
    endpoint: str | None = None  # that of the first call, so that its siblings follow before any has answered
    version: str | None = None


@dataclass
class RunMemory:
    admitted: bool = False  # it has had a slot, so it is not refused halfway
    exhausted: set[int] = field(default_factory=set)  # hashes of requests that have used up their retries
    pins: dict[tuple[str, ...], Pin] = field(default_factory=dict)  # by the model asked for, and its route's steps
    slots: dict[AdmissionController, Ticket] = field(default_factory=dict)  # under limits that count runs
    entering: defaultdict[AdmissionController, asyncio.Lock] = field(default_factory=lambda: defaultdict(asyncio.Lock))

    async def hold(
        self, admission: AdmissionController, ticket: Ticket, task: RunHandle, most_s: float, *, must_wait: bool
    ) -> bool:
        """Take the run's one slot under a limit on runs, and keep it until the run ends or pauses."""
        async with self.entering[admission]:
            if admission in self.slots:
                return True
            if must_wait:  # two runs that each held what the other waits for would wait for ever
                self.release()
            if entered := await admission.enter(ticket, most_s):
                self.slots[admission] = ticket
                task.at_end(lambda: soon(self.release))
            return entered

    def release(self) -> None:
        while self.slots:
            admission, ticket = self.slots.popitem()
            admission.leave(ticket)


def memory_of(task: RunHandle) -> RunMemory:
    memories: WeakKeyDictionary[RunHandle, RunMemory] = shared(WeakKeyDictionary)
    return memories.get(task) or memories.setdefault(task, RunMemory())
