"""Evaluates one step or router on a state, and reuses the evaluation for as long as it is valid.

It is valid while the state keys that it used have the same values, its calls have the same outcomes, and nothing
before it has stored anything new. So a pass over many steps evaluates only those that changed.
"""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

from langchain_core.messages import BaseMessage

from stepwise.calls.spec import Effect
from stepwise.lookahead import safety
from stepwise.lookahead.record import LONG_STEP, LONGEST_WAIT, MAX_FUEL, code_of
from stepwise.lookahead.simulate import vagueness
from stepwise.lookahead.simulate.cache import Evaluation
from stepwise.lookahead.simulate.edges import ROOT
from stepwise.lookahead.simulate.evaluator import Enough, LeftUntilDecided, NotInTime, RunEvaluator
from stepwise.scout import calling
from stepwise.scout.concrete import Settle, attributes_of
from stepwise.scout.findings import StepAnalysis
from stepwise.scout.heap import EVERYTHING, same
from stepwise.scout.kinds import CONTAINERS
from stepwise.scout.values import MISSING, NotUnderstood, OverBudget, Raised, Unknown


def evaluate(
    r: RunEvaluator,
    key: Hashable,
    values: dict[str, Any],
    mapper: Any,
    run: Callable[[Any], Any],
    digest: Callable[[Any], Any],
) -> Evaluation:
    """Evaluate `run(state)`. `values` holds the state's keys, or the whole input under ROOT."""
    r.check_current()
    common, own = r.cache.common, r.cache.own
    setting = (
        r.position.hold,
        r.position.stored,
        r.mode.limits,
        r.mode.concurrent,
        tuple(r.flow.doubts),
        r.mode.trusted,
        r.mode.catching,
    )
    exact = r.guessing or r.previewing
    evaluation = None if r.mode.muted else _cached(r, key, setting, values)
    if evaluation is None:
        if r.pacing.cached_only:
            raise NotInTime
        began, stamp = r.budget.fuel, _stamp(r, exact=exact)
        evaluation, r.results.fresh = _evaluate_within_limit(r, (stamp, setting), values, mapper, run, digest), True
        _note_cost(r, r.budget.fuel - began, evaluation.found)
        # An evaluation that guessed nothing serves every sort of pass, but only the plain pass analyses a running step.
        neutral = not (
            evaluation.found.guessable or r.position.hold.effect or r.previewing or (exact and r.task.running)
        )
        if not r.mode.muted:
            (common if neutral else own)[key] = evaluation
    for owner, content in evaluation.stores:
        r.heap.replace(owner, content)
    r.heap.owned = set()
    r.position.stored = evaluation if evaluation.stores else r.position.stored
    r.position.behind |= evaluation.found.sleeps or evaluation.found.slow or r.position.behind_beside
    return evaluation


def _cached(r: RunEvaluator, key: Hashable, setting: Any, values: dict[str, Any]) -> Evaluation | None:
    for cached, exact in (r.cache.common, False), (r.cache.own, r.guessing or r.previewing):
        evaluation = cached.get(key)
        if evaluation and evaluation.setting == (_stamp(r, exact=exact), setting) and _reuse(r, evaluation, values):
            return evaluation
    return _from_before_it_began(r, key, setting, values) if r.guessing and r.task.running else None


def _note_cost(r: RunEvaluator, fuel: int, found: StepAnalysis) -> None:
    record, code = r.tracker.record, code_of(r.task.last_step[1])
    record.storing.update([code] * found.stores)
    record.guessable.update([code] * (found.guessable and fuel > LONG_STEP))
    _note_fuel(r, fuel)


def _note_fuel(r: RunEvaluator, fuel: int) -> None:
    record, code = r.tracker.record, code_of(r.task.last_step[1])
    record.fuel[code] = max(fuel, record.fuel.get(code, 0))


def _stamp(r: RunEvaluator, *, exact: bool) -> Any:
    """A running step's own stores leave its evaluation valid: that made them too, on what the objects held before."""
    if (running := r.task.running) is None:
        return r.table.counts[Effect.MEMORY]
    with r.table.lock:
        effects = r.table.counts[Effect.MEMORY] - running.own_stores
    return running.stamp(exact=exact) or effects


