"""Building a plan: one pass on unknown inputs, then a check of each request against a run that has finished."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Collection, Hashable
from functools import partial
from types import SimpleNamespace
from typing import Any

from stepwise.calls.table import CallTable
from stepwise.libraries import handlers
from stepwise.lookahead.plans.formulas import Departure, PlanInput, PlanValues
from stepwise.lookahead.plans.plan import Inputs, InputType, Plan, PlannedCall, conditions_of, inputs_of, outline_of
from stepwise.lookahead.plans.recording import RecordingEvaluator, Unplannable
from stepwise.lookahead.simulate import supersteps
from stepwise.lookahead.simulate.passes import Simulator
from stepwise.lookahead.simulate.prediction import Prediction, waits_of_step
from stepwise.lookahead.simulate.walk import Superstep, walk_from
from stepwise.lookahead.tracking import Tracker
from stepwise.run.state import ActualCall
from stepwise.scout.findings import PredictedCall
from stepwise.scout.reach import TooMany
from stepwise.scout.state import StepContext
from stepwise.scout.values import NOTHING, Needs, Raised, Unknown

MAX_CALLS = 256
CPU_S = 1.0


def build(
    tracker: Tracker, start: Superstep, varying: Collection[PlanInput], made: list[ActualCall], met: Collection[Any]
) -> Plan | None:
    """A plan from `start` on, or None if it would not do as well as the scout.

    `made` holds the calls of the run that `start` is from, and `met` the code and site of each obstacle in that run.
    """
    # One plan for both sides of a branch on the inputs serves more runs, so that is tried first.
    attempt = partial(_attempt, tracker, start, varying, made, met)
    return attempt(follow_inputs=False) or attempt(follow_inputs=True)


def _attempt(
    tracker: Tracker,
    start: Superstep,
    varying: Collection[PlanInput],
    made: list[ActualCall],
    met: Collection[Any],
    *,
    follow_inputs: bool,
) -> Plan | None:
    run = copy.copy(tracker.run)
    run.table = CallTable()  # so that every answer is pending
    tracker = Tracker(run, tracker.record)
    inputs, conditions = inputs_of(start), conditions_of(start)
    types = {name: InputType.of(inputs[name]) for name in varying if name in inputs}
    reads = {(call.step.uid, call.span.site) for call in made if call.request.kind == "http" and call.request.key}
    r = RecordingEvaluator(tracker, start.settings, CPU_S, reads)
    r.example = PlanValues(tracker, start, inputs, {}) if follow_inputs else None
    try:
        prediction = _pass(r, start, inputs, types)
        if any((obstacle.code, obstacle.site) not in met for obstacle in prediction.obstacles):
            return None  # it comes of not knowing the inputs
        calls = _checked(r, prediction.calls, PlanValues(tracker, start, inputs, {}), made)
        exits = _exits(r, prediction, calls)
    except (Unplannable, TooMany):
        return None
    unplanned = any(call.recipe is None for call in calls)
    if tracker.learning and (exits or r.checks or unplanned or not prediction.ended):
        return None  # there is something to guess, and the history of branches changes from run to run
    return Plan(
        conditions=conditions,
        nodes=start.loop.nodes,
        outline=outline_of(start),
        constants={name: value for name, value in inputs.items() if name not in types},
        varying=types,
        branches=r.branches,
        assumptions=r.assumptions,
        built_from=r.built,
        loop=run.loop if r.built is not None else None,
        calls=calls,
        checks=r.checks,
        steps=r.steps,
        exits=exits,
        obstacles=prediction.obstacles,
        max_concurrency=prediction.limit,
        slow=any(found.slow or found.sleeps for step in r.steps.values() for found in step),
    )


def _pass(r: RecordingEvaluator, start: Superstep, inputs: Inputs, types: dict[PlanInput, InputType]) -> Prediction:
    sources: dict[str, dict[Any, Any]] = {
        "state": {},
        "configurable": {},
        "metadata": {},
        "runtime": {},
        "argument": {},
    }
    for name, value in inputs.items():
        if name in types:
            value = Unknown(types[name].cls, frozenset({name}), plain=types[name].plain)
            r.templates.derive(value, partial(_input, name), NOTHING)
        sources[name.source][name.name] = value
    r.assumptions.exempt(sources.values())
    for index, handler in enumerate(start.handlers):
        r.templates.derive(handler, partial(_handler, index), NOTHING)
    symbolic = dataclasses.replace(
        start.before_its_steps(),
        values=sources["state"],
        config=start.config | {"configurable": sources["configurable"], "metadata": sources["metadata"]},
        runtime=SimpleNamespace(**sources["runtime"]),
    )
    symbolic.tasks = [
        task._replace(argument=sources["argument"].get(index, task.argument))
        for index, task in enumerate(symbolic.tasks)
    ]
    r.context = StepContext(handler_verdicts=r.cache.handler_verdicts, loop=r.tracker.run.loop)
    r.position.busy = True  # so that no step is taken to run early as a whole, which only the scout can arrange
    handlers.stand_before(r, start.handlers)
    with r.heap.tracking() as footprint:
        prediction = Simulator(r.tracker).prediction_of(r, partial(supersteps.follow, walk_from(r, symbolic)))
    analyses = [found for step in r.steps.values() for found in step]
    if footprint.blind or footprint.writes or any(found.stores or found.peeks or found.sleeps for found in analyses):
        raise Unplannable  # formulas do not see what other code has stored
    if prediction.error or prediction.cut_short or r.assumptions.too_many or len(prediction.calls) > MAX_CALLS:
        raise Unplannable
    if not all(_is_ordinary(call, start) for call in prediction.calls):
        raise Unplannable
    if any(task.real.uid not in r.steps for task in start.tasks if task.real):
        raise Unplannable
    return prediction


def _input(name: PlanInput, values: PlanValues) -> Any:
    return values.known[name]


def _handler(index: int, values: PlanValues) -> Any:
    return values.start.handlers[index]


def _is_ordinary(call: PredictedCall, start: Superstep) -> bool:
    """Whether it is made under the run's own settings, scope and context variables, which each run brings anew."""
    as_the_run = call.settings is start.settings and call.scope == start.scope and call.variables is start.variables
    in_no_order = call.concurrent and call.uid[0][0]  # type: ignore[index]  # subgraphs that a step runs side by side
    return as_the_run and not (call.limits or in_no_order)


