"""A graph's plans, by the superstep that each begins at, and when to build another.

An input counts as constant until two runs differ in it. From then on plans leave it unknown, as `torch.compile` does
with a size. Building costs about as much as one run's analysis, so it is tried ever less often where it does not last.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from contextlib import suppress
from weakref import WeakKeyDictionary

from stepwise.calls.keys import sketch
from stepwise.lookahead.governor import GOVERNOR
from stepwise.lookahead.plans.formulas import PlanInput, PlanValues
from stepwise.lookahead.plans.plan import Inputs, Plan, inputs_of
from stepwise.lookahead.record import GraphRecord
from stepwise.lookahead.simulate.walk import Superstep
from stepwise.lookahead.tracking import Tracker
from stepwise.run.state import Invocation
from stepwise.runtime.threads import SCOUTS, NoThread

MAX_ENTRY_POINTS = 16
MAX_PLANS = 4  # at one entry point
USES_TO_PAY = 4  # a plan that was followed this often was worth building
PROMPT_ATTEMPTS = MAX_PLANS + 2  # an app's first runs show, one by one, which inputs vary and how the graph is called
LONGEST_REST = 1024  # runs

building: set[Future[None]] = set()


class EntryPoint:
    """The plans that begin at one superstep of a graph. Runs on any thread use it; a lost update costs only speed."""

    def __init__(self, record: GraphRecord) -> None:
        self.plans: tuple[Plan, ...] = ()
        self.varying: frozenset[PlanInput] = frozenset()
        self.refused = False  # the last attempt gave no plan
        self.fault: Exception | None = None  # of ours, in that attempt. The next run reports it
        self._digests: dict[PlanInput, int] | None = None  # of the last run's inputs that found no plan
        self._compared = False
        self._attempts = self._uses = self._refusals = 0
        self._next_attempt = record.runs
        self._claim = threading.Lock()

    def find(self, start: Superstep, tracker: Tracker) -> tuple[Plan, PlanValues] | None:
        inputs = inputs_of(start)
        for plan in self.plans:
            if (twins := plan.twins_for(start, inputs, tracker.run.loop)) is None:
                continue
            if not plan.assumptions.hold():
                self.discard(plan)
            elif plan.branches_as(values := PlanValues(tracker, start, inputs, twins)):
                self._uses += 1
                return plan, values
        self._learn(inputs)
        return None

    def discard(self, plan: Plan) -> None:
        self.plans = tuple(other for other in self.plans if other is not plan)

    def _learn(self, inputs: Inputs) -> None:
        """A flag stays constant, since code branches on it, and each of its values can have a plan."""
        digests = {name: hash(sketch(value, id)) for name, value in inputs.items() if type(value) is not bool}
        if (before := self._digests) is not None:
            self.varying |= {name for name, digest in digests.items() if before.get(name, digest) != digest}
        self._digests, self._compared = digests, before is not None

    def is_due(self, record: GraphRecord) -> bool:
        return record.runs >= self._next_attempt

    def build_later(self, record: GraphRecord, build: Callable[[frozenset[PlanInput]], Plan | None]) -> None:
        if not (self._compared and self.is_due(record) and self._claim.acquire(blocking=False)):
            return
        self._attempts, self._uses = 1 if self._uses >= USES_TO_PAY else self._attempts + 1, 0
        self._refusals = self._refusals + 1 if self.refused else 0
        setbacks = max(0, self._refusals - 1, self._attempts - PROMPT_ATTEMPTS)
        self._next_attempt = record.runs + min(LONGEST_REST, 4**setbacks)
        self._claim.release()

        def work() -> None:
            began = time.thread_time()
            try:
                plan = build(self.varying)
            except Exception as fault:
                plan, self.fault = None, fault
            GOVERNOR.spent_s += time.thread_time() - began
            self.refused = plan is None
            self.plans = (plan, *self.plans[: MAX_PLANS - 1]) if plan else self.plans

        with suppress(NoThread):
            building.add(done := SCOUTS.submit(work))
            done.add_done_callback(building.discard)


_points: WeakKeyDictionary[GraphRecord, dict[Hashable, EntryPoint]] = WeakKeyDictionary()


def entry_point(record: GraphRecord, invocation: Invocation, *, create: bool) -> EntryPoint | None:
    points = _points.setdefault(record, {})
    if not (points or create):
        return None
    key = frozenset(step.uid for step in invocation.steps.values()), frozenset(invocation.iterations.items())
    if create and key not in points and len(points) < MAX_ENTRY_POINTS:
        return points.setdefault(key, EntryPoint(record))
    return points.get(key)
