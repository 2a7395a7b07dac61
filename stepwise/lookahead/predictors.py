"""One run's `Lookahead`: chooses whether the run gets a predictor at all, and passes the run's events on to it.

A run has none where the scout has found nothing in earlier runs, where the governor sheds it, or in `observe` mode
between samples. Its calls are then only timed, and every step counts as having every effect. The scout joins such a
run only between two supersteps, where no running step can have made a call that it would not know of.

Under `learn` it has further predictors, which hear the same events and share the scout's launcher. See `proposals`.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import cached_property, partial, wraps
from typing import Any, TypeVar, cast

from langgraph.constants import START
from langgraph.pregel import Pregel

from stepwise.calls.context import CallContext
from stepwise.calls.spec import Effect
from stepwise.calls.table import Entry
from stepwise.lookahead import metrics
from stepwise.lookahead.governor import GOVERNOR, SURE_SURGE_RUNS, SURGE_RUNS, pays
from stepwise.lookahead.launcher import Launcher
from stepwise.lookahead.proposals import Predictor
from stepwise.lookahead.record import GraphRecord, record_for
from stepwise.lookahead.scheduler import Scheduler
from stepwise.run.marker import Marked
from stepwise.run.state import ActualCall, Expectation, Invocation, Run, Step
from stepwise.runtime.sync_async import Pause
from stepwise.scout.source import drop_old_trees
from stepwise.trace.decisions import ahead
from stepwise.trace.decisions.codes import Message

OBSERVED_FOR_LEARNING = 8  # runs
_NOTHING_KNOWN = Expectation()
Method = TypeVar("Method", bound=Callable[..., Any])


def _on_a_fault(answer: Any) -> Callable[[Method], Method]:
    """A fault in the method stops the predictors, and the real run goes on with this answer."""

    def guard(method: Method) -> Method:
        @wraps(method)
        def guarded(self: Predictors, *event: Any, **details: Any) -> Any:
            try:
                return method(self, *event, **details)
            except Exception as fault:
                self.run.fault(fault)
                return answer

        return cast(Method, guarded)

    return guard


class Predictors:
    """The real run's threads call it. Only `_scout` changes often, and it is set before it is used."""

    def __init__(self, run: Run, marked: Marked) -> None:
        marked.record = marked.record or record_for(run.root.nodes, run.settings)
        self.run, settings = run, run.settings
        self.record: GraphRecord = marked.record
        self._scout: Scheduler | None = None
        self._calls: list[ActualCall] = []  # those that the scout knows of
        self._unscouted: list[ActualCall] = []  # those made with other predictors and no scout
        self._most_calls: dict[str, int] = {}  # by step, of those that the scout was awake for
        self._seat = GOVERNOR.enter(self.record.costs)
        self._shed = self._woke_late = self.short_of_cpu = False
        self._put_off = False  # a surge of runs has put off waking the scout until the next superstep
        wanted = settings.call_ahead or settings.merge or settings.early_steps or settings.early_tools
        self._may_wake = settings.mode != "off" and wanted
        self._reason: Message | None = None  # why the run has no predictor
        self.record.runs += 1
        self._probing = settings.mode == "observe" or self.record.look_is_due()  # whether or not it has paid so far
        self._others: list[Predictor] = []
        self._others_s = 0.0  # their CPU time
        metrics.install()
        if self._may_wake:
            self._reason = self._why_not()
            self._may_wake = self._reason is not ahead.NOT_SAMPLED
            if self._reason is None:
                self._wake()
        if self._may_learn() and self._affordable() and not GOVERNOR.surging():
            run.guarded(self._add_others)

    def _may_learn(self) -> bool:
        """`observe` mode estimates what `learn` would save, in its first runs and those that it samples."""
        settings = self.run.settings
        if settings.mode == "observe":
            return self._scout is not None or self.record.runs <= OBSERVED_FOR_LEARNING
        return bool(settings.learn) and settings.mode == "on" and self.run.lookahead_is_optional

    def _add_others(self) -> None:
        """Each is imported here, so that a run without `learn` pays nothing for it."""
        from stepwise.lookahead.learner.watching import Learner

        if self._scout is None or self._scout.leaves_gaps:
            self._others.append(Learner(self.launcher, self.record))
        self._hear_the_scout()

    def _hear_the_scout(self) -> None:
        if self._scout and self._others:
            self._scout.tracker.analysed = partial(self._tell, "analysed")
            self._scout.tracker.foresaw = partial(self._tell, "foresaw")

    @cached_property
    def launcher(self) -> Launcher:
        return Launcher(self.run)

    def _tell(self, event: str, *details: Any, **named: Any) -> None:
        """Pass an event on to the other predictors."""
        began = time.thread_time()
        for other in self._others:
            self.run.guarded(partial(getattr(other, event), *details, **named))
        self._others_s += time.thread_time() - began

    def _why_not(self) -> Message | None:
        record, settings = self.record, self.run.settings
        if self.run.resumable:
            return None
        if settings.mode == "observe":
            return None if record.sample_is_due() else ahead.NOT_SAMPLED
        rests = self.run.lookahead_is_optional and record.rest.has_begun(settings) and not record.look_is_due()
        return ahead.RESTING if rests else None

    def _wake(self) -> None:
        self._may_wake, affordable, late = False, self._affordable(), self._count_calls() > 0
        may_wait = self.run.lookahead_is_optional and (late or not self.record.planned)
        has_one_step = len(self.run.root.nodes.keys() - {START}) == 1  # so for it, later means never
        self._put_off = affordable and may_wait and GOVERNOR.surging(SURE_SURGE_RUNS if has_one_step else SURGE_RUNS)
        self.short_of_cpu = not (affordable or self.run.settings.learn) and self._reason is ahead.SHED
        if affordable:  # even if it is put off, or every run of the surge would find a look due
            self.record.last_look = self.record.runs
        if self._put_off:
            self._reason = ahead.SHED
        elif affordable:
            self._reason, self._woke_late = None, late
            self._scout = _scheduler_for(self.run)(self.run, self.record, self._calls, self.launcher)
            self._hear_the_scout()

    def _join(self, invocation: Invocation) -> None:
        """Wake the scout at a superstep, if the only steps that are under way are the subgraphs that hold it."""
        enclosing = []
        while step := invocation.parent:
            enclosing.append(step)
            invocation, node = step.invocation, step.invocation.nodes.get(step.name)
            if invocation.running > 1 or not (node and isinstance(node.bound, Pregel)):
                return
        self._wake()
        for step in enclosing:
            step.begin()  # its routers are still to come

    def _count_calls(self) -> int:
        return sum([span.kind != "step" for span in self.run.recorder.trace.spans])

    def _affordable(self) -> bool:
        costs, late = self.record.costs, self._put_off and self._reason is ahead.SHED
        if not self.run.lookahead_is_optional or GOVERNOR.allows(costs, probing=self._probing, late=late):
            return True
        GOVERNOR.shed += 1
        self._shed, self._reason = True, ahead.SHED if pays(costs, 0.0) else ahead.DOES_NOT_PAY
        return False

    def _is_saturated(self) -> bool:
        """Whether a resting scout would be refused if it woke, so that the run may as well be traced briefly."""
        return GOVERNOR.saturated() and self.run.lookahead_is_optional and not self.run.settings.learn

    @property
    def active(self) -> bool:
        return self._scout is not None and self._scout.awake

    @property
    def absent(self) -> bool:
        return not (self._others or self.active)

    @property
    def busy(self) -> bool:
        return self._scout is not None and self._scout.busy

    def superstep_began(self, invocation: Invocation) -> Pause | None:
        if self._may_wake and self._is_saturated():
            self._may_wake, self.short_of_cpu, self._reason = False, True, ahead.SHED
            GOVERNOR.shed += 1
        elif self._put_off or self._may_wake:
            if self._put_off or not self.record.rest.covers(invocation.steps.values()):
                self._join(invocation)
        elif self._scout and self._scout.awake and (self._shed or not self._affordable()):
            self._scout.launcher.halted = True
            if not self.run.table.has_untaken_reads():  # with no predictor, they would count as stale and be sent again
                self._scout.stop()
                self.short_of_cpu = not self.run.settings.learn and self._reason is ahead.SHED
        pause = self._scout.superstep_began(invocation) if self._scout else None
        if self._others:
            self.launcher.halted |= self._shed or not self._affordable()
            self._tell("superstep_began", invocation)
        return pause

    @_on_a_fault(None)
    def runnable_for(self, step: Step) -> Any:
        return self._scout.runnable_for(step) if self._scout else None

    @_on_a_fault(_NOTHING_KNOWN)
    def expect(self, call: ActualCall) -> Expectation:
        expected = self._scout.expect(call) if self._scout else _NOTHING_KNOWN
        for other in self._others:
            expected = other.expect(call, expected)
        return expected

    @_on_a_fault(None)
    def took(self, call: ActualCall) -> None:
        if self._scout is None:
            if self._others and not call.retaken:
                self._unscouted.append(call)
            return
        if not call.retaken:
            self._calls.append(call)
        self._scout.took(call)

    @_on_a_fault(None)
    def call_began(self, call: ActualCall, context: CallContext) -> Pause | None:
        pause = self._scout.call_began(call, context) if self._scout else None
        if self._others:
            self._tell("call_began", call, context)
        return pause

    @_on_a_fault(None)
    def call_answered(self, entry: Entry) -> Pause | None:
        if self._scout and not self._shed and GOVERNOR.surging():  # the next superstep would be too late
            self.launcher.halted |= not self._affordable()
        pause = self._scout.call_answered(entry) if self._scout else None
        if self._others:
            self._tell("call_answered", entry)
        return pause

    @_on_a_fault(None)
    def step_ended(self, step: Step, effect: Effect) -> None:
        if self._others:
            self._tell("step_ended", step)
        if self._scout:
            self._most_calls[step.name] = max(self._most_calls.get(step.name, 0), len(step.calls))
            self._scout.step_ended(step, effect)
        elif not self.run.resumable:  # a job looks at its calls to decide on parking
            step.calls = []  # which frees its prompts and answers now, and spares the garbage collector too

    @_on_a_fault(Effect.WORLD)
    def effects(self, of: Step | Invocation, *, in_all: bool = False) -> Effect:
        return self._scout.effects(of, in_all=in_all) if self._scout else Effect.WORLD

    def stop(self) -> None:
        self._may_wake = self._put_off = False
        if self._scout:
            self._scout.stop()
        for other in self._others:
            other.stop()

    def close(self, *, finished: bool) -> None:
        scout, others = self._scout, self._others
        calls = list(dict.fromkeys(self._unscouted + self._calls)) if others else self._calls
        spent_s, whole = (scout.spent_s if scout else 0.0) + self._others_s, scout is not None and not self._shed
        saved_s = _saved_s(calls)
        for other in others:
            spent_s, saved_s = spent_s + other.spent_s, saved_s + other.saved_s
        learnt = bool(others) and self.run.settings.mode != "observe"  # there, the scout's cost sets the sampling
        predicted = finished and (scout is not None or learnt) and not self._shed
        planned = scout is not None and scout.planner.follower is not None
        GOVERNOR.leave(
            self._seat, spent_s=spent_s, saved_s=saved_s, predicted=predicted, finished=finished, planned=planned
        )
        spans = self.run.recorder.trace.spans
        if scout and whole:
            self.record.note(self._most_calls)
            self.record.rest.looked(spans, fruitful=scout.fruitful)
        elif self._reason is ahead.RESTING:
            self.record.rest.went_by(spans)
        if self._reason and (self.short_of_cpu or self._count_calls() > 1):
            self.run.recorder.decide(self._reason.at())
        if scout or others:
            self.launcher.close([call.entry for call in calls])
        if scout:
            scout.close(may_plan=whole and finished and not self._woke_late, finished=finished)
        if others:
            self._tell("close", finished=finished)
        drop_old_trees()


def _scheduler_for(run: Run) -> Callable[..., Scheduler]:
    if not run.settings.learn:
        return Scheduler
    from stepwise.lookahead.turns.stock_scheduler import scheduler_for

    return scheduler_for


def _saved_s(calls: list[ActualCall]) -> float:
    """About how long the real run would have waited for the calls that it did not have to send."""
    saved_ms = 0.0
    for call in calls:
        if not call.own and call.entry.ended and call.span.asked_ms is not None:
            work = call.entry.work
            saved_ms += max(0.0, min(work.end_ms, call.span.asked_ms) - work.start_ms)
    return saved_ms / 1000
