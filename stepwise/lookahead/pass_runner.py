"""Makes the passes that a run's scheduler requests, one at a time, and starts the calls that they find.

Evaluation happens only on the scout's threads, which all runs share. It competes with the real run for the GIL, so it
starts once the real run waits for a call, and gives way when the real run moves.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Hashable
from typing import Any

from stepwise.calls.table import Entry
from stepwise.lookahead.dependencies import Dependencies
from stepwise.lookahead.governor import GOVERNOR
from stepwise.lookahead.launcher import Launcher
from stepwise.lookahead.plans.planner import Planner
from stepwise.lookahead.record import GraphRecord
from stepwise.lookahead.run_budget import RunBudget
from stepwise.lookahead.simulate.evaluator import Overtaken
from stepwise.lookahead.simulate.passes import Simulator
from stepwise.lookahead.simulate.prediction import Prediction
from stepwise.lookahead.tracking import Tracker
from stepwise.run.state import ActualCall, Run
from stepwise.runtime.threads import SCOUTS, NoThread
from stepwise.scout.state import full_collections
from stepwise.trace.decisions import ahead

HURRIED_SUPERSTEPS = 8
OVERTAKEN_PASSES = 3
STANDSTILL_S = 0.015  # a run that reports nothing for this long is taken to be waiting
HEAD_START_S = 0.004  # how long the real run may go on without waiting before the scout works beside it


class PassRunner:
    """The part of a `Scheduler` that makes passes.

    `_lock` is held for a pass, and guards the simulators, the launcher and the budget. The real run's threads only
    try it. They write the fields that request a pass, and the scout's thread clears `_wake` as it begins one.
    """

    def __init__(self, run: Run, record: GraphRecord, calls: list[ActualCall], launcher: Launcher) -> None:
        self.run, self.settings, self.calls = run, run.settings, calls
        self.tracker = tracker = Tracker(run, record)
        self.awake = True
        self.budget = RunBudget(tracker, calls)
        self.predictions: list[Prediction] = []  # of the last pass: without guesses, then with them
        self.simulators = [first := Simulator(tracker), Simulator(tracker, first, guessing=True)]
        self.dependencies = Dependencies(tracker, calls)
        self.launcher = launcher
        self.planner = Planner(tracker, self.launcher, self.dependencies)
        self._previewer = Simulator(tracker, first, previewing=True)
        self._lock = threading.Lock()
        self._wake, self._real_run_waits = threading.Event(), threading.Event()
        self._serving = False  # a thread has taken up the requested pass, or is about to. `_serving_lock` guards it
        self._serving_lock = threading.Lock()
        self._cause: Any = None  # why a whole pass is requested. None asks only to start what the last one found
        self._previews = self._previewed = 0
        self._quiet_until = -2  # the superstep before which the last pass found no call
        self._overtaken = 0  # passes in a row that the real run cut off
        self._hurried = 0  # supersteps in a row that took no time and made no call

    def stop(self) -> None:
        self.awake, self.tracker.stopped, self.predictions = False, True, []
        self._real_run_waits.set()

    def _request_pass(self, cause: Any) -> None:
        if not (isinstance(cause, Entry) and self._cause):
            self._cause = cause
        self._wake.set()
        self._start_serving()

    def _start_serving(self) -> None:
        with self._serving_lock:
            if self._serving or not self.awake:
                return
            self._serving = True
        try:
            SCOUTS.submit(self._serve)
        except NoThread:
            self.stop()
            self.run.recorder.decide(ahead.NO_THREAD.at())

    def _serve(self) -> None:
        """Make one pass, and queue again if another is requested, so that runs take turns at the few threads."""
        position = self.tracker.position
        self._real_run_waits.wait(HEAD_START_S)
        if self.tracker.waiting:
            time.sleep(HEAD_START_S / 8)
        elif (
            self._hurried < HURRIED_SUPERSTEPS or position == self.tracker.position
        ) and not self._would_be_overtaken():
            with self._lock:
                self._wake.clear()
                self._timed(self._look_ahead)
        with self._serving_lock:
            self._serving = False
        if self._wake.is_set():
            self._start_serving()

    def _would_be_overtaken(self) -> bool:
        """Whether passes keep being cut off, and the real run is still going through answers that are there already."""
        if self._overtaken < OVERTAKEN_PASSES or self._real_run_waits.is_set() or not self.simulators[0].may_skip:
            return False
        return time.perf_counter() < self.tracker.busy_until + STANDSTILL_S

    def _timed(self, work: Callable[[], bool]) -> bool:
        """Do a pass, with `_lock` held. Its CPU time is counted however it ends, and a fault in it stops the scout."""
        began, position, collections = time.thread_time(), self.tracker.position, full_collections()
        GOVERNOR.passes.add(self)
        try:
            return self.awake and work()
        except Overtaken:
            self._overtaken += 1
            self._request_pass(self._cause)
        except Exception as error:
            if position == self.tracker.position:  # else it read what the real run was changing
                self.run.fault(error)
            self._request_pass(self._cause)
        finally:
            GOVERNOR.passes.discard(self)
            self.budget.charge(time.thread_time() - began, collected=collections != full_collections())
            if self.awake and (reason := self.budget.reason_to_stop()):
                self.stop()
                self.run.recorder.decide(reason.at())
        return False

    def _look_ahead(self) -> bool:
        if not self.run.root.running or self.planner.follower:
            return False  # the next superstep will ask again, or the run's leaving its plan
        cause = self._cause
        current = self.predictions and self.predictions[0].moves == self.tracker.position
        if cause is None and current and not self.simulators[0].skipping:
            self._launch(self.predictions[0])
        else:
            self._predict(cause or self.run.root)
            self._cause = None if self._cause is cause else self._cause
            first = self.predictions[0] if self.predictions else None
            drained = first and first.cut_short and not first.unstarted()  # a pool took all that was found
            made = zip(self.simulators, self.predictions, strict=False)
            if drained or any(found.due() for by, found in made if not by.skipping):  # or answers came in meanwhile
                self._request_pass(cause or self.run.root)
        # The reads that a stream has named come last: a step that ends with no analysis would make them stale.
        if (previews := self._previews) != self._previewed:
            self._launch(self._previewer.predict(self.budget.deadline(), self._launch))
            self._previewed = previews
        return True

    def _predict(self, cause: Hashable) -> None:
        found: list[Prediction] = []
        for simulator in self.simulators:
            found.append(simulator.predict(self.budget.deadline(), self._launch))
            self.dependencies.note(found[-1], cause)
            if not simulator.skipping:  # else it is an old prediction, whose calls the real run may have sent since
                self._launch(found[-1])
            self.predictions = [*found, *self.predictions[len(found) :]]
            if not (self.tracker.learning and found[0].doubtful) or (found[0].complete and self.settings.mode == "on"):
                break
        self.predictions, self._overtaken = found if self.awake else [], 0
        if not (found[0].calls or self.run.table.entries or self.tracker.analysed) and len(self.run.root.steps) == 1:
            self._quiet_until = found[0].reached

    def _launch(self, prediction: Prediction) -> None:
        if not self.launcher.launch(prediction, lambda: prediction.moves == self.tracker.position and self.awake):
            raise Overtaken
