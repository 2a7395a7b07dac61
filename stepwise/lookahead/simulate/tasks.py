"""Evaluates one task: the step's code, then its routers on the state that it leaves."""

from __future__ import annotations

import sys
from collections.abc import Hashable
from contextlib import suppress
from functools import partial
from typing import Any

from stepwise.libraries import handlers, runnables
from stepwise.lookahead.record import code_of
from stepwise.lookahead.simulate import beliefs, early_steps, shared_memory, supersteps
from stepwise.lookahead.simulate.edges import EVERY_KEY, ROOT, NextSteps, Output, Router, output_of, route_of, written
from stepwise.lookahead.simulate.evaluator import LeftUntilDecided, NotInTime, Overtaken, RunEvaluator
from stepwise.lookahead.simulate.walk import GraphWalk, SimulatedTask, Stop, TaskResult, live
from stepwise.run.compat import DEFAULT_BOUND, constants, has_error_handler
from stepwise.run.state import Step
from stepwise.scout import containers
from stepwise.scout.findings import Hold, StepAnalysis
from stepwise.scout.values import MISSING, Raised, Unknown
from stepwise.trace.decisions import scout as reasons
from stepwise.trace.decisions.codes import Message

# LangGraph adds these to a step's `configurable` and `metadata`.
containers.UNSEEN_KEYS.update(
    "checkpoint_id checkpoint_ns checkpoint_map langgraph_triggers langgraph_path langgraph_checkpoint_ns".split(),  # noqa: SIM905
    (key for name, key in vars(constants).items() if name.startswith("CONFIG_KEY_") and key.startswith("__")),
)


def evaluate(
    walk: GraphWalk, task: SimulatedTask, uid: tuple[Hashable, ...], values: dict[str, Any] | None = None
) -> TaskResult:
    r, real = walk.r, task.real
    r.task.last_step = task.name, walk.nodes[task.name].bound
    r.results.tasks.add(uid)
    if real and real.finished:
        if real.failed or not walk.shape(task.name).is_state:
            raise walk.stop(reasons.STEP_FAILED, task.name)
        return TaskResult(*written(real.task.writes, walk.keys))
    config = runnables.config_of(r)
    metadata = config["metadata"] | {"langgraph_node": task.name, "langgraph_step": Unknown(int)}
    values = walk.values if values is None else values
    scope = walk.settings.step_scope(r.context.scope, task.name)
    context = r.context._replace(config=config | {"metadata": metadata}, state=values, retrieving=None, scope=scope)
    tracked = r.tracker.of(real) if real else None
    frames = tracked.checkpoint.frames if tracked and tracked.checkpoint else {}
    pristine, r.heap.pristine = r.heap.pristine, tracked.pristine if tracked else None
    try:
        with (
            r.task.using(uid=uid, running=tracked, matched=set()),
            r.location.using(step=task.name),
            r.position.using(live=frames),
            r.using(context=context),
            r.locals.using(opaque_packages=set()),
        ):
            return _evaluate(walk, task, uid, values)
    finally:
        r.heap.pristine = pristine