def _checked(
    r: RecordingEvaluator, calls: list[PredictedCall], values: PlanValues, made: list[ActualCall]
) -> list[PlannedCall]:
    """Follow the plan on a finished run's answers. A recipe is kept only if it gives that run's own request."""
    planned, left = [], [call for call in made if not call.nested]
    for call in calls:
        checks = r.checks[: r.checks_before[call.uid]]
        data = call.needs | (r.recipes[call.uid].place.surroundings.needs if call.uid in r.recipes else NOTHING)
        needs = data.union(*(check.needs for check in checks))
        free = call.uid[0] in r.steps and not (call.held or call.request.declined) and values.has(needs)
        recipe, key = r.recipes.get(call.uid) if free else None, None
        try:
            for check in checks if recipe else ():
                values.of(check.formula)
            key = values.of(recipe.request).key if recipe else None
        except (Departure, Raised):
            pass
        actual = next((one for one in left if one.step.uid == call.uid[0] and one.request.key == key), None)
        if key and actual and actual.entry.view:
            left.remove(actual)
            values.known[call.uid] = actual.entry.view[0]
        elif key or (free and call.request.key):  # it is wrong, or only the scout can build it
            raise Unplannable
        call.request, call.variables = dataclasses.replace(call.request, key=None), None
        call.needs = frozenset(need for need in needs if type(need) is not PlanInput)
        call.checks, call.has_recipe = call.needs - data, bool(key)
        planned.append(PlannedCall(call, recipe if key else None, needs, len(checks)))
    return planned


def _exits(r: RecordingEvaluator, prediction: Prediction, calls: list[PlannedCall]) -> list[Needs]:
    unplanned = [one for one in calls if one.recipe is None]
    waits = [*r.results.waits, *(one.needs for one in unplanned)]
    waits += [one.call.held.needs for one in unplanned if one.call.held]
    certain: set[Hashable] = {one.call.uid for one in calls if one.call.certain}
    for step in r.steps.values():  # an answer may rule out an effect
        if any(found.gap or any(call.gap for call in found.calls) for found in step):
            waits += waits_of_step(step, learning=False)
    if any(not needs & certain and any(type(need) is PlanInput for need in needs) for needs in waits):
        raise Unplannable  # the scout knows more from the start
    return list({needs & certain for needs in waits} - {NOTHING})
