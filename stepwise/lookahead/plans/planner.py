"""One run's use of its graph's plans: which it follows, when it leaves one, and what to build after it."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Hashable
from functools import partial

from stepwise.lookahead.dependencies import Dependencies
from stepwise.lookahead.launcher import Launcher
from stepwise.lookahead.plans import building, keeping
from stepwise.lookahead.plans.following import Follower
from stepwise.lookahead.plans.formulas import Departure
from stepwise.lookahead.plans.keeping import EntryPoint
from stepwise.lookahead.simulate.walk import Superstep
from stepwise.lookahead.tracking import TrackedStep, Tracker
from stepwise.run.channels import state_keys
from stepwise.run.state import ActualCall, Invocation
from stepwise.trace.decisions import ahead

MANY_CALLS = 5


class Planner:
    """The real run's threads call it, and those of its early calls. The scout makes no pass while it has a follower."""

    def __init__(self, tracker: Tracker, launcher: Launcher, dependencies: Dependencies) -> None:
        self.tracker, self.run, self.launcher, self.dependencies = tracker, tracker.run, launcher, dependencies
        self.follower: Follower | None = None
        self.spent_s = 0.0
        self._point: EntryPoint | None = None  # where the follower's plan begins
        self._covered: Collection[Hashable] = ()  # the steps of the last plan that was followed
        self._wanted: list[tuple[EntryPoint, Superstep]] = []  # where the run found no plan
        self._looking = True  # for a superstep at which a plan should begin
        settings = self.run.settings
        self._possible = settings.mode == "on" and settings.call_ahead and not (settings.steps or settings.graphs)
        self._possible &= self.run.lookahead_is_optional and not (settings.routes and settings.routed_steps)

    def covers(self, invocation: Invocation, *, may_begin: bool) -> bool:
        """Whether a plan looks after the superstep that is beginning."""
        follower = self.follower
        if follower and self._following(follower, partial(follower.begin_superstep, invocation)):
            return self.advance()
        if not (may_begin and self._possible and invocation is self.run.root):
            return False
        began = time.thread_time()
        follower = self._begin(invocation)
        self.spent_s += time.thread_time() - began
        if not (follower and self._following(follower, partial(follower.begin_superstep, invocation))):
            return False
        # Unless a step takes time by itself, the real run's own call is sent first.
        following = self._following(follower, partial(follower.advance, launch=follower.plan.slow))
        self.dependencies.note(follower.prediction, next(iter(invocation.steps.values())))
        self.run.recorder.decide(ahead.PLANNED.at())
        return following

    def _begin(self, invocation: Invocation) -> Follower | None:
        record, is_new = self.tracker.record, any(s.uid not in self._covered for s in invocation.steps.values())
        point = keeping.entry_point(record, invocation, create=self._looking and is_new)
        if point is None or not is_new or not (point.plans or point.is_due(record)):
            self._looking &= point is None or point.refused or not is_new
            return None
        if fault := point.fault:
            point.fault = None
            raise fault
        start = Superstep.of(invocation, state_keys(invocation.loop.specs))
        if start.resuming or start.draining or start.warms:
            return None
        if (found := point.find(start, self.tracker)) is None:
            self._wanted += [(point, start)] * self._looking
            self._looking &= point.refused
            return None
        follower = Follower(*found, self.launcher)
        with self.run.table.lock:  # so a pass that is under way starts nothing more
            self.follower, self._point, self._covered = follower, point, follower.plan.steps
            self.tracker.interruptions += 1
        self._looking = True
        return follower

    def advance(self) -> bool:
        """Start what can start now. False if there is no plan to follow, or no longer."""
        follower = self.follower
        return follower is not None and self._following(follower, follower.advance)

    def has_much_to_fill_in(self) -> bool:
        """Whether `advance` would take longer than sending a request does."""
        if (follower := self.follower) is None:
            return False
        with follower.lock:
            return len(follower.ready()) >= MANY_CALLS

    def _following(self, follower: Follower, work: Callable[[], None]) -> bool:
        with follower.lock:
            began = time.thread_time()
            try:
                if not follower.left:
                    work()
            except Departure:
                self._leave(follower)
            except Exception as fault:
                self._leave(follower, discard=True)
                self.run.fault(fault)
            self.spent_s += time.thread_time() - began
            return not follower.left

    def surprised(self, step: TrackedStep) -> None:
        """A step has made a call that the plan does not have. If the plan had another, it is never used again."""
        if follower := self.follower:
            with follower.lock:
                wrong = any(call.request.key and not (call.made or call.concurrent) for call in step.predicted())
                self._leave(follower, discard=wrong)

    def hand_over(self) -> None:
        if follower := self.follower:
            with follower.lock:
                self._leave(follower)

    def _leave(self, follower: Follower, *, discard: bool = False) -> None:
        follower.leave()
        self.follower = None
        if discard and self._point:
            self._point.discard(follower.plan)

    def close(self) -> None:
        self.hand_over()
        self._wanted = []

    def build_later(self, calls: list[ActualCall]) -> None:
        """The run has finished, with the scout awake to its end."""
        for point, start in self._wanted:
            build = partial(building.build, self.tracker, start, made=calls, met=self.dependencies.met)
            point.build_later(self.tracker.record, build)