def _evaluate(walk: GraphWalk, task: SimulatedTask, uid: tuple[Hashable, ...], values: dict[str, Any]) -> TaskResult:
    r, real, node, shape = walk.r, task.real, walk.nodes[task.name], walk.shape(task.name)
    if task.name in r.tracker.tail and not (real or walk.nested):
        raise walk.stop(reasons.HORIZON, task.name)
    if not real and _left_to_guessing(r, node.bound):
        r.results.wants_guesses = True
        raise walk.stop(reasons.LEFT_TO_GUESSING, task.name)
    if not real:
        _stand_before(walk, task, node)
    elif real.failed:
        raise walk.stop(reasons.STEP_FAILED, task.name)
    found: list[StepAnalysis] = []
    complete, unhindered = False, not (any(r.position.hold) or r.flow.doubts or r.mode.muted)
    if real:
        r.tracker.of(real).passes += 1
    try:
        # An error handler leads elsewhere, so the hold on the calls that it would skip stays after the block.
        with r.mode.using(catching=r.mode.catching or has_error_handler(node)):
            output = _step(walk, task, uid, values, found)
        for index, router in enumerate(shape.routers):
            output = output._replace(route=output.route.plus(_route(walk, router, (uid, index), values, output, found)))
        complete = True
        if r.tape and unhindered:
            r.tape.step(uid, found)
        if r.tracker.foresaw and not (real or r.tape or r.guessing or r.previewing):
            r.tracker.foresaw(walk.signature, task.name, found)
    except Raised as raised:
        complete = True
        if isinstance(left := raised.error, LeftUntilDecided):
            if real:  # what the rest of it stores is not in `pristine`
                r.tracker.of(real).began_unanalysed = True
            r.results.obstacles += [obstacle for obstacle in r.position.hold if obstacle and obstacle.needs]
            raise walk.stop(left.message, task.name, left.needs) from None
        if node.retry_policy or has_error_handler(node):
            raise walk.stop(reasons.STEP_FAILED, task.name) from None
        raise
    finally:
        if real:
            try:
                if not isinstance(sys.exception(), NotInTime | Overtaken):
                    _record_analysis(r, real, found, complete=complete)
            finally:
                r.tracker.of(real).passes -= 1
            if not isinstance(sys.exception(), NotInTime | Overtaken):
                _unreached(walk, real, found)
    if walk.is_gate(task.name):
        _hold(walk, task, reasons.GATE)
    if not shape.is_state:
        raise walk.stop(reasons.NOT_A_STATE_GRAPH, task.name)
    return TaskResult(output, shape.signals)


def _left_to_guessing(r: RunEvaluator, step: Any) -> bool:
    """Whether this is a long step that the guessing pass is going to evaluate, so that this pass need not."""
    settings = r.tracker.run.settings
    will_guess = settings.speculate and settings.mode == "on"
    return will_guess and not (r.guessing or r.previewing) and code_of(step) in r.tracker.record.guessable


def _unreached(walk: GraphWalk, real: Step, found: list[StepAnalysis]) -> None:
    """Evaluate the subgraphs that the step is really in, where its own evaluation did not lead to them."""
    r, reached = walk.r, {child for analysis in found for child in analysis.subgraphs}
    for child in [child for child in real.children if child not in reached and child.running]:
        with (
            r.task.using(running=None),
            r.position.using(hold=Hold(), behind=False, behind_beside=False),
            suppress(Stop, Raised),
        ):
            supersteps.follow(live(r, child))
        _hold(
            walk,
            SimulatedTask(real.name),
            reasons.UNPREDICTED_GRAPH,
        )


def _hold(walk: GraphWalk, task: SimulatedTask, message: Message) -> None:
    r = walk.r
    with r.location.using(site=walk.site_of(task.name)), r.using(found=StepAnalysis()):
        r.results.obstacles.append(r.block(message))


def _stand_before(walk: GraphWalk, task: SimulatedTask, node: Any) -> None:
    if walk.is_gate(task.name):
        _hold(walk, task, reasons.GATE)
    if node.cache_policy and walk.cached:
        _hold(walk, task, reasons.STEP_CACHE)


def _inputs(walk: GraphWalk, select: Any, values: dict[str, Any]) -> dict[str, Any]:
    if isinstance(select, str):
        return {ROOT: values.get(select, Unknown())}
    managed = {key: _managed(walk, key) for key in select if key not in walk.keys}
    return {key: values[key] for key in select if key in values} | managed


def _managed(walk: GraphWalk, key: str) -> Any:
    remaining = walk.last_superstep - walk.superstep
    known = {"RemainingStepsManager": remaining, "IsLastStepManager": remaining == 1}
    return known.get(getattr(walk.specs[key], "__name__", ""), Unknown()) if walk.exact else Unknown()


def _run(walk: GraphWalk, runnable: Any, value: Any) -> Any:
    r = walk.r
    handlers.stand_before(r, handlers.listed(r, runnables.config_of(r)["callbacks"]))
    if r.context.resuming and r.task.running and not walk.shape(r.location.step).is_state:
        r.block(reasons.RESUMED_TASKS)
    return value if runnable is DEFAULT_BOUND else runnables.run(r, runnable, value, runnables.Mode(walk.is_async))


