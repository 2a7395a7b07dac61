"""An invocation opens as LangGraph enters a loop, moves on at each superstep, and closes with the loop."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from typing import Any, NamedTuple

from langgraph.pregel import Pregel

from stepwise import libraries
from stepwise.calls.context import CallContext, active
from stepwise.calls.declared import tap_by_name
from stepwise.calls.gateway import Gateway
from stepwise.calls.spec import Effect
from stepwise.libraries.threads import frames_above
from stepwise.run import closing
from stepwise.run.annotations import Annotations
from stepwise.run.compat import CONF, PUSH, GraphDrained
from stepwise.run.entry import batch_size
from stepwise.run.marker import Marked
from stepwise.run.snapshots import EndedTask, LoopState
from stepwise.run.state import Invocation, Lookahead, Run, Step
from stepwise.runtime.errors import StepwiseError
from stepwise.runtime.sync_async import ASYNC, SYNC, BlockingIO, finish
from stepwise.settings import scopes
from stepwise.settings.options import Settings
from stepwise.settings.scopes import Scope
from stepwise.trace.digests import metadata_checksums, thread_checksum

# Set by a durable job that may park. It parks only in a step that was analysed before it ran.
resumable: ContextVar[bool] = ContextVar("stepwise_resumable", default=False)
# Set by a durable job to its `RunCost`, so that `max_cost` counts what its earlier executions spent.
job_cost: ContextVar[Any] = ContextVar("stepwise_job_cost", default=None)


class Wiring(NamedTuple):
    """Makes the two parts that a run uses and does not import."""

    gateway_for: Callable[[Settings], Gateway]
    lookahead_for: Callable[[Run, Marked], Lookahead]


def open_invocation(loop: Any, wiring: Wiring, *, is_async: bool) -> Invocation | None:
    """A new run for a wrapped graph, or a part of the run that this graph was called in. None if it is neither."""
    context, marked = active(), loop.specs if isinstance(loop.specs, Marked) else None
    parent = context.step.owner if context and isinstance(context.step, Step) else None
    if (parent is None and marked is None) or (context and context.within):
        return None
    scope = _scope(loop, context, parent, marked)
    if parent:
        settings = parent.settings.stricter(marked.settings) if marked else parent.settings
        invocation = Invocation(parent.run, loop, settings, scope, context)
    else:
        assert marked is not None
        if marked.settings.mode == "off" and not (scope.restricted or marked.settings.steps or marked.settings.graphs):
            return None
        invocation = _open_run(loop, marked, scope, wiring, is_async=is_async)
    invocation.is_async = is_async
    if scope.latency != "interactive" or invocation.settings.steps:
        invocation.has_timeout = bool(getattr(_calling_graph(), "step_timeout", None))
    limit = loop.config.get("max_concurrency")
    shared = parent.max_concurrency if parent else limit and max(1, limit // batch_size.get())
    invocation.max_concurrency = min(filter(None, (limit, shared)), default=None)
    invocation.run.guarded(invocation.run.notes.invocation, invocation)
    if parent:
        parent.children.append(invocation)
        parent.run.steps.append(parent)
        parent.count(parent.lookahead.effects(parent))  # its reads must see what the step has done so far
    return invocation


def _open_run(loop: Any, marked: Marked, scope: Scope, wiring: Wiring, *, is_async: bool) -> Invocation:
    name, event_loop = loop.config.get("run_name") or marked.name, asyncio.get_running_loop() if is_async else None
    run = Run(name, marked.settings, event_loop, wiring.gateway_for, Annotations())
    configurable = loop.config.get(CONF, {})
    run.asked, run.resumable = configurable.get("stepwise"), resumable.get()
    run.root = Invocation(run, loop, marked.settings, scope, None)
    trace, thread = run.recorder.trace, configurable.get("thread_id")
    trace.latency, trace.tenant, trace.resumed = scope.latency, scope.tenant, run.root.resuming
    trace.thread = run.task.thread = None if thread is None else thread_checksum(thread)
    trace.metadata = metadata_checksums(loop.config.get("metadata") or {})
    run.task.attended, run.task.spending = scope.latency == "interactive", job_cost.get()
    run.lookahead = wiring.lookahead_for(run, marked)
    return run.root


def _scope(loop: Any, context: CallContext | None, parent: Step | None, marked: Marked | None) -> Scope:
    scope, asked = scopes.current.get() if parent else scopes.in_force(), loop.config.get(CONF, {}).get("stepwise")
    if parent and scope is (parent.run.outer_scope or scopes.UNSET):
        scope = parent.scope
        asked = None if asked == parent.run.asked else asked  # or it would undo the setting of the parent's step
    elif parent:
        scope = scope.inside(parent.scope)
    elif context:  # a thread that has outlived a confined run
        scope = scope.inside(context.scope)
    scope = scope if asked is None else scope.narrowed(asked, trusted=False)
    scope = marked.settings.graph_scope(scope, marked.name) if marked else scope
    if parent and parent.settings.graphs:
        scope = parent.settings.graph_scope(scope, marked.name if marked else _calling_graph().get_name())
    return scope


def _calling_graph() -> Any:
    """The graph whose `stream` or `astream` is entering a loop, which the loop itself does not know."""
    graphs = (frame.f_locals.get("self") for frame in frames_above(sys._getframe())[:9])
    return next((graph for graph in graphs if isinstance(graph, Pregel)), None)


def begin_superstep(invocation: Invocation, loop: Any) -> None:
    invocation.run.guarded(_begin_superstep, invocation, loop)


def _begin_superstep(invocation: Invocation, loop: Any) -> None:
    run = invocation.run
    _count_reducers(invocation)
    invocation.superstep_began_ms, invocation.pause = run.recorder.now(), None
    invocation.loop = LoopState.of(loop)
    for step in invocation.steps.values() if run.lookahead.active else ():  # or else nothing keeps them
        step.task = EndedTask.of(step.task) if step.finished else step.task
    steps, names, running = {}, set(), 0
    for id, task in loop.tasks.items():
        step = steps[id] = Step(invocation, task, _uid(invocation, task))
        names.add(step.name)
        running += not step.finished
    with run.table.lock:
        for name in names:
            invocation.iterations[name] = invocation.iterations.get(name, 0) + 1
        invocation.steps, invocation.running = steps, running
        invocation.supersteps += 1
        run.progress += 1
    if invocation.supersteps == 1:
        libraries.install(strict=invocation.settings.strict)
    if invocation.settings.read_only or invocation.settings.harmless:
        tap_by_name(invocation.settings)
    pause = run.lookahead.superstep_began(invocation)
    if pause and invocation.is_async:  # one future for all the steps, so that they still start together
        invocation.pause = asyncio.ensure_future(ASYNC.pause(pause))
    elif pause:
        finish(SYNC.pause(pause))
        invocation.superstep_began_ms = run.recorder.now()


def _count_reducers(invocation: Invocation) -> None:
    """Reducers and validators have run since the last step ended, on whatever the steps handed them."""
    invocation.run.table.count(max(invocation.last_effect, invocation.run.lookahead.effects(invocation)))
    invocation.last_effect = Effect.NONE


def _uid(invocation: Invocation, task: Any) -> tuple[Hashable, ...]:
    position = task.path[1] if task.path[0] == PUSH else None
    return invocation.path, task.name, invocation.iterations.get(task.name, 0), position


def step_for(invocation: Invocation, task: Any) -> Step:
    """The step of a task. One that is in no superstep is a `@task` that a step called, or an error handler."""
    if step := invocation.steps.get(task.id):
        return step
    context = active()
    caller = context.step if context and isinstance(context.step, Step) else None
    caller = caller if caller and caller.invocation is invocation else None
    return Step(invocation, task, (invocation.path, task.name, task.id), caller)


def stop(invocation: Invocation) -> None:
    """The loop is ending, so nothing more is started."""
    run = invocation.run
    with run.table.lock:
        invocation.running = 0
        run.progress += 1
    if invocation.parent is None:
        closing.stop(run)


async def close(io: BlockingIO, invocation: Invocation, loop: Any, error: BaseException | None) -> None:
    # LangGraph raises these two only once it has left the loop.
    if loop.status == "out_of_steps":
        error = error or StepwiseError("GraphRecursionError")
    elif loop.status == "draining":
        error = error or GraphDrained()
    invocation.outcome = loop.output, error
    _count_reducers(invocation)
    invocation.steps = {}
    if invocation.parent is None:
        await closing.close(io, invocation.run, error, out_of_steps=loop.status == "out_of_steps")
    elif error:
        invocation.parent.setbacks += 1
