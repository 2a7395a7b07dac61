"""A graph as one pass sees it: its state, the tasks that are due, and where the walk through it must stop."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import Context
from dataclasses import dataclass, replace
from operator import is_
from typing import Any, NamedTuple

from langgraph.channels import EphemeralValue, LastValue
from langgraph.constants import START

from stepwise.libraries import handlers
from stepwise.lookahead.simulate import shared_memory, state
from stepwise.lookahead.simulate.edges import Output, Shape, shape_of
from stepwise.lookahead.simulate.evaluator import RunEvaluator
from stepwise.run.compat import CONF, CONFIG_KEY_RUNTIME, PUSH
from stepwise.run.snapshots import LoopState
from stepwise.run.state import Invocation, Step
from stepwise.scout import calling
from stepwise.scout.concrete import Settle
from stepwise.scout.findings import Obstacle, StepAnalysis
from stepwise.scout.heap import Escape
from stepwise.scout.state import StepContext
from stepwise.scout.values import MISSING, NOTHING, Needs, NotUnderstood, Unknown
from stepwise.settings.options import Settings, names_step
from stepwise.settings.scopes import Scope
from stepwise.trace.decisions import scout as reasons
from stepwise.trace.decisions.codes import Message


class Stop(BaseException):
    """The scout cannot tell what runs next."""

    def __init__(self, obstacle: Obstacle) -> None:
        self.obstacle = obstacle


class SimulatedTask(NamedTuple):
    """A task of a superstep. It has a `real` step if the real run has begun it."""

    name: str
    argument: Any = MISSING  # a `Send`'s, in place of the state
    position: int | None = None
    real: Step | None = None


class TaskResult(NamedTuple):
    output: Output
    signals: list[tuple[str, Any]]


class GraphWalk:
    """One graph, or subgraph, in one pass. It belongs to the pass's thread.

    Fields:
        nodes, specs, keys: the graph's nodes, its channels, and those channels that hold its state.
        values, triggers, tasks: the state, the edges that have fired, and the tasks of the current superstep.
        iterations: how often each step has run.
        superstep, last_superstep: LangGraph's count, and its limit. `exact` is false once a loop was skipped.
        before, after: the breakpoints.
        settings, context: what its steps are evaluated under.
        cached, draining: the graph has a cache; the run was asked to drain.
        progress: called after each superstep, so that calls can start before the pass ends.
    """

    def __init__(
        self, r: RunEvaluator, graph: Any, specs: dict[str, Any], path: tuple[Hashable, ...], signature: str
    ) -> None:
        self.r, self.nodes, self.specs, self.path, self.signature = r, graph.nodes, specs, path, signature
        self.keys, self._shapes = r.cache.layout_of(self.nodes, specs)
        self.fleeting = {key for key, spec in self.keys.items() if type(spec) is EphemeralValue}
        self.names = [name for name in self.nodes if name != START]
        self.values: dict[str, Any] = {}
        self.triggers = state.Triggers(self.nodes, specs)
        self.iterations: Counter[str] = Counter()
        self.tasks: list[SimulatedTask] = []
        self.superstep, self.last_superstep, self.exact = 0, 0, True
        self.before: Any = ()
        self.after: Any = ()
        self.settings = r.settings
        self.context = r.context
        self.is_async = False
        self.cached = self.draining = False
        self.progress: Callable[[], None] = lambda: None
        self.nested = bool(path)
        self._written: tuple[list[Any], dict[str, Any]] = [], {}  # the last writes whose reducers did nothing else

    def shape(self, name: str) -> Shape:
        return self._shapes.get(name) or self._shapes.setdefault(name, shape_of(self.nodes[name]))

    def stop(self, message: Message, step: str, needs: Needs = NOTHING) -> Stop:
        obstacle = Obstacle.of(message, step, self.site_of(step), needs)
        self.r.results.waits.append(needs)
        if message.reason:
            self.r.results.obstacles.append(obstacle)
        return Stop(obstacle)

    def site_of(self, step: str) -> Any:
        return self.r.site_of_step(self.nodes[step].bound if step in self.nodes else None)

    @contextmanager
    def inside(self) -> Iterator[None]:
        """A block for evaluating this graph's steps."""
        with self.r.using(settings=self.settings, context=self.context), self.r.task.using(graph=self.signature):
            yield

    def uid(self, task: SimulatedTask) -> tuple[Hashable, ...]:
        return task.real.uid if task.real else (self.path, task.name, self.iterations[task.name], task.position)

    def write(
        self, step: str, values: dict[str, Any], writes: list[tuple[str, Any]], found: StepAnalysis
    ) -> dict[str, Any]:
        """The state after these writes. What its reducers do is noted in `found`."""
        r = self.r
        if all(type(self.keys.get(k)) is LastValue and not (type(v) is Unknown and v.absent) for k, v in writes):
            return values | dict(writes)
        given = [values, r.position.stored, *(part for write in writes for part in write)]
        if len(given) == len(self._written[0]) and all(map(is_, given, self._written[0])):
            return self._written[1]  # a step's router sees its writes before the superstep applies them
        context = r.context._replace(writing=(step, self.iterations[step]))
        with (
            r.using(found=found, context=context),
            r.location.using(step=step, site=None),
            r.locals.using(package=None),
        ):
            after: dict[str, Any] = _settled(r, lambda: state.apply(r, self.keys, values, writes))
        r.results.obstacles += found.obstacles
        if not (found.obstacles or found.calls or found.gap or found.stores):
            self._written = given, after
        return after

    def check_before(self, name: str) -> None:
        if self.before == "*" or name in self.before:
            raise self.stop(reasons.BREAKPOINT_BEFORE, name)

    def check_after(self, name: str) -> None:
        if name != START and (self.after == "*" or name in self.after):
            raise self.stop(reasons.BREAKPOINT_AFTER, name)

    def is_gate(self, name: str) -> bool:
        return names_step(self.settings.gates, name)