def _step(
    walk: GraphWalk, task: SimulatedTask, uid: Hashable, values: dict[str, Any], found: list[StepAnalysis]
) -> Output:
    r, node, shape = walk.r, walk.nodes[task.name], walk.shape(task.name)
    sent = task.argument is not MISSING
    given = {ROOT: task.argument} if sent else _inputs(walk, node.channels, values)
    given = given if task.real else beliefs.predicted_input(given)
    digest = partial(output_of, r, shape=shape, keys=walk.keys) if shape.is_state else lambda result: Output()
    evaluate_step = partial(
        shared_memory.evaluate, r, uid, given, None if sent else node.mapper, partial(_run, walk, node.bound), digest
    )
    return early_steps.evaluate(r, node, given, evaluate_step, digest, found)


def _route(
    walk: GraphWalk, router: Router, key: Any, values: dict[str, Any], output: Output, found: list[StepAnalysis]
) -> NextSteps:
    r, spec = walk.r, router.spec
    found.append(StepAnalysis())
    values = walk.write(r.location.step, values, list(output.writes), found[-1])

    def digest(result: Any) -> Output:
        route, place = (
            route_of(r, result, spec.ends, spec.ends.values() if spec.ends else ()),
            f"router {key[1]}",
        )
        if route.certain and len(route.names) == 1 and not route.sends:
            r.decided(place, route.names[0])
        elif not route.certain and type(likely := r.likely(place)) is str:
            route = NextSteps((likely,))
        return Output(route=r.routed(route, spec.ends))

    given = _router_input(walk, router, values, output)
    routed: Output = shared_memory.evaluate(
        r, key, given, router.mapper, partial(_run, walk, spec.path), digest
    ).outcome(found)
    return routed.route


def _router_input(walk: GraphWalk, router: Router, values: dict[str, Any], output: Output) -> dict[str, Any]:
    """A router with no schema of its own sees a dict state over all that its step returned, undeclared keys too."""
    given, returned = _inputs(walk, router.select, values), dict(output.returned)
    if ROOT in given or router.mapper is not None or router.spec.input_schema is not None:
        return given
    if EVERY_KEY in returned:
        parts = *given.values(), *returned.values()
        return {ROOT: Unknown(dict, walk.r.derive(*parts), plain=all(map(walk.r.heap.is_plain, parts)))}
    return given | {key: value for key, value in returned.items() if key not in given}


def _record_analysis(r: RunEvaluator, real: Step, found: list[StepAnalysis], *, complete: bool) -> None:
    """Store a running step's analysis, unless the real run has done something that the evaluation does not explain."""
    r.check_current()
    calls = [call for analysis in found for call in analysis.calls]
    accounted = {call.entry for call in calls if call.made}
    strays = [
        made for made in real.calls if not made.nested and made.entry not in accounted and not made.request.transparent
    ]
    excused = any(analysis.obstacles or analysis.forked for analysis in found) or any(
        not call.request.key for call in calls
    )
    expected = [
        call
        for call in calls
        if not call.made and call.request.key and call.certain and call.site and not call.concurrent
    ]
    # A borrowed value may have led down a branch that the real run did not take, unless its calls bear that way out.
    borrowed, checkpoint = any(analysis.borrowed for analysis in found), r.tracker.of(real).checkpoint
    astray = strays and (
        not excused
        or (borrowed and checkpoint and checkpoint.call in strays)
        or any(
            call.site and call.site.covers(p)
            for call in (calls if borrowed else expected)
            for m in strays
            for p in r.tracker.places.get(m, [])[:1]
        )
    )
    astray = astray or (any(analysis.stores for analysis in found) and r.tracker.of(real).may_have_stored_unseen())
    if astray:
        with r.using(found=StepAnalysis()):
            obstacle = r.block(reasons.UNPREDICTED_CALL)
        for call in calls:
            call.held = call.held if call.made else obstacle
    for call in () if astray else calls:
        # A read that began before its step was analysed can still be buffered, so that the scout sees its reply.
        if call.made and call.entry and call.request.whole and call.entry.request.whole is None:
            call.entry.request.whole = True
    if not (r.guessing or r.previewing):
        r.tracker.of(real).analysis = found if complete and not astray else None
        if r.tracker.analysed:
            r.tracker.analysed(real, found, complete=complete)
