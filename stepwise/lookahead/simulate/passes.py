"""One pass of the scout over a run: from the steps that are running, as far as it can see."""

from __future__ import annotations

import sys
import threading
import time
import traceback
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

from stepwise.lookahead.record import LONGEST_WAIT
from stepwise.lookahead.simulate import outdating, supersteps
from stepwise.lookahead.simulate.cache import PassCache
from stepwise.lookahead.simulate.evaluator import Enough, RunEvaluator
from stepwise.lookahead.simulate.prediction import Prediction, due, waits_of, waits_of_step
from stepwise.lookahead.simulate.walk import Stop, live
from stepwise.lookahead.tracking import Tracker
from stepwise.run.state import Invocation
from stepwise.scout.findings import Obstacle
from stepwise.scout.state import StepContext
from stepwise.scout.values import OverBudget, Raised
from stepwise.settings.options import Settings
from stepwise.trace.decisions import scout as reasons
from stepwise.trace.decisions.codes import Message


class _NothingNew(BaseException):
    """The rest of a pass would find no call to start."""


class Simulator:
    """Runs one sort of pass over a run again and again, and caches what has not changed.

    A step is evaluated with an answer that has arrived only once something waits for that answer. The scheduler's
    pass lock guards the fields.

    Fields:
        guessing, previewing: the sort of pass; see `RunEvaluator`.
        cache: shared with the run's `first` simulator.
        last: the prediction of its latest pass over the whole run.
        skipping: the real run has moved since, and `last` was found to be still good.
    """

    def __init__(
        self, tracker: Tracker, first: Simulator | None = None, *, guessing: bool = False, previewing: bool = False
    ) -> None:
        self.tracker, self.run, self.guessing, self.previewing = tracker, tracker.run, guessing, previewing
        self.cache: PassCache = first.cache.sibling() if first else PassCache()
        self.last: Prediction | None = None
        self.skipping = False

    @property
    def _only_starts_calls(self) -> bool:
        """A job and the learner must know all that a step does, and `observe` mode all that the run waits for."""
        settings = self.run.settings
        return settings.mode == "on" and not (self.run.resumable or settings.learn)

    @property
    def may_skip(self) -> bool:
        """Whether an evaluation that could start no call may be left out."""
        return self._only_starts_calls and self.run.lookahead_is_optional and not self.previewing

    def evaluator(self, settings: Settings, deadline: float) -> RunEvaluator:
        """An evaluator for one pass, which must end by `deadline` on this thread's CPU clock."""
        self.cache.clear_if_full()
        seconds = deadline - time.thread_time()
        r = RunEvaluator(
            self.tracker, self.cache, settings, seconds, guessing=self.guessing, previewing=self.previewing
        )
        r.position.busy = self.tracker.busy
        r.context = StepContext(handler_verdicts=self.cache.handler_verdicts, loop=self.run.loop)
        return r

    def analyse_running(self, invocation: Invocation, deadline: float, over: threading.Event | None) -> Prediction:
        """Analyse each running step.

        Raises `NotInTime` once `over` is set. With no `over`, it raises that if any step is not in the cache.
        """
        fresh = False
        while True:
            r = self.evaluator(invocation.settings, deadline)
            r.pacing.cached_only, r.pacing.pause_over = over is None, over
            r.pacing.may_leave = self._only_starts_calls
            if not invocation.deferrable:
                r.pacing.fuel_to_wait_for = LONGEST_WAIT
            prediction = self.prediction_of(r, partial(supersteps.analyse_running, live(r, invocation)))
            steps = [self.tracker.of(step) for step in list(invocation.steps.values()) if not step.finished]
            waits = [
                w for step in steps for w in waits_of_step(step.analysis or [], learning=step.has_branches_to_learn)
            ]
            prediction.fresh = fresh = fresh or prediction.fresh
            if (wanted := due(prediction.calls, waits)) <= self.cache.wanted:
                return prediction
            self.cache.wanted |= wanted

    def predict(self, deadline: float, launch: Callable[[Prediction], None]) -> Prediction:
        """Follow the whole run. Raises `Overtaken` if the real run moves meanwhile.

        While the last prediction is not outdated, that is returned.
        """
        if self._last_stands():
            return self._skip()
        self.cache.wanted |= self._due()
        r = self.evaluator(self.run.root.settings, deadline)
        r.pacing.began_at, r.pacing.may_leave = self.tracker.position, self._only_starts_calls
        walk = live(r, self.run.root)
        unanalysed, first = any(step.analysis is None for step in self.tracker.running()), walk.superstep

        def progress() -> None:
            launch(self._found(r))
            if unanalysed and walk.superstep == first and self._last_stands():  # now that they have an analysis
                raise _NothingNew
            if self.guessing and self.last:  # its passes are long, and answers arrive meanwhile
                self.cache.wanted |= self._due()

        walk.progress = progress
        try:
            prediction = self.last = self.prediction_of(r, partial(supersteps.follow, walk))
        except _NothingNew:
            return self._skip()
        prediction.reached, self.skipping = walk.superstep, False
        return prediction

    def _last_stands(self) -> bool:
        return self.last is not None and self.may_skip and not outdating.is_outdated(self.last, self.tracker)

    def _skip(self) -> Prediction:
        assert self.last
        self.last.moves, self.skipping = self.tracker.position, True
        return self.last

    def _due(self) -> set[Hashable]:
        """What the last pass waited for and has come. A call that never started ends with its step."""
        if self.last is None:
            return set()
        steps = self.tracker.steps() if self.last.exhaustive else ()
        finished = {step.step.uid for step in steps if step.step.finished}
        return due([call for call in self.last.calls if call.entry or call.uid[0] not in finished], self.last.waits)

    def _found(self, r: RunEvaluator) -> Prediction:
        return Prediction(
            r.results.calls,
            r.results.obstacles,
            r.results.waits,
            r.results.max_concurrency,
            r.pacing.began_at or 0,
            self.guessing,
            self.previewing,
        )

    def prediction_of(self, r: RunEvaluator, evaluate: Callable[[], Any]) -> Prediction:
        complete, cut_short, at_tail, error = False, False, False, None
        try:
            evaluate()
            complete = True
        except Stop as stop:
            stop.__traceback__ = None
            at_tail = stop.obstacle.code == reasons.HORIZON.code and stop.obstacle.step in self.tracker.tail
        except Raised as raised:
            error, raised.__traceback__ = raised.error, None
            # After a guess, or code that it did not evaluate, the scout's picture may lack what the step needs.
            sure = isinstance(error, Exception) and not (r.guessing or any(r.position.hold))
            _note(r, reasons.RAISES.filled(error=type(error).__name__) if sure else reasons.CANNOT_FOLLOW)
        except Enough:
            cut_short = True
        except (OverBudget, RecursionError) as problem:
            _note(r, _limit_reached(problem))
        finally:
            self.tracker.uncharged_s += r.budget.uncharged_s
        prediction = self._found(r)
        prediction.waits = list({*r.results.waits, *waits_of(r.results.calls)})
        held = any(
            call.held and call.held is call.hold.effect and not call.request.invalidated_by for call in r.results.calls
        )
        prediction.partial, prediction.ended, prediction.cut_short = False, complete, cut_short
        prediction.crossed, prediction.error = bool(r.results.waits), error
        prediction.exhaustive = (complete or at_tail) and not (r.results.obstacles or any(r.results.waits))
        prediction.tasks = r.results.tasks
        prediction.doubtful, prediction.fresh = held or r.results.wants_guesses, r.results.fresh
        return prediction


def _limit_reached(problem: OverBudget | RecursionError) -> Message:
    """A library's `RecursionError` is due to the value that it was given, unless the scout had filled the stack."""
    if isinstance(problem, RecursionError):
        return reasons.STACK_TOO_DEEP
    own_frames = sum(1 for _ in traceback.walk_tb(problem.__traceback__))
    full = isinstance(problem.__cause__, RecursionError) and own_frames > sys.getrecursionlimit() * 3 // 4
    return reasons.STACK_TOO_DEEP if full else problem.message


def _note(r: RunEvaluator, message: Message) -> None:
    """Record why the pass ended, at the step that it had reached."""
    name, runnable = r.task.last_step
    r.results.obstacles.append(Obstacle.of(message, name, r.site_of_step(runnable)))
