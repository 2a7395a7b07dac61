"""Following a plan in one run: each call gets its request as soon as what it needs has arrived."""

from __future__ import annotations

import copy
import threading
from collections import deque
from collections.abc import Hashable
from operator import attrgetter
from typing import Any, cast

from stepwise.calls.table import Entry
from stepwise.lookahead.governor import GOVERNOR
from stepwise.lookahead.launcher import Launcher
from stepwise.lookahead.plans.formulas import Departure, PlanValues
from stepwise.lookahead.plans.plan import Plan, PlannedCall
from stepwise.lookahead.simulate.prediction import Prediction
from stepwise.run.state import Invocation
from stepwise.scout.findings import PredictedCall, StepAnalysis
from stepwise.scout.values import Raised

_ENTRY = attrgetter("entry")


class Follower:
    """It works on the thread that reports an event, so that a call has its key before the real run can ask for it.

    `lock` guards every field. A method that raises `Departure` has left the run to the scout.
    """

    def __init__(self, plan: Plan, values: PlanValues, launcher: Launcher) -> None:
        self.plan, self.values, self.launcher, self.table = plan, values, launcher, launcher.table
        self.lock = threading.RLock()
        self.left = False
        self._calls = {one.call: copy.copy(one.call) for one in plan.calls}
        start = values.start
        for call in self._calls.values():
            call.variables, call.scope, call.settings = start.variables, start.scope, start.settings
            call.after = {sort: tuple(map(self._calls.__getitem__, found)) for sort, found in call.after.items()}
        self._unfilled = {one.call: one for one in plan.calls if one.recipe}
        self._filled: list[PredictedCall] = []
        self._pending: dict[PredictedCall, PredictedCall] = {}  # those of them with no answer, each with the plan's
        self._answers: dict[PredictedCall, Entry] = {}  # where each known answer came from
        self._changes = self.table.changes()  # when those were last known to be fresh
        self._ahead = deque(self._calls.values())  # from the first that the real run has not got past
        self._begun: set[Hashable] = set()  # steps
        self._checks_passed = 0
        self._known = -1  # how many values were known when calls were last filled in
        calls = list(self._calls.values())
        self.prediction = Prediction(calls, plan.obstacles, [], plan.max_concurrency, 1, False, False, partial=False)

    def begin_superstep(self, invocation: Invocation) -> None:
        """Give the running steps their analyses."""
        steps, control = list(invocation.steps.values()), invocation.loop.control
        if any(step.finished or step.uid not in self.plan.steps for step in steps) or invocation.resuming:
            raise Departure
        if control is not None and control.drain_requested:
            raise Departure
        for step in steps:
            self.values.tracker.of(step).analysis = list(map(self._own, self.plan.steps[step.uid]))
            self._begun.add(step.uid)
        self._known = -1 if self.launcher.halted else self._known

    def leave(self) -> None:
        """A running step's analysis may rest on a request that was never built, and that may turn out to write."""
        self.left, unfilled = True, {self._calls[one.call] for one in self.plan.calls} - set(self._filled)
        for step in self.values.tracker.running():
            if any(call in unfilled and call.request.kind == "http" for call in step.predicted()):
                step.analysis = None
        self.values.idle.clear()  # they refer to the values, and a cycle would wait for the garbage collector

    def _own(self, found: StepAnalysis) -> StepAnalysis:
        twin = copy.copy(found)
        twin.calls = [self._calls[call] for call in found.calls]
        return twin

    def advance(self, *, launch: bool = True) -> None:
        """Fill in and start the calls that are ready. Without `launch`, only fill in those of the running steps."""
        self._check_answers()
        self._take_answers()
        while self._known != len(self.values.known):
            self._known = len(self.values.known)
            try:
                self._fill(begun_only=self.launcher.halted or not launch)
            except Raised as raised:
                raise Departure from raised
            self._take_answers()  # the scout may have started one of those calls
        if not launch:
            self._known = -1  # so that the next call of this fills in the rest
        elif not self.launcher.halted and None in map(_ENTRY, self._pending):
            self._note_who_waits()
            self.launcher.launch(self.prediction, lambda: not (self.left or self.values.tracker.stopped))
            self._take_answers()  # one may share an answer that is there already
            if self._known != len(self.values.known):
                self.advance()
        if any(map(self.values.has, self.plan.exits)):
            raise Departure

    def _check_answers(self) -> None:
        """Depart unless the real run has got, or is still going to get, each answer that formulas have used."""
        if [*map(_ENTRY, self._answers)] != [*self._answers.values()]:
            raise Departure
        if self._changes != (changes := self.table.changes()):
            self._changes = changes
            for call, entry in self._answers.items():
                self._check_fresh(call, entry)

    def _check_fresh(self, call: PredictedCall, entry: Entry) -> None:
        if not call.made and entry.usable and not self.table.fresh(entry):
            raise Departure  # a write has overtaken it

    def _take_answers(self) -> None:
        """Its sender sets an entry's `view` a moment before `ended`, and only then can the answer be taken."""
        for call in [call for call in self._pending if call.entry and call.entry.ended]:
            entry = cast("Entry", call.entry)
            if entry.error is not None and entry.takers + entry.usable:
                raise Departure
            self._check_fresh(call, entry)
            if entry.view:
                self._answers[call], call.answer, self.values.known[call.uid] = entry, entry.view, entry.view[0]
                del self._pending[call]

    def ready(self) -> list[PlannedCall]:
        """The calls that have all they need, and are not filled in yet."""
        known = self.values.known.keys()
        return [one for one in self._unfilled.values() if known >= one.needs]

    def _fill(self, *, begun_only: bool) -> None:
        """`begun_only` leaves out later steps' calls. The rest still keep fresh the reads that were started."""
        values, checks = self.values, self.plan.checks
        while self._checks_passed < len(checks) and values.has(checks[self._checks_passed].needs):
            values.of(checks[self._checks_passed].formula)
            self._checks_passed += 1
        ready = [one for one in self.ready() if not begun_only or one.call.uid[0] in self._begun]
        if ready:
            began = GOVERNOR.core_share.mark()
            for planned in ready:
                del self._unfilled[planned.call]
                self._fill_in(planned)
            GOVERNOR.core_share.computed_since(began)

    def _fill_in(self, planned: PlannedCall) -> None:
        assert planned.recipe and planned.checks <= self._checks_passed
        call, request = self._calls[planned.call], self.values.of(planned.recipe.request)
        if not request.key or request.declined:
            raise Departure
        request.whole = request.whole or call.request.whole  # later code shows how the reply is used
        if request.kind == "http":
            call.after |= self._earlier_requests(call, request)
        with self.table.lock:
            claimed = set(map(_ENTRY, self._filled))
            call.request, call.entry = request, self.table.find(request, claimed)
        self._filled.append(call)
        self._pending[call] = planned.call

    def _earlier_requests(self, call: PredictedCall, request: Any) -> dict[tuple[str, Hashable], Any]:
        """The plan's pass did not know which earlier requests are equal to this one, or go to its host."""
        calls = self.prediction.calls
        earlier = [other for other in calls[: calls.index(call)] if other.request.kind == "http"]
        return {
            ("request", request.key): tuple(other for other in earlier if other.request.key == request.key),
            ("host", request.host): tuple(other for other in earlier if other.request.host == request.host),
        }

    def _note_who_waits(self) -> None:
        """A call goes early only if the real run has something to wait for before it gets there."""
        ahead = self._ahead
        while ahead and ahead[0].made and ahead[0].entry and ahead[0].entry.ended:
            ahead.popleft()
        reached, untaken = [], 0
        for call in () if self.plan.slow else ahead:
            reached.append(call)
            untaken += not call.made
            if not (call.entry and call.entry.ended) or untaken > 1:
                break
        for call, planned in self._pending.items():
            call.behind = planned.behind and call not in reached