def _reuse(r: RunEvaluator, evaluation: Evaluation, values: dict[str, Any]) -> bool:
    """Whether a cached evaluation is valid here. If it is, its calls and obstacles are added to the pass."""
    if (changes := _changes(evaluation, values)) and not vagueness.still_waits(r, evaluation, changes):
        return False
    return _add_to_pass(r, evaluation)


def _changes(evaluation: Evaluation, values: dict[str, Any]) -> vagueness.Changes:
    names = {*values, *evaluation.values} if EVERYTHING in evaluation.reads else evaluation.reads
    fields = vars if evaluation.found.uses_ids else vagueness.without_id
    pairs = ((evaluation.values.get(name, MISSING), values.get(name, MISSING)) for name in names)
    return [(old, new) for old, new in pairs if not same(old, new, fields)]


def _from_before_it_began(r: RunEvaluator, key: Hashable, setting: Any, values: dict[str, Any]) -> Evaluation | None:
    """A guessing pass's earlier evaluation of a step that is now waiting for its only call, added to the pass."""
    evaluation, call = r.cache.own.get(key), vagueness.only_call_in_flight(r)
    if not (evaluation and call) or r.mode.muted or evaluation.setting != (r.table.counts[Effect.MEMORY], setting):
        return None
    if not (vagueness.covers(r, evaluation, _changes(evaluation, values)) and _add_to_pass(r, evaluation)):
        return None
    r.position.earlier = safety.with_call(r.position.earlier, call)
    return evaluation


def _add_to_pass(r: RunEvaluator, evaluation: Evaluation) -> bool:
    busy_before, was_running = evaluation.before
    if (evaluation.found.sleeps and r.position.busy != busy_before) or (
        r.task.running and evaluation.stores and not was_running
    ):
        return False
    before = r.save()
    for call in evaluation.calls:
        answer = r.admit(call)
        unwanted = call.answer is None and type(answer) is tuple and call.uid not in r.cache.wanted
        if answer is not call.answer and not unwanted:
            r.rewind(before)
            return False
    r.position.hold, busy, blocks, effects, wants_guesses = evaluation.after
    r.position.busy |= busy and bool(evaluation.calls or evaluation.obstacles or not busy_before)
    r.position.blocks, r.position.effects, r.results.wants_guesses = (
        r.position.blocks + blocks,
        r.position.effects + effects,
        r.results.wants_guesses or wants_guesses,
    )
    r.results.obstacles += evaluation.obstacles
    r.results.waits += evaluation.waits
    return True


def _evaluate_within_limit(r: RunEvaluator, *arguments: Any) -> Evaluation:
    """Evaluate with a limit on fuel, so that an endless step cannot use up the budget. It is not tried again."""
    if message := r.cache.too_long.get(r.task.uid[:2]):
        raise OverBudget(message)
    began, limit, r.budget.fuel_limit = r.budget.fuel, r.budget.fuel_limit, r.budget.fuel + MAX_FUEL
    try:
        return _evaluate(r, *arguments)
    except OverBudget as problem:
        if not isinstance(problem, Enough) and time.thread_time() < r.budget.deadline:
            r.cache.too_long[r.task.uid[:2]] = problem.message
        raise
    finally:
        if r.budget.fuel - began > LONGEST_WAIT:  # even if it did not end, so that no run pauses for it again
            _note_fuel(r, r.budget.fuel - began)
        r.budget.fuel_limit = limit