@dataclass(eq=False, slots=True)
class Superstep:
    """The superstep that a loop is in: all that a walk needs to start from it."""

    loop: LoopState
    path: tuple[Hashable, ...]
    signature: str
    values: dict[str, Any]
    triggers: state.Triggers
    iterations: Counter[str]
    tasks: list[SimulatedTask]
    config: dict[str, Any]  # see `config_for_steps`
    runtime: Any
    handlers: list[Any]
    settings: Settings
    scope: Scope
    variables: Context
    max_concurrency: int | None
    is_async: bool
    resuming: bool
    draining: bool
    warms: bool

    @classmethod
    def of(cls, invocation: Invocation, keys: Iterable[str]) -> Superstep:
        loop, tasks = invocation.loop, []
        for step in sorted(invocation.steps.values(), key=lambda step: (step.task.path[0] == PUSH, step.task.path[1])):
            pushed = step.task.path[0] == PUSH
            given = step.task.input if pushed or isinstance(loop.nodes[step.name].channels, str) else MISSING
            tasks.append(SimulatedTask(step.name, given, step.task.path[1] if pushed else None, step))
        return cls(
            loop=loop,
            path=invocation.path,
            signature=invocation.signature,
            values={key: loop.channels[key].get() for key in keys if loop.channels[key].is_available()},
            triggers=state.Triggers(loop.nodes, loop.specs, loop.channels),
            iterations=Counter(invocation.iterations),
            tasks=tasks,
            config=config_for_steps(loop.config, invocation.handlers),
            runtime=loop.config.get(CONF, {}).get(CONFIG_KEY_RUNTIME),
            handlers=invocation.handlers,
            settings=invocation.settings,
            scope=invocation.scope,
            variables=invocation.variables,
            max_concurrency=invocation.max_concurrency,
            is_async=invocation.is_async,
            resuming=invocation.resuming and invocation.supersteps == 1,
            draining=loop.control is not None and loop.control.drain_requested,
            warms=invocation.run.gateway_for(invocation.settings).warms,
        )

    def before_its_steps(self) -> Superstep:
        """A copy in which no step has begun."""
        triggers = copy.copy(self.triggers)
        triggers.due, triggers.deferred, triggers.seen = copy.deepcopy((triggers.due, triggers.deferred, triggers.seen))
        iterations = self.iterations - Counter({task.name for task in self.tasks})
        tasks = [task._replace(real=None) for task in self.tasks]
        return replace(self, triggers=triggers, iterations=iterations, tasks=tasks)

    def context(self, outer: StepContext) -> StepContext:
        return outer._replace(
            config=self.config,
            runtime=self.runtime,
            tenant=self.scope.tenant,
            scope=self.scope,
            warms=self.warms,
            variables=self.variables,
            resuming=self.resuming,
        )


def live(r: RunEvaluator, invocation: Invocation) -> GraphWalk:
    """A walk that starts from the superstep that a loop is really in."""
    keys, _ = r.cache.layout_of(invocation.loop.nodes, invocation.loop.specs)
    return walk_from(r, Superstep.of(invocation, keys))


def walk_from(r: RunEvaluator, start: Superstep) -> GraphWalk:
    loop = start.loop
    walk = GraphWalk(r, loop, loop.specs, start.path, start.signature)
    walk.values, walk.triggers, walk.iterations, walk.tasks = (
        start.values,
        start.triggers,
        start.iterations,
        start.tasks,
    )
    walk.superstep, walk.last_superstep, walk.draining = loop.step, loop.stop, start.draining
    walk.before, walk.after, walk.cached = loop.interrupt_before, loop.interrupt_after, loop.cache is not None
    walk.settings, walk.is_async, walk.context = start.settings, start.is_async, start.context(r.context)
    r.results.max_concurrency = min(filter(None, (r.results.max_concurrency, start.max_concurrency)), default=None)
    return walk


def config_for_steps(config: Any, heard_by: list[Any]) -> dict[str, Any]:
    """The config that the steps of a loop get from it, without LangGraph's own entries."""
    configurable = {k: v for k, v in config.get(CONF, {}).items() if not k.startswith(("__", "checkpoint_"))}
    view = {name: config[name] for name in ("recursion_limit", "max_concurrency") if config.get(name)}
    view |= {"tags": Unknown(list), "metadata": dict(config.get("metadata") or {}), "configurable": configurable}
    return view | {"callbacks": handlers.Handlers(heard_by)}


def _settled(r: RunEvaluator, work: Callable[[], Any]) -> Any:
    """Evaluate reducers, which are not cached, and keep none of its objects in the overlay."""
    outer, r.heap.born, first = r.heap.born, {}, len(r.heap.escaped)
    try:
        result, escaped = Settle(r.heap).visit((r.heap.new(work()), shared_memory.take_escapes(r.heap, first)), 0)
        r.heap.escaped += [Escape(*escape) for escape in escaped]
    except NotUnderstood as problem:
        calling.not_understood(r, None, str(problem))
        raise Stop(r.found.obstacles[-1]) from None
    finally:
        r.heap.born = outer
        r.heap.snapshot()
    r.position.stored = object() if r.found.stores else r.position.stored
    return result
