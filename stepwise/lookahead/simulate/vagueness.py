"""When a step that was evaluated on a vaguer state need not be evaluated again.

What holds for an unknown value holds for what it turns out to be. So the old evaluation is still true, and a new one is
worth making only if one of the step's calls could now be built.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from langchain_core.messages import BaseMessage

from stepwise.lookahead.simulate.cache import Evaluation
from stepwise.lookahead.simulate.evaluator import RunEvaluator
from stepwise.scout.findings import PredictedCall
from stepwise.scout.heap import EVERYTHING, same
from stepwise.scout.kinds import attributes_of
from stepwise.scout.values import MISSING, NOTHING, Unknown

Changes = list[tuple[Any, Any]]  # the old and the new value of each key of the state that differs


def still_waits(r: RunEvaluator, evaluation: Evaluation, changes: Changes) -> bool:
    """Whether only unknown values changed, and each of the step's calls still waits for some other answer."""
    if r.task.running or not _has_only_vague_calls(evaluation):
        return False
    pending = {call.uid for call in (*r.results.calls, *evaluation.calls) if call.answer is None}
    if all(type(old) is Unknown and not old.options for old, _ in changes):
        later = NOTHING.union(*(new.needs for _, new in changes if type(new) is Unknown))
        if not (all(type(new) is Unknown for _, new in changes) or all(c.needs & pending for c in evaluation.calls)):
            return False
        needs = [call.needs | later for call in evaluation.calls]
    elif r.pacing.may_leave and _were_vaguer(r, evaluation, changes):
        needs = [_as_now_predicted(r, call) for call in evaluation.calls]
        if not all(each & pending for each in needs):
            return False
    else:
        return False
    for call, now in zip(evaluation.calls, needs, strict=True):
        call.needs, call.noted = now, call.noted and now <= call.needs
    return True


def only_call_in_flight(r: RunEvaluator) -> PredictedCall | None:
    """The running step's call, if its analysis found just that one and it has no answer yet.

    A guessing pass then learns nothing from the step that it did not know before the step began.
    """
    step = r.task.running
    if not (step and r.guessing and r.pacing.may_leave and step.analysis) or step.step.children:
        return None
    calls = list(step.predicted())
    plain = not any(found.obstacles or found.stores or found.gap or found.loose for found in step.analysis)
    if not plain or step.surprises or len(calls) != 1:
        return None
    (call,) = calls
    sent_by_the_step = call.request.key and call.certain and not (call.held or call.gap or call.behind)
    return call if sent_by_the_step and not (call.entry and call.entry.ended) else None


def covers(r: RunEvaluator, evaluation: Evaluation, changes: Changes) -> bool:
    """Whether an evaluation from before a step began can stand for the step while its only call is in flight."""
    simple = len(evaluation.calls) == 1 and not (evaluation.stores or evaluation.obstacles)
    return simple and _has_only_vague_calls(evaluation) and _were_vaguer(r, evaluation, changes)


def without_id(obj: Any) -> dict[str, Any]:
    """A message gets its id only when it is really written, and few steps look at it."""
    return vars(obj) | {"id": None, "response_metadata": None} if isinstance(obj, BaseMessage) else vars(obj)


def _has_only_vague_calls(evaluation: Evaluation) -> bool:
    keyed = any(call.request.key for call in evaluation.calls)
    return bool(evaluation.calls) and not keyed and EVERYTHING not in evaluation.reads


def _as_now_predicted(r: RunEvaluator, call: PredictedCall) -> frozenset[Hashable]:
    """A call's needs. One that stood for a step's unknown calls brings in those that have taken its place."""
    gone = call.needs - {other.uid for other in r.results.calls}
    steps = {uid[0] for uid in gone}  # type: ignore[index]
    return call.needs | {other.uid for other in r.results.calls if other.uid[0] in steps and other.answer is None}


def _were_vaguer(r: RunEvaluator, evaluation: Evaluation, changes: Changes) -> bool:
    holds_its_input = evaluation.found.uses_ids or evaluation.found.stores
    return not holds_its_input and all(_is_vaguer(r, old, new) for old, new in changes)


def _is_vaguer(r: RunEvaluator, old: Any, new: Any) -> bool:
    """Whether all that was known of `old` is true of `new`, apart from a message's id."""
    if old is new:
        return True
    if type(old) is list and type(new) is list:
        unchanged = id(old) not in r.heap.overlay and id(new) not in r.heap.overlay
        return unchanged and len(old) == len(new) and all(_is_vaguer(r, *pair) for pair in zip(old, new, strict=True))
    if type(old) is not Unknown or old.options or old.item is not MISSING or new is MISSING:
        return same(old, new, without_id)
    kind = new.kind if type(new) is Unknown else type(new)
    if (old.kind and not (kind and issubclass(kind, old.kind))) or (old.plain and not r.heap.is_plain(new)):
        return False
    if type(new) is Unknown and new.absent:
        return False
    fields = new.fields if type(new) is Unknown else attributes_of(new) or {}
    known = {name: value for name, value in old.fields.items() if name != "id"}
    return id(fields) not in r.heap.overlay and all(_is_vaguer(r, v, fields.get(n, MISSING)) for n, v in known.items())
