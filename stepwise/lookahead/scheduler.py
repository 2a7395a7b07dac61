"""When the scout makes a pass over one run. While the run follows a kept plan, it makes none.

    a superstep, an unpredicted call or an answer    the running steps are checked, or evaluated anew
    then                                             a pass over all that lies ahead starts calls as it goes

`pass_runner` makes the passes. The real run pauses for an evaluation only where that saves more than it costs, and
within a small allowance.
"""

from __future__ import annotations

import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakSet

from langgraph.constants import START

from stepwise.calls.context import CallContext
from stepwise.calls.spec import NO_ADAPTER, Effect
from stepwise.calls.table import Entry
from stepwise.lookahead.launcher import Launcher
from stepwise.lookahead.pass_runner import HEAD_START_S, HURRIED_SUPERSTEPS, PassRunner
from stepwise.lookahead.pauses import Pauses
from stepwise.lookahead.record import GraphRecord
from stepwise.lookahead.rehearsal.opening import Opening
from stepwise.lookahead.simulate import branch_history, early_steps
from stepwise.lookahead.simulate.evaluator import NotInTime
from stepwise.lookahead.simulate.outdating import is_outdated
from stepwise.lookahead.simulate.prediction import due, waits_of_step
from stepwise.lookahead.tail import Tail
from stepwise.lookahead.tracking import TrackedStep
from stepwise.run.channels import has_users_reducers
from stepwise.run.state import ActualCall, Expectation, Invocation, Run, Step
from stepwise.runtime.sync_async import ASYNC, SYNC, Pause
from stepwise.runtime.threads import SCOUTS, NoThread
from stepwise.scout.findings import PredictedCall

Cause = Step | ActualCall | Entry  # the event that calls for a pass
WIDE_SUPERSTEP = 64  # steps. Checking them all on the real run's thread, at each one's call, would be quadratic
SENDING_S = 0.007  # about how long a client takes to build and send a request
OWN_CALL_FIRST_S = 0.003  # for how long of that it has the GIL to itself, before a wide plan is filled in

live: WeakSet[Scheduler] = WeakSet()


