"""What the scout knows of the real run's progress: for each running step, its analysis and how the real calls fit it.

The scout's analysis of a step, made on the step's real input, says which effects may come before each of its calls.
The real run counts those as each call arrives, and the rest when the step ends. With no analysis, anything may have
happened at any point.
"""

from __future__ import annotations

import contextvars
import sys
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

from stepwise.calls.context import CallContext
from stepwise.calls.spec import CallSpec, Effect
from stepwise.calls.table import Entry
from stepwise.libraries.threads import users_frames
from stepwise.lookahead.record import GraphRecord
from stepwise.run.state import ActualCall, Expectation, Invocation, Run, Step
from stepwise.runtime.sync_async import SYNC, blocks_a_loop
from stepwise.scout.findings import PredictedCall, StepAnalysis
from stepwise.scout.frames import Live
from stepwise.scout.heap import Pristine


class Checkpoint(NamedTuple):
    """Where a step's real code was at a call that the scout had not predicted. The scout goes on from there."""

    call: ActualCall
    frames: dict[tuple[str, int], Live]  # by the file and first line of each function
    pristine: Pristine  # what its objects held then
    variables: contextvars.Context


class TrackedStep:
    """The scout's record of one real step.

    Passes write `analysis`, `early_call`, `passes`, `pristine` and `resumed_from`, one pass at a time. The real step's
    threads write the rest. Both set a `PredictedCall`'s `made` and `entry` only under the table's lock.
    """

    def __init__(self, tracker: Tracker, step: Step) -> None:
        self.tracker, self.step = tracker, step
        self._analysis: tuple[int, list[StepAnalysis] | None] = 0, None  # with the step's setbacks at the time
        self.early_call: CallSpec | None = None  # the whole step, if it may run early
        self.passes = 0  # that are evaluating it now
        self.pristine: Pristine = {}  # what its objects held before it began
        self.began_unanalysed = False
        self.surprises = 0  # its calls that the analysis did not predict, or that lift an obstacle
        self.own_stores = 0  # how many of the table's effects are stores that its analysis predicted
        self.checkpoint: Checkpoint | None = None
        self.resumed_from: Checkpoint | None = None  # the last that a pass went on from

    @property
    def analysis(self) -> list[StepAnalysis] | None:
        setbacks, found = self._analysis
        return found if setbacks == self.step.setbacks else None

    @analysis.setter
    def analysis(self, found: list[StepAnalysis] | None) -> None:
        self._analysis = self.step.setbacks, found

    def predicted(self) -> Iterator[PredictedCall]:
        return (call for found in self.analysis or () for call in found.calls)

    @property
    def has_branches_to_learn(self) -> bool:
        """Whether to evaluate it once more with all its answers, since only that shows which way its branches went."""
        tracker = self.tracker
        return tracker.learning and (tracker.relearning or any(found.unsure for found in self.analysis or ()))

    def may_have_stored_unseen(self) -> bool:
        """Whether the real step may have made stores that an evaluation which ends now has made again.

        Not if that went on from the real variables, at a call whose answer the step is still waiting for.
        """
        if self.checkpoint and self.checkpoint is self.resumed_from and not self.checkpoint.call.entry.ended:
            self.began_unanalysed = False
        return self.began_unanalysed

    def stamp(self, *, exact: bool) -> Any:
        """A value that changes when the real step does something that an evaluation may not have predicted."""
        calls, inside = len(self.step.calls) if exact else self.surprises, []
        for child in self.step.children:
            steps = [self.tracker.of(step).stamp(exact=exact) for step in list(child.steps.values())]
            inside.append((child.supersteps, child.running, child.outcome is None, steps))
        return (id(self), calls, inside) if calls or inside else None

    def match(self, call: ActualCall) -> tuple[PredictedCall | None, Expectation]:
        request, run = call.request, self.step.run
        found = next((each for each in self.predicted() if not each.made and each.request.key == request.key), None)
        if found is None:
            varies = any(c.request.kind == "model" and c.varies for c in self.predicted())
            return None, Expectation(self.effects_before(None), varies=varies)
        # The user's code that runs early may be waiting for a lock that this caller holds.
        locked = request.transparent and any(not limit.calls for limit in found.limits)
        if run.resumable and found.request.pooled and not request.is_async:
            locked |= blocks_a_loop(SYNC)  # all of a worker's async jobs would wait for the batch
        reserved = () if found.entry else self._started_for_later(request)
        site = found.site and str(found.site)
        effects, whole = self.effects_before(found), found.request.whole
        return found, Expectation(effects, True, found.entry, reserved, not locked, whole, site=site)

    def _started_for_later(self, request: CallSpec) -> set[Entry]:
        """Equal calls that this step is sure to make later. Were one taken now, its own call would wait its turn."""
        if request.key not in self.step.run.table.entries:
            return set()
        return {call.entry for call in self.predicted() if call.entry and call.certain and not call.entry.guessed}

    def lifts_an_obstacle(self, call: PredictedCall) -> bool:
        """Whether reaching this call is worth a new pass. One on every iteration of a loop would be quadratic."""
        if call.hold.stop or call.hold.effect or not call.hold.memory:
            return any(call.hold)
        later = [each for each in self.predicted() if not (each.made or each is call)]
        # A store holds only the reads that are made in this process, and may hide the arguments of any call.
        unaffected = (c.request.invalidated_by != Effect.MEMORY and (c.request.key or c.needs) for c in later)
        return not (later and all(unaffected))

    def effects_before(self, until: PredictedCall | None) -> Effect:
        """What may have happened since the last call that was made: up to `until`, or up to the step's end."""
        if (analysis := self.analysis) is None:
            return Effect.WORLD
        effect = loose = Effect.NONE
        for found in analysis:
            loose = max(loose, found.loose)
            for call in found.calls:
                effect = Effect.NONE if call.made and call.certain else max(effect, call.gap)
                if call is until and call.certain:
                    return max(effect, loose)
            effect = max(effect, found.gap)
        return max(effect, loose)

    def effects_in_all(self) -> Effect:
        if (analysis := self.analysis) is None:
            return Effect.WORLD
        gaps = (gap for found in analysis for gap in (found.gap, found.loose, *(call.gap for call in found.calls)))
        return max(gaps, default=Effect.NONE)

    def take_checkpoint(self, call: ActualCall, context: CallContext) -> None:
        frames: dict[tuple[str, int], Live] = {}
        places = self.tracker.places[call] = []
        for frame in users_frames(sys._getframe(1), context):
            code = frame.f_code
            places.append((code.co_filename, frame.f_lineno))
            frames.setdefault((code.co_filename, code.co_firstlineno), Live(frame.f_lineno, dict(frame.f_locals)))
        call.span.site = call.span.site or next((f"{file}:{line}" for file, line in places), None)
        self.checkpoint = Checkpoint(call, frames, {}, contextvars.copy_context())