def _evaluate(r: RunEvaluator, setting: Any, values: dict[str, Any], mapper: Any, run: Any, digest: Any) -> Evaluation:
    heap, found, reads = r.heap, StepAnalysis(), set[Any]()
    calls, obstacles, waits, blocks, effects = (
        len(r.results.calls),
        len(r.results.obstacles),
        len(r.results.waits),
        r.position.blocks,
        r.position.effects,
    )
    start, outer, busy = heap.snapshot(), heap.born, r.position.busy
    heap.born = {}
    r.locals.handler_reads.clear()
    own_reads: set[Any] = set()

    def whole() -> Any:
        try:
            result = run(_state(r, values, mapper, reads))
            own_reads.update(reads)
            found.reads = own_reads
            return digest(result)
        except NotUnderstood as problem:
            return digest(calling.not_understood(r, None, str(problem)))
        except LeftUntilDecided as left:
            found.gap, found.forked, r.position.busy = Effect.WORLD, True, True  # the rest may do anything
            found.guessable = r.results.wants_guesses = True
            raise Raised(left.with_traceback(None)) from None

    try:
        with (
            r.using(found=found, context=r.context._replace(read_only=r.in_read_only_step())),
            r.location.using(site=None, path=(), frames=[]),
            r.locals.using(package=None, visits=Counter(), patience=0),
            r.mode.using(guarded=None),
            r.budget.using(in_doubt=0),
            r.task.using(occurrences=Counter()),
        ):
            result = r.end_of(whole)
        result, stores, made = _settle(r, found, result, start)
    except BaseException:
        r.results.obstacles += found.obstacles
        raise
    finally:
        heap.born = outer
        heap.restore(start)
    r.results.obstacles += found.obstacles
    found.guessable |= found.nested and r.results.wants_guesses
    after = r.position.hold, r.position.busy, r.position.blocks - blocks, r.position.effects - effects, found.guessable
    return Evaluation(
        setting=setting,
        values=dict(values),
        reads=reads,
        own_reads=own_reads,
        found=found,
        result=result,
        calls=r.results.calls[calls:],
        obstacles=r.results.obstacles[obstacles:],
        waits=r.results.waits[waits:],
        stores=stores,
        made=made,
        before=(busy, r.task.running is not None),
        after=after,
    )


def _settle(r: RunEvaluator, found: StepAnalysis, result: Any, start: Any) -> tuple[Any, list[Any], set[int]]:
    """An evaluation's result, what it has stored into older objects since `start`, and its own containers' ids."""
    heap = r.heap
    settle, found.peeks = Settle(heap), bool(r.locals.handler_reads)
    result = result if isinstance(result, Raised) else settle.visit(result, 0)
    handed_on: list[Any] = [o for o in settle.seen.values() if type(o) is list and id(o) not in heap.born and o]
    handed_on += [o for o in settle.seen.values() if isinstance(o, BaseMessage) and id(vars(o)) not in heap.born]
    own = {call.uid for call in found.calls}
    ids = [o.fields.get("id") for o in settle.seen.values() if type(o) is Unknown and o.fields]
    handed_on += [one for one in ids if type(one) is Unknown and not one.needs <= own]  # of another step's answer
    found.uses_ids |= bool(handed_on) or found.stores or found.nested
    changed = [
        at
        for at, now in heap.overlay.items()
        if at not in heap.born
        and now is not start.overlay.get(at)
        and heap.watched.get(at) is not r.locals.handler_reads
    ]
    stores = [(heap.objects[at], _settled(settle, heap.overlay[at])) for at in changed]
    made = {id(settled) for at, settled in settle.seen.items() if at in heap.born}
    made.update(id(one.fields) for one in ids if type(one) is Unknown and one.needs and one.needs <= own)
    return result, stores, made


def _settled(settle: Settle, content: Any) -> Any:
    return settle.visit(settle.heap.new(content) if type(content) in CONTAINERS else content, 0)


def _state(r: RunEvaluator, values: dict[str, Any], mapper: Any, reads: set[Any]) -> Any:
    """The step's input, watched for the keys that are looked up in it."""
    if ROOT in values:
        reads.add(EVERYTHING)
        return values[ROOT]
    state = watched = r.heap.new(dict(values))
    if mapper is not None:
        schema = getattr(mapper, "args", [None])[0]
        state = calling.call(r, schema, [], state) if isinstance(schema, type) else calling.call(r, mapper, [state], {})
        watched = attributes_of(state)
        if watched is None or r.found.obstacles or hasattr(schema, "__post_init__") or _has_validators(schema):
            reads.add(EVERYTHING)
    if watched is not None:
        r.heap.objects[id(watched)] = watched
        r.heap.watched[id(watched)] = reads
    return state


def _has_validators(schema: Any) -> bool:
    decorators = getattr(schema, "__pydantic_decorators__", None)
    return bool(decorators and (decorators.model_validators or decorators.root_validators))