class Scheduler(PassRunner):
    """The scout as one run's `Lookahead`. It hears the run's events, and requests the passes that they call for."""

    def __init__(self, run: Run, record: GraphRecord, calls: list[ActualCall], launcher: Launcher) -> None:
        super().__init__(run, record, calls, launcher)
        self.tail = Tail(self.tracker)
        self._opening = Opening(run) if record.rehearsal_is_due() else None
        self._pauses = Pauses(self.tracker)
        self._matches: dict[ActualCall, PredictedCall | None] = {}  # from `expect` to `took`
        self._expected: set[ActualCall] = set()  # from `took` to `call_began`
        self._last_look_ms = 0.0
        live.add(self)

    @property
    def leaves_gaps(self) -> bool:
        """Whether the learner could find calls that this cannot."""
        return True

    @property
    def idle(self) -> bool:
        return not (self.awake and (self._wake.is_set() or self._lock.locked() or self.tracker.waiting))

    @property
    def spent_s(self) -> float:
        return self.budget.spent_s + self.planner.spent_s

    @property
    def busy(self) -> bool:
        calls = (call for step in self.tracker.running() for call in step.predicted() if call.concurrent)
        return not self.idle or any(c.certain and c.request.key and not (c.made or c.entry) for c in calls)

    @property
    def fruitful(self) -> bool:
        return self.launcher.promising or any(not call.own for call in self.calls)

    def close(self, *, may_plan: bool, finished: bool) -> None:
        self.run.recorder.trace.scout_ms = self.spent_s * 1000
        self.dependencies.close(self.launcher.objections, finished=finished)
        branch_history.of(self.settings).save()
        if any(entry.guessed and not entry.takers for entry in self.run.table.early):
            self.tracker.record.last_miss = self.tracker.record.runs
        if may_plan and self.fruitful and not (self.budget.exhausted or self.run.faults):
            self.planner.build_later(self.calls)
        if may_plan:
            self.tail.learn(self.calls)
            self.tracker.record.planned = self.planner.follower is not None
        if may_plan and self._opening:
            self._opening.rehearse_later(self.calls)
        self.planner.close()
        if may_plan and not self.run.resumable:  # a job goes on to ask what its steps have done
            self.tracker.forget_steps()

    # What the real run reports

    def superstep_began(self, invocation: Invocation) -> Pause | None:
        began_ms = invocation.superstep_began_ms
        self._hurried = self._hurried + 1 if began_ms - self._last_look_ms < HEAD_START_S * 1000 else 0
        self._last_look_ms, self.tracker.busy_until = began_ms, time.perf_counter() + SENDING_S
        first = next((step for step in invocation.steps.values() if not step.finished), None)
        if not (self.awake and first):
            return None
        # Such a step only copies the input, so there is nothing to evaluate until the next superstep.
        trivial = _copies_the_input(first)
        if self._opening and first.name != START:
            self._opening.note(invocation)
        if self.planner.covers(invocation, may_begin=first.name != START):
            self.predictions, self._quiet_until = [], -2
            return None
        if (
            (trivial and not (self.run.table.has_untaken_reads() and has_users_reducers(invocation.loop.specs)))
            or self.tail.holds(invocation)
            or (invocation is self.run.root and invocation.loop.step < self._quiet_until)
        ):
            return None
        return self.check_running_steps(invocation, first)

    def runnable_for(self, step: Step) -> Any:
        request = self.tracker.of(step).early_call
        return request and early_steps.taking(step.task.proc.steps[0], request)

    def expect(self, call: ActualCall) -> Expectation:
        if call.retaken:
            return Expectation()
        step = self.tracker.of(call.step)
        self._matches[call], expectation = step.match(call)
        step.own_stores += expectation.effects == Effect.MEMORY and expectation.predicted and not call.nested
        return expectation

    def took(self, call: ActualCall) -> None:
        tracker, step, predicted = self.tracker, self.tracker.of(call.step), self._matches.pop(call, None)
        if predicted:
            predicted.made, predicted.entry, tracker.uids[call] = True, call.entry, predicted.uid
        expected = False
        if predicted and predicted.certain and (not step.lifts_an_obstacle(predicted) or self._nothing_to_gain(step)):
            expected = True
            self._expected.add(call)
        step.surprises += not expected
        tracker.interruptions += not expected or step.passes > 0 or tracker.learning

    def call_began(self, call: ActualCall, context: CallContext) -> Pause | None:
        tracker, step = self.tracker, self.tracker.of(call.step)
        expected = call in self._expected or call.retaken or call.nested
        self._expected.discard(call)
        tracker.busy |= call.request is not step.early_call
        tracker.busy_until = time.perf_counter() + SENDING_S * call.own
        self._quiet_until, self._hurried = -2, 0
        if not self.awake:
            return None
        following = self.planner.follower is not None
        if not following and self.tail.expects(call):
            return None
        if not expected:
            self.planner.surprised(step)
        elif self._advance_plan(call):
            return None
        if not expected or following or self._pauses.teaches(step):
            step.take_checkpoint(call, context)
            return self.check_running_steps(call.step.invocation, call)
        if self.launcher.objections:  # the real run may have used a destination, or got past a screening
            self._request_pass(self._cause)
        if not call.entry.ended:
            self._real_run_waits.set()
        return None

    def _advance_plan(self, call: ActualCall) -> bool:
        """Where that is much work, the real run first sends its own call. False if there is no plan, or no longer."""

        def advance() -> None:
            if not self.planner.advance():
                self._request_pass(call)

        if call.own and self.planner.has_much_to_fill_in():
            with suppress(NoThread):
                (ASYNC if call.request.is_async else SYNC).later(OWN_CALL_FIRST_S, advance)
                return True
        return self.planner.advance()

    def call_answered(self, entry: Entry) -> Pause | None:
        step = entry.taker and self.tracker.of(entry.taker)
        if step and entry.error is not None:
            step.analysis = None  # until it is evaluated again, down its error path
        if not self.awake or (entry.ended and self.planner.advance()):
            return None
        if not entry.ended:
            self.planner.hand_over()  # a stream has named a tool call, which only the scout can follow
            self._previews += self.settings.early_tools and self.settings.mode == "on"
            self._request_pass(self._cause)
            return None
        calls = list(step.predicted()) if step else []
        waits = waits_of_step(step.analysis or [], learning=step.has_branches_to_learn) if step else []
        if step and (entry.error is not None or due(calls, waits)):
            if entry.error is None and not step.has_branches_to_learn and self._nothing_to_gain(step):
                return None
            return self.check_running_steps(step.step.invocation, entry)
        if step and self.tail.holds(step.step.invocation):
            return None
        ends_step = step and step.step.invocation.running == 1 and all(c.entry and c.entry.ended for c in calls)
        outdated = not self.predictions or any(each.due() or each.cut_short for each in self.predictions)
        outdated = outdated or any(each.skipping for each in self.simulators)  # which the scout's thread can tell
        if entry.error is not None or (outdated and not ends_step):
            self._request_pass(entry)
        elif any(each.unstarted() for each in self.predictions[:1]):
            self._request_pass(self._cause)  # room has come free
        return None

    def step_ended(self, step: Step, effect: Effect) -> None:
        tracked = self.tracker.of(step)
        self.tracker.busy |= effect == Effect.WORLD and step.span is not None
        if self.tracker.learning and tracked.analysis and not step.failed:
            branch_history.of(self.settings).record(step, tracked.analysis)
        tracked.checkpoint = tracked.resumed_from = None  # they hold the step's frames
        if self.planner.follower and not self.settings.learn:
            _drop_arguments(step.calls)
        if step.invocation.running and self.awake and not (self._all_started() or self.planner.advance()):
            self._request_pass(step)  # its siblings may take long

    def effects(self, of: Step | Invocation, *, in_all: bool = False) -> Effect:
        if isinstance(of, Invocation):
            return self.tracker.reducer_effects.pop(of, Effect.NONE)
        if _copies_the_input(of) and not has_users_reducers(of.invocation.loop.specs):
            return Effect.NONE  # it is never analysed
        return self.tracker.of(of).effects_in_all() if in_all else self.tracker.of(of).effects_before(None)

    # The running steps

    def check_running_steps(self, invocation: Invocation, cause: Cause) -> Pause | None:
        """Analyse an invocation's running steps. Returns a pause for that, if no remembered analysis holds."""
        self._real_run_waits.clear()
        with self.run.table.lock:
            self.tracker.interruptions += 1
        if len(invocation.steps) > WIDE_SUPERSTEP and self.run.lookahead_is_optional:
            self._go_on_unanalysed(invocation, cause, only=_caller_of(cause))
            return None
        hurried = self._hurried >= HURRIED_SUPERSTEPS
        if not hurried or self.run.table.entries or self.run.resumable or invocation.deferrable:
            with suppress(NotInTime):
                if self._lock.acquire(blocking=False):
                    try:
                        changed = self._timed(partial(self._analyse, invocation, cause, None))
                    finally:
                        self._lock.release()
                    self._analysed(cause, changed=changed)
                    return None
            if (limit_s := self._pauses.limit_s(invocation, cause)) != 0:
                return self._pause(invocation, cause, limit_s)
        self._go_on_unanalysed(invocation, cause)
        return None

    def _pause(self, invocation: Invocation, cause: Cause, limit_s: float | None) -> Pause | None:
        over, began = threading.Event(), time.perf_counter()

        def analyse() -> bool | None:
            with self._lock, suppress(NotInTime):
                return None if over.is_set() else self._timed(partial(self._analyse, invocation, cause, over))
            return None

        def resume() -> None:
            over.set()
            self.tracker.waiting.remove(cause)
            self._pauses.spent_s += time.perf_counter() - began
            if done.done() and (changed := done.result()) is not None:
                self._analysed(cause, changed=changed)
            else:
                self._go_on_unanalysed(invocation, cause)

        self.tracker.waiting.append(cause)
        try:
            done: Future[bool | None] = SCOUTS.submit(analyse)
        except NoThread:
            self.tracker.waiting.remove(cause)
            self._go_on_unanalysed(invocation, cause)
            return None
        return Pause(done, limit_s, resume)

    def _analyse(self, invocation: Invocation, cause: Cause, over: threading.Event | None) -> bool:
        """With no `over` it only checks remembered evaluations. Says whether anything new was found."""
        prediction = self.simulators[0].analyse_running(invocation, self.budget.deadline(), over)
        self.dependencies.note(prediction, cause)
        return prediction.fresh or bool(prediction.obstacles)

    def _analysed(self, cause: Cause, *, changed: bool) -> None:
        if changed or not self._all_started():
            self._request_pass(cause)
        if isinstance(cause, ActualCall):
            self._real_run_waits.set()
        self._last_look_ms = self.run.recorder.now()

    def _go_on_unanalysed(self, invocation: Invocation, cause: Cause, only: Step | None = None) -> None:
        """Let the steps run, and evaluate them meanwhile. Until then they count as having every effect."""
        for step in map(self.tracker.of, [only] if only else list(invocation.steps.values())):
            step.began_unanalysed |= step.analysis is None
        if has_users_reducers(invocation.loop.specs):
            self.tracker.note_reducers(invocation, Effect.WORLD)
        self._request_pass(cause)

    def _nothing_to_gain(self, step: TrackedStep) -> bool:
        """Whether evaluating a running step again could neither start a call nor keep an early read fresh."""
        if not (self.simulators[0].may_skip and (predictions := self.predictions)):
            return False
        latest = predictions[0] if predictions[0].complete else predictions[-1]
        if not latest.guessing and not latest.complete:
            return False
        if latest.guessing and (step.has_branches_to_learn or is_outdated(latest, self.tracker)):
            return False
        effect = step.effects_in_all()
        reads = (call for call in latest.calls if call.request.invalidated_by and call.request.invalidated_by <= effect)
        return all(call.made for call in reads)

    def _all_started(self) -> bool:
        return any(prediction.complete for prediction in self.predictions[:1])


def _drop_arguments(calls: list[ActualCall]) -> None:
    """Free what only sending or taking a call needs. Kept to the run's end, it would double the collector's work."""
    for call in calls:
        if call.first and (entry := call.entry).released and call.span.got_ms is not None:
            call.request.adapter = entry.request.adapter = NO_ADAPTER
            entry.value = entry.request.client = None


def _copies_the_input(step: Step) -> bool:
    return step.name == START and len(step.invocation.nodes[START].flat_writers) == 1


def _caller_of(cause: Cause) -> Step | None:
    """The step whose call has begun or been answered. None at the start of a superstep."""
    return cause.step if isinstance(cause, ActualCall) else cause.taker if isinstance(cause, Entry) else None
