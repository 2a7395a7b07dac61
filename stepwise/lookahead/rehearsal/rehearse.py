"""Decides whether a finished run is worth a rehearsal, and makes its passes within a budget of CPU time.

Every pass takes all GETs for reads. `suggest` works out any subset of them by itself, since an undeclared request
only makes later calls wait for it. The other settings each need a pass: `speculate`, and the functions in the way.
"""

from __future__ import annotations

import copy
import dataclasses
import hashlib
import os
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

from stepwise.calls.spec import CallSpec
from stepwise.calls.table import CallTable
from stepwise.libraries import handlers
from stepwise.lookahead.governor import BUSY, GOVERNOR
from stepwise.lookahead.record import GraphRecord
from stepwise.lookahead.rehearsal.allowance import ALLOWANCE
from stepwise.lookahead.rehearsal.evaluator import RehearsingEvaluator
from stepwise.lookahead.rehearsal.matching import Matching, real_calls
from stepwise.lookahead.simulate import supersteps
from stepwise.lookahead.simulate.evaluator import Overtaken, Surveys
from stepwise.lookahead.simulate.passes import Simulator
from stepwise.lookahead.simulate.prediction import Prediction
from stepwise.lookahead.simulate.walk import Superstep, walk_from
from stepwise.lookahead.tracking import Tracker
from stepwise.run.state import Run
from stepwise.scout.state import StepContext
from stepwise.scout.values import OverBudget
from stepwise.settings.options import Settings
from stepwise.trace import rehearsals
from stepwise.trace.decisions import offers
from stepwise.trace.model import Span, Trace
from stepwise.trace.rehearsals import Declarable, Rehearsal, RunShape, Variant

CPU_S = 1.0
MAX_SPANS = 400
LEAST_SLACK_MS = 20
MAX_CANDIDATES = 3
MAX_FLIPS = 6  # conditions that are tried both ways
# A guess does not pass a sleep, but it may take the branch that has none.
LIFTABLE = {"effect", "not-understood", "handler", "undecided", "new-destination", "screening", "sleep"}


def rehearse(run: Run, start: Superstep, requests: dict[int, CallSpec]) -> None:
    """Store a rehearsal of a run that began at `start`, with time that was reserved from the allowance."""
    began = time.thread_time()
    try:
        _rehearse(run, start, requests)
    except (Overtaken, OverBudget, OSError):  # the trace store says if this folder cannot be written
        pass
    except Exception:  # the run is over, so the app is free to change or close what the scout is looking at
        if run.settings.strict:
            raise
    finally:
        ALLOWANCE.settle(spent_s := time.thread_time() - began)
        GOVERNOR.spent_s += spent_s


def _rehearse(run: Run, start: Superstep, requests: dict[int, CallSpec]) -> None:
    """It is left out if it could show nothing new."""
    trace, home = run.recorder.trace, run.settings.home
    if not _has_slack(trace) or _is_in_the_way(run.settings):
        return
    shape, stamp = RunShape(trace), _stamp(trace, run.settings)
    if (known := rehearsals.load(home, shape)) and known.stamp == stamp:
        return
    passes = _Passes(run, start, requests, shape)
    candidates, variants = passes.all()
    rehearsals.save(home, shape, Rehearsal(1, stamp, candidates, variants, passes.step_ms))


def _is_in_the_way(settings: Settings) -> bool:
    return GOVERNOR.load() >= BUSY or ALLOWANCE.delays_exit(settings.mode)


def _has_slack(trace: Trace) -> bool:
    """Whether the run waited for several calls in turn, and one was unforeseen or held by what a setting lifts."""
    parents = {span.parent for span in trace.spans}
    calls = [span for span in trace.spans if span.kind != "step" and span.id not in parents and span.how == "direct"]
    times = sorted(span.end_ms - span.start_ms for span in calls)
    # The first call waits for nothing under any setting.
    held = any(each.code in LIFTABLE for each in trace.decisions) or any(not span.needs for span in calls[1:])
    return held and sum(times[:-1]) >= LEAST_SLACK_MS and len(trace.spans) <= MAX_SPANS


def _stamp(trace: Trace, settings: Settings) -> str:
    """It changes when a file that made a step or a call is edited, or a declaration changes."""
    sites = (*trace.drawn.values(), *(span.site for span in trace.spans))
    paths = sorted(filter(os.path.isfile, {site.rpartition(":")[0] for site in sites if site}))
    parts = [os.stat(path).st_mtime_ns for path in paths], settings.declarations
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


class _Pass(NamedTuple):
    evaluator: RehearsingEvaluator
    prediction: Prediction
    matching: Matching

    @property
    def misfits(self) -> int:
        return self.matching.misfits + (not self.prediction.ended)


