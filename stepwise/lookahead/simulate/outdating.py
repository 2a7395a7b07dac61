"""Whether a pass could start anything that the last one did not.

Once a pass has seen the whole of a run, each call that is left is in flight or waits for answers. Until those come,
another pass would only evaluate the same steps on a slightly newer state. Skipping it starts nothing, so it is safe.
"""

from __future__ import annotations

from collections.abc import Hashable

from stepwise.calls.table import CallTable
from stepwise.lookahead.simulate.prediction import Prediction
from stepwise.lookahead.tracking import TrackedStep, Tracker
from stepwise.scout.findings import PredictedCall


def is_outdated(prediction: Prediction, tracker: Tracker) -> bool:
    """False only if the run is on the predicted path, and no call's answers have all come."""
    if not prediction.exhaustive:
        return True
    begun: dict[Hashable, TrackedStep] = {step.step.uid: step for step in tracker.steps()}
    running = [step.uid for step in list(tracker.run.root.steps.values()) if not step.finished]
    if not all(uid in prediction.tasks and uid in begun for uid in running):
        return True
    unanswered: set[Hashable] = set()
    waiting: list[PredictedCall] = []
    settled: set[Hashable] = set()  # the steps whose own analysis has nothing left to start
    for uid, step in begun.items():
        if step.step.finished:
            settled.add(uid)
        elif step.analysis is None or step.step.children:
            return True
        elif _has_nothing_to_start(step):
            settled.add(uid)
            unanswered |= _unanswered(step, prediction)
        elif not (prediction.guessing and _were_guessed(step, prediction)):
            return True
    for call in prediction.calls:
        if call.entry:
            if _is_lost(call, begun.get(call.uid[0]), tracker.run.table):
                return True
            unanswered.update(() if call.entry.ended else (call.uid,))
        elif call.uid[0] not in settled:
            unanswered.add(call.uid)
            waiting.append(call)
    return not all(_still_waits(call, unanswered) for call in waiting)


def _still_waits(call: PredictedCall, unanswered: set[Hashable]) -> bool:
    return not (call.request.key or call.held or call.request.has_prefix or call.needs.isdisjoint(unanswered))


def _has_nothing_to_start(step: TrackedStep) -> bool:
    """Whether all its calls have been sent, but for one that the real run is about to send itself."""
    unsent = [call for call in step.predicted() if not call.entry]
    return len(unsent) <= 1 and not any(call.behind or call.held for call in unsent)


def _unanswered(step: TrackedStep, prediction: Prediction) -> set[Hashable]:
    """Of a running step's calls. A prediction that did not know them has others in their place."""
    calls = list(step.predicted())
    pending: set[Hashable] = {call.uid for call in calls if not (call.entry and call.entry.ended)}
    if pending and len(calls) == 1:
        pending.update(call.uid for call in prediction.calls if call.uid[0] == step.step.uid)
    return pending


def _were_guessed(step: TrackedStep, prediction: Prediction) -> bool:
    """Whether the guesses included every request of the step that is known by now."""
    guessed = {call.request.key for call in prediction.calls}
    return all(call.request.key in guessed for call in step.predicted() if call.request.key and call.certain)


def _is_lost(call: PredictedCall, step: TrackedStep | None, table: CallTable) -> bool:
    """Whether a call that was sent has failed, has gone stale, or was a wrong guess."""
    entry = call.entry
    assert entry
    if entry.error is not None:
        return True
    return not entry.takers and (not table.fresh(entry) or (step is not None and step.step.finished))
