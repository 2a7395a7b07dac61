"""An endpoint's counts for `stepwise status` and the metrics. Each process publishes its own."""

from __future__ import annotations

import asyncio
import atexit
import math
import uuid
from collections import Counter, defaultdict
from contextlib import suppress
from typing import Literal

from pydantic import BaseModel

from stepwise.gateway.admission.controller import AdmissionController
from stepwise.gateway.admission.shared_state import SharedState
from stepwise.gateway.loop import spawn, submit
from stepwise.gateway.request import ModelRequest
from stepwise.gateway.routing.health import Health
from stepwise.gateway.routing.latency import LatencyModel
from stepwise.gateway.singletons import shared
from stepwise.runtime import clock
from stepwise.settings.routes import Endpoint
from stepwise.settings.scopes import LATENCIES

GROUP = "status"
PUBLISH_EVERY_S = 0.5
KEPT_S = 600
MAX_TENANTS = 50
EXIT_WAIT_S = 1.0
Outcome = Literal["served", "refused", "late", "failed", "degraded", "preempted", "hedged", "drifted"]


class EndpointSnapshot(BaseModel):
    """One process's part in one endpoint, at one moment. Counts run from the start of the process."""

    version: Literal[1] = 1
    at: float
    name: str
    key: str
    kind: str
    up: bool
    slots: int | None
    round_trip_ms: float | None
    running: dict[str, int]  # by class
    waiting: dict[str, int]  # by class
    tenants: list[tuple[str | None, int]]  # those with most calls waiting
    calls: dict[str, dict[str, int]]  # by outcome, then class


class EndpointCounters:
    """Counts one endpoint's calls by outcome, and publishes a snapshot while anything changes.

    It is used on the gateway loop. Other threads read only `latest`.
    """

    def __init__(
        self,
        name: str,
        endpoint: Endpoint,
        key: str,
        shared_state: SharedState,
        controllers: tuple[AdmissionController, AdmissionController],
        health: Health,
        latency_model: LatencyModel,
    ) -> None:
        self._name, self._endpoint, self._key, self._shared_state = name, endpoint, key, shared_state
        self._controllers, self._health, self._latency_model = controllers, health, latency_model
        self._member = uuid.uuid4().hex
        self._counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._changed = self._publishing = False
        self.latest = self._snapshot()  # for other threads to read
        all_counters().append(self)

    @property
    def served(self) -> int:
        return self._counts["served"].total() if "served" in self._counts else 0

    def count(self, call: ModelRequest, outcome: Outcome) -> None:
        self._counts[outcome][call.scope.latency] += 1
        self.wake()

    def wake(self) -> None:
        self._changed = True
        if not self._publishing:
            self._publishing = True
            spawn(self._keep_publishing())

    async def publish(self) -> None:
        self._changed, self.latest = False, self._snapshot()
        await self._shared_state.write(GROUP, self._member, self.latest.model_dump_json(), KEPT_S)

    async def settle(self) -> None:
        for admission in self._controllers:
            await admission.settle()
        if self._publishing:
            await self.publish()

    async def _keep_publishing(self) -> None:
        try:
            while self._changed or any(self.latest.running.values()) or any(self.latest.waiting.values()):
                await asyncio.sleep(PUBLISH_EVERY_S)
                await self.publish()
        finally:
            self._publishing = False

    def _snapshot(self) -> EndpointSnapshot:
        calls, tasks = (admission.policy for admission in self._controllers)
        running = Counter(ticket.latency for ticket in calls.running)
        queued = [ours + theirs for ours, theirs in zip(calls.queue.counts, tasks.queue.counts, strict=True)]
        slots = calls.limits.capacity.calls
        return EndpointSnapshot(
            at=clock.wall(),
            name=self._name,
            key=self._key,
            kind=self._endpoint.kind,
            up=self._health.up,
            slots=None if slots == math.inf else int(slots),
            round_trip_ms=round(self._latency_model.round_trip_s * 1000, 1) or None,
            running={latency: running[latency] for latency in LATENCIES},
            waiting={latency: sum(queued[1 + 2 * at : 3 + 2 * at]) for at, latency in enumerate(LATENCIES)},
            tenants=(calls.queue.by_tenant() + tasks.queue.by_tenant()).most_common(MAX_TENANTS),
            calls={outcome: dict(counts) for outcome, counts in self._counts.items()},
        )


def all_counters() -> list[EndpointCounters]:
    return shared(_every_endpoint)


def _every_endpoint() -> list[EndpointCounters]:
    return []


@atexit.register
def _at_exit() -> None:
    """At exit, publish our freed slots to other processes."""

    async def settle() -> None:
        await asyncio.sleep(0)
        await asyncio.gather(*(counters.settle() for counters in all_counters()))

    if all_counters():
        with suppress(TimeoutError):
            submit(settle()).result(EXIT_WAIT_S)