class _Passes:
    """The passes over one run.

    Fields:
        step_ms: the CPU time for each step with calls, in the quickest pass. The first also pays for imports.
        _taken: the conditions that are thought to have been true in it.
        _within: by a function's bare name, the spans of its calls. A pass that declares it does not see those.
        _surveys: in place of the process's, which would keep this run's context alive under settings that no run has.
    """

    def __init__(self, run: Run, start: Superstep, requests: dict[int, CallSpec], shape: RunShape) -> None:
        self._run, self._start, self._shape = copy.copy(run), start, shape
        self._run.table = CallTable()  # so that every answer is pending
        spans = list(run.recorder.trace.spans)
        self._steps, self._real = [span for span in spans if span.kind == "step"], real_calls(spans, requests)
        parents = {span.parent for span in spans}
        self._calling = {step.name for step in self._steps if step.id in parents}
        self._deadline = time.thread_time() + CPU_S
        self._taken: frozenset[str] = frozenset()
        self.step_ms = CPU_S * 1000
        self._within: dict[str, set[int]] = {}
        self._surveys: Surveys = WeakKeyDictionary()

    def _give_way(self) -> None:
        """Leave most of the GIL to any run in progress, and give up if the process is busy or waiting to end."""
        GOVERNOR.give_way()
        if _is_in_the_way(self._start.settings):
            raise Overtaken

    def all(self) -> tuple[list[Declarable], list[Variant]]:
        plain = self._pass([], speculate=False)
        guessing = self._guessing_pass([])
        variants = [self._variant(each, []) for each in (plain, guessing)]
        best = min(guessing, plain, key=lambda each: each.misfits)
        for name, uids in best.evaluator.calls_within.items():
            self._within.setdefault(name.rpartition(".")[2], set()).update(best.matching.spans_of(uids))
        writers = plain.evaluator.ruled_out | guessing.evaluator.ruled_out
        found = {
            one.name: dataclasses.replace(one, writes=one.writes or one.name in writers)
            for each in (plain, guessing)
            for one in each.evaluator.candidates(each.prediction.obstacles, self._calling)
        }
        usable = [one for one in found.values() if not (one.writes or offers.names_an_action(one.name))]
        usable = usable[:MAX_CANDIDATES]
        # All of them, and then all but each one, which shows whether that one is needed.
        for declared in filter(None, [usable, *([one for one in usable if one is not other] for other in usable)]):
            if time.thread_time() < self._deadline:
                passes = self._pass(declared, speculate=False), self._guessing_pass(declared)
                variants += [self._variant(each, declared) for each in passes]
        return list(found.values()), variants

    def _variant(self, done: _Pass, declared: list[Declarable]) -> Variant:
        guessing = done.evaluator.guessing
        needs = self._shape.stored(done.matching.needs(guessing=guessing))
        inside = [self._shape.positions[span_id] for span_id in done.matching.declared_code()]
        return Variant([one.name for one in declared], guessing, needs, inside)

    def _guessing_pass(self, declared: list[Declarable]) -> _Pass:
        """The run did not record which way its conditions went. So flip each, and keep what fits its calls better."""
        best, tried = self._pass(declared, speculate=True), set[str]()
        while best.misfits and len(tried) < MAX_FLIPS and time.thread_time() < self._deadline:
            # A pass that stopped short probably took its last turn wrongly.
            conditions = [*best.evaluator.conditions][:: 1 if best.prediction.ended else -1]
            if (condition := next((each for each in conditions if each not in tried), None)) is None:
                break
            tried.add(condition)
            self._taken ^= {condition}
            other = self._pass(declared, speculate=True)
            leads_on = bool(other.evaluator.conditions.keys() - best.evaluator.conditions.keys())
            if other.misfits < best.misfits or (other.misfits == best.misfits and leads_on):
                best = other
            else:
                self._taken ^= {condition}
        return best

    def _pass(self, declared: list[Declarable], *, speculate: bool) -> _Pass:
        given = self._start.settings
        names = {
            setting: (*getattr(given, setting), *(one.name for one in declared if one.setting == setting))
            for setting in ("read_only", "harmless")
        }
        names["read_only"] += tuple(f"{method} *" for method in offers.READING_METHODS)
        run = copy.copy(self._run)
        run.settings = settings = given.model_copy(update={**names, "speculate": speculate, "mode": "observe"})
        tracker = Tracker(run, GraphRecord())
        r = RehearsingEvaluator(tracker, self._deadline - time.thread_time(), self._steps, self._taken, self._give_way)
        r.context = StepContext(handler_verdicts=r.cache.handler_verdicts, loop=run.loop)
        r.surveys = self._surveys
        r.position.busy = True  # so that no step is taken to run early as a whole
        # A walk changes its triggers, so each gets a copy. No step has begun, so the counts stay as they are.
        start = dataclasses.replace(
            self._start.before_its_steps(), settings=settings, iterations=self._start.iterations.copy()
        )
        handlers.stand_before(r, start.handlers)
        simulator = Simulator(tracker, guessing=speculate)
        began = time.thread_time()
        prediction = simulator.prediction_of(r, partial(supersteps.follow, walk_from(r, start)))
        self._deadline += r.budget.uncharged_s  # parsing source, which no later pass or run repeats
        spent_s, steps = time.thread_time() - began - r.budget.uncharged_s, {call.uid[0] for call in prediction.calls}
        self.step_ms = min(self.step_ms, round(spent_s * 1000 / max(1, len(steps)), 1))
        return _Pass(r, prediction, Matching(prediction.calls, self._real, partial(self._made_by, r)))

    def _made_by(self, r: RehearsingEvaluator, name: str) -> Callable[[Span], bool]:
        lines, within = r.lines_of(name), self._within.get(name, ())
        return lambda span: span.site in lines or span.id in within