class Tracker:
    """The state that one run's scheduler and its passes share. The scheduler writes it, except where noted."""

    def __init__(self, run: Run, record: GraphRecord) -> None:
        self.run, self.record = run, record
        self.learning = run.settings.speculate or run.settings.mode == "observe"  # which way branches go
        self.relearning = run.settings.mode == "observe" or record.relearning_is_due()
        self.tail: frozenset[str] = frozenset()  # steps of the outermost graph that passes leave out
        self.analysed: Callable[..., None] | None = None  # see `Predictor.analysed`
        self.foresaw: Callable[..., None] | None = None  # and `Predictor.foresaw`
        self.stopped = False
        self.busy = False  # the real run has made a call or had an effect
        self.busy_until = 0.0  # the real run probably wants the GIL until then
        self.waiting: list[Any] = []  # the reasons for which the real run waits for an analysis
        self.interruptions = 0  # events within a step that outdate a pass. The table's lock guards it
        self.places: dict[ActualCall, list[tuple[str, int]]] = {}  # the user's lines that led to an unpredicted call
        self.uids: dict[ActualCall, Hashable] = {}  # of the predicted call that each turned out to be. Passes add to it
        self.reducer_effects: dict[Invocation, Effect] = {}  # passes write it, and the next superstep takes it
        self.uncharged_s = 0.0  # passes add the CPU time of work whose result is kept for the whole process
        self._steps: dict[Step, TrackedStep] = {}

    @property
    def position(self) -> int:
        """Grows whenever the real run does something that outdates a pass."""
        return self.run.progress + self.interruptions

    def of(self, step: Step) -> TrackedStep:
        return self._steps.get(step) or self._steps.setdefault(step, TrackedStep(self, step))

    def forget_steps(self) -> None:
        """The run has ended. Each step refers to this tracker, and a cycle would wait for the garbage collector."""
        self._steps = {}

    def steps(self) -> list[TrackedStep]:
        return list(self._steps.values())

    def running(self) -> list[TrackedStep]:
        return [tracked for step, tracked in list(self._steps.items()) if not step.finished]

    def note_reducers(self, invocation: Invocation, effect: Effect) -> None:
        self.reducer_effects[invocation] = max(effect, self.reducer_effects.get(invocation, Effect.NONE))
