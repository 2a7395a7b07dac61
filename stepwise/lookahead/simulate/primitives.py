"""What LangGraph's own functions do, for the scout: subgraphs, interrupts, tasks, the config and the store."""

from __future__ import annotations

import inspect
from functools import partial
from typing import Any
from weakref import WeakSet

from langchain_core.runnables import Runnable
from langgraph.constants import START
from langgraph.runtime import Runtime
from langgraph.types import Send

from stepwise.calls.keys import key_or_none
from stepwise.libraries import clients, handlers, runnables
from stepwise.libraries.runnables import Mode, runnable
from stepwise.lookahead.simulate import supersteps
from stepwise.lookahead.simulate.evaluator import RunEvaluator
from stepwise.lookahead.simulate.walk import GraphWalk, SimulatedTask, Stop, live
from stepwise.run import compat
from stepwise.run.marker import Marked
from stepwise.run.state import signature_of
from stepwise.scout import aliases, attributes, calling, containers, iteration, objects
from stepwise.scout.evaluator import Evaluator
from stepwise.scout.findings import Hold
from stepwise.scout.futures import Future
from stepwise.scout.heap import EVERYTHING, same
from stepwise.scout.kinds import DATA_CLASSES
from stepwise.scout.rules import add, apply, knows, under
from stepwise.scout.source import is_framework
from stepwise.scout.values import (
    MISSING,
    NOTHING,
    SHOWN,
    Awaitable,
    Builtin,
    Facade,
    Needs,
    NotUnderstood,
    Pending,
    Raised,
    Unknown,
)
from stepwise.trace.decisions import scout as reasons

DATA_CLASSES += ["langgraph.types.Overwrite$", f"{compat.DEFAULT_LIMIT_CLASS}$"]


@knows("langgraph.types.interrupt")
def _interrupt(r: Evaluator, value: Any, **options: Any) -> Unknown:
    r.block(reasons.INTERRUPTS)
    r.position.busy = True
    return Unknown()


@knows("langgraph.runtime.RunControl.request_drain")
def _drain(r: Evaluator, control: Any, reason: Any = None) -> None:
    r.block(reasons.ASKS_TO_DRAIN)
    r.position.busy = True


def _control() -> Unknown:
    """Anyone may drain the run at any time, so only what a step itself asks for can be predicted."""
    request = Builtin(lambda r, reason=None: _drain(r, None, reason))
    return Unknown(fields={"request_drain": request, "drain_requested": Unknown(bool), "drain_reason": Unknown()})


@knows("langgraph.types.Send")
def _send(r: Evaluator, node: Any, arg: Any, **options: Any) -> Any:
    send = objects.blank(r, Send)
    r.heap.write(r.heap.box(send)).update(node=node, arg=arg)
    return send


def runtime_of(r: Evaluator) -> Any:
    real = r.context.runtime
    fields = {name: getattr(real, name, None) for name in ("context", "store", "previous", "server_info")}
    unknown = dict.fromkeys(("stream_writer", "heartbeat", "execution_info"), SHOWN)
    unknown["control"] = _control()
    runtime = objects.blank(r, Runtime)
    box = r.heap.box(runtime)
    for name, value in (fields | unknown).items():
        r.heap.write(box, name)[name] = value
    r.found.shows = r.found.personal = True
    return runtime


def _config(r: Evaluator) -> Any:
    r.found.shows = r.found.personal = True
    if r.context.config is None:
        raise Raised(RuntimeError("Called get_config outside of a runnable context"))
    return r.heap.new(dict(runnables.config_of(r)))


knows("langgraph.config.get_config")(_config)
knows("langgraph.runtime.get_runtime")(lambda r, context_schema=None: runtime_of(r))
knows("langgraph.config.get_stream_writer")(lambda r: attributes.get(r, runtime_of(r), "stream_writer"))
knows("langgraph.config.get_store")(lambda r: attributes.get(r, runtime_of(r), "store"))

_STORE = "langgraph.store.base.BaseStore"


@knows(*under(_STORE, "list_namespaces alist_namespaces"))
def _read_store(r: Evaluator, store: Any, *args: Any, **kwargs: Any) -> Unknown:
    r.looks_outside()
    return Unknown()


@knows(f"{_STORE}.get")
def _get_item(r: Evaluator, store: Any, namespace: Any, key: Any, **options: Any) -> Any:
    """An in-memory store is looked into as a file is: its items are unknown while an effect has yet to happen."""
    unknown, items = _read_store(r, store), compat.items_in_memory(store)
    if items is None or (r.position.hold.effect and not r.locals.past):
        return unknown
    if type(namespace) is not tuple or not all(type(part) is str for part in (*namespace, key)):
        return _any_of(r, items, r.needs(namespace, key))
    found = containers.present(r, containers.find(r, items, namespace), {})
    return unknown if type(found) is Unknown else containers.present(r, containers.find(r, found, key), None)


@knows(f"{_STORE}.search")
def _search_items(r: Evaluator, store: Any, namespace_prefix: Any, /, **options: Any) -> Any:
    """As `get`, for a search that embeds no query. The items that it finds hold the store's own values."""
    unknown, items = _read_store(r, store), compat.items_in_memory(store)
    if items is None or (r.position.hold.effect and not r.locals.past) or r.heap.read(items) is not items:
        return unknown
    try:
        prefix, options = r.real((namespace_prefix, options))
    except Pending as pending:
        return _any_of(r, items, pending.needs)
    embeds = options.get("query") and store.index_config
    if embeds or (options.get("filter") and (r.position.hold.memory or r.heap.racing)):
        return _any_of(r, items)
    try:
        return r.heap.new(r.attempt(store.search, prefix, **options))
    except Raised:  # another run may be writing
        return _any_of(r, items)


def _any_of(r: Evaluator, items: Any, needs: Needs = NOTHING) -> Unknown:
    """Items that are not known. They hold the store's own values, so code that changes one changes the store."""
    r.heap.escape([items], needs)
    return Unknown(None, needs)


knows(f"{_STORE}.asearch")(lambda r, *args, **kwargs: Awaitable(partial(apply, r, _search_items, list(args), kwargs)))
knows(f"{_STORE}.aget")(lambda r, *args, **kwargs: Awaitable(partial(apply, r, _get_item, list(args), kwargs)))


@knows(*under(_STORE, "put aput delete adelete"), *under("langgraph.store.memory.InMemoryStore", "batch abatch"))
def _write_store(r: Evaluator, store: Any, *args: Any, **kwargs: Any) -> Unknown:
    """An effect. It is also a store into an in-memory store's items, so that concurrent code does not rely on them."""
    if (items := compat.items_in_memory(store)) is not None:
        r.heap.note_write(items, EVERYTHING, items)
        r.heap.replace(items, Unknown(dict))
    return r.effect(reasons.WRITES_STORE)


@runnable(compat.RUNNABLE_CALLABLE)
def _callable(r: Evaluator, this: Any, value: Any, mode: Mode, kwargs: dict[str, Any]) -> Any:
    """A step or a router. A plain function in an async run goes to a thread, where its calls are sync."""
    threaded = this.func and isinstance(this.afunc, partial)
    function = this.afunc if mode.is_async and this.afunc and not threaded else this.func
    if function is None or this.explode_args:
        raise NotUnderstood("this kind of step")
    given = this.kwargs | kwargs
    for name, (attribute, _) in this.func_accepts.items():
        if name == "config":
            given[name] = _config(r)
        else:
            given[name] = (
                Unknown()
                if name == "error"
                else runtime_of(r)
                if name == "runtime"
                else attributes.get(r, runtime_of(r), attribute)
            )
    result = calling.call(r, function, [value], given)
    result = calling.finished(r, result)
    return runnables.run(r, result, value, mode) if this.recurse and issubclass(type(result), Runnable) else result


@knows(compat.CALL_TASK)
def _task(r: Evaluator, task: Any, /, *args: Any, **kwargs: Any) -> Future:
    name, scope = getattr(task.func, "__name__", ""), r.context.scope
    scope = r.settings.step_scope(scope, name) if r.settings else scope  # a task is a step, under its own name

    def work() -> Any:
        if task.cache_policy:
            r.block(reasons.TASK_CACHE)
        with r.using(context=r.context._replace(scope=scope)):
            return calling.finished(r, calling.call(r, task.func, list(args), kwargs))

    future = Future(r, work)
    future.awaited = True  # by LangGraph, before the run ends
    return future


def _agent(r: Evaluator, make: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """An agent that a step builds for itself. The scout builds its own, which stands for the real one."""
    middleware = iteration.items(r, kwargs.get("middleware", ()))
    if isinstance(middleware, Unknown) or not all(is_framework(type(part).__module__) for part in middleware):
        raise NotUnderstood("building an agent with middleware of the app's own")
    agent = clients.build(r, inspect.unwrap(make), args, kwargs)  # without its warning of deprecation
    if type(agent) is not Unknown:
        _twins.add(agent)
    return agent


class _GraphBuilder(Facade):
    """A `StateGraph` that a step builds. Building runs none of its nodes, and they are evaluated once it has begun."""

    def attribute(self, r: Evaluator, name: str) -> Any:
        if name != "compile" and not name.startswith(("add_", "set_")):
            return MISSING
        return Builtin(partial(self._given, Unknown(plain=False) if name == "compile" else self))

    def _given(self, result: Any, r: Evaluator, /, *args: Any, **kwargs: Any) -> Any:
        r.heap.escape([*args, *kwargs.values()])  # the compiled graph holds them
        return result


knows("langgraph.graph.state.StateGraph")(lambda r, *schemas, **options: _GraphBuilder())
_twins: WeakSet[Any] = WeakSet()
add(_agent, *compat.AGENT_FACTORIES)


@runnable(compat.PREGEL)
def _subgraph(r: Evaluator, graph: Any, value: Any, mode: Mode, kwargs: dict[str, Any]) -> Any:
    """A graph inside a step. Its own steps count their effects, so here they only stand in the way of calls."""
    if not isinstance(r, RunEvaluator) or type(graph) is Unknown:
        raise NotUnderstood("this graph")
    r.found.nested = True
    index = r.locals.visits["subgraphs"] = r.locals.visits["subgraphs"] + 1
    child = _real_child(r, graph, value)
    if child and child.outcome:
        return child.outcome[0] if child.outcome[1] is None and not mode.stream else r.effect(reasons.SUBGRAPH_FAILED)
    try:
        if child and not child.running:
            raise Stop(r.block(reasons.BETWEEN_STEPS))
        walk = live(r, child) if child else _coming(r, graph, value, mode, kwargs, index - 1)
        risks = r.risks
        with (
            r.task.using(running=None),
            r.mode.using(concurrent=r.mode.concurrent and not child),
            r.flow.using(failures=None),
        ):
            values = supersteps.follow(walk)
        r.risks += r.risks != risks  # for a `try` around the graph
    except Stop as stop:
        r.position.hold, r.position.behind = r.position.hold.plus(Hold(hard=stop.obstacle)), True
        aliases.hand_over(r, value)  # its steps that were not evaluated may change it in place
        return Unknown(dict, stop.obstacle.needs)
    channels = graph.output_channels
    if mode.stream or set(kwargs) - {"context"}:
        return Unknown(None, r.derive(*values.values()))
    return (
        values.get(channels, Unknown())
        if isinstance(channels, str)
        else r.heap.new({k: values[k] for k in channels if k in values})
    )


def _real_child(r: RunEvaluator, graph: Any, value: Any) -> Any:
    """The real run's invocation that this one is, if it has begun."""
    if r.task.running is None or r.mode.muted or (r.flow.doubts and not r.only_parked()):
        return None
    children = [c for c in r.task.running.step.children if c not in r.task.matched and _same_graph(c.nodes, graph)]
    if r.mode.concurrent and children:
        try:
            given = r.real(value, carry=True)
        except (Pending, NotUnderstood):
            given = MISSING
        children = [child for child in children if _same_input(child.input, given)]
    if not children:
        return None
    r.task.matched.add(children[0])
    r.found.subgraphs.append(children[0])
    r.passed()
    return children[0]


def _same_graph(nodes: dict[str, Any], graph: Any) -> bool:
    return nodes.keys() == graph.nodes.keys() and (graph in _twins or all(nodes[n] is graph.nodes[n] for n in nodes))


def _same_input(real: Any, given: Any) -> bool:
    return same(real, given) or (given is not MISSING and key_or_none(real) == (key_or_none(given) or b""))


def _coming(r: RunEvaluator, graph: Any, value: Any, mode: Mode, kwargs: dict[str, Any], index: int) -> GraphWalk:
    if graph.checkpointer not in (None, False) or (r.task.running and r.context.resuming) or START not in graph.nodes:
        raise Stop(r.block(reasons.SUBGRAPH_CHECKPOINT))
    return walk_from_start(r, graph, value, mode, kwargs, (r.task.uid, index))


def walk_from_start(
    r: RunEvaluator, graph: Any, value: Any, mode: Mode, kwargs: dict[str, Any], path: tuple[Any, ...]
) -> GraphWalk:
    own = graph.config or {}
    config = runnables.merged(
        r, {"callbacks": own.get("callbacks"), "configurable": own.get("configurable")}, adding=True
    )
    walk = GraphWalk(r, graph, graph.channels, path, signature_of(graph.nodes))
    walk.values = {key: objects.shallow_copy(r, spec.value) for key, spec in walk.keys.items() if spec.is_available()}
    walk.tasks, walk.is_async, walk.cached = (
        [SimulatedTask(START, value)],
        mode.is_async,
        graph.cache is not None,
    )
    limit = own.get("recursion_limit") or config.get("recursion_limit", 25)
    walk.superstep, walk.last_superstep = -1, limit if isinstance(limit, int) else 0
    walk.before = kwargs.get("interrupt_before") or graph.interrupt_before_nodes
    walk.after = kwargs.get("interrupt_after") or graph.interrupt_after_nodes
    walk.settings = r.settings.stricter(graph.channels.settings) if isinstance(graph.channels, Marked) else r.settings
    scope = r.context.scope
    if isinstance(marked := graph.channels, Marked):
        scope = marked.settings.graph_scope(scope, marked.name)
    scope = r.settings.graph_scope(scope, graph.get_name()) if r.settings.graphs else scope
    asked = containers.find(r, config.get("configurable") or {}, "stepwise")
    rescoped = r.context.rescoped or (asked is not MISSING and asked is not r.tracker.run.asked)
    runtime = r.context.runtime
    if kwargs.get("context") is not None:
        context = kwargs["context"]
        if (
            type(context) is dict
            and isinstance(graph.context_schema, type)
            and not issubclass(graph.context_schema, dict)
        ):
            context = calling.call(r, graph.context_schema, [], dict(containers.sized(r, context)))
        runtime = Runtime(context=context, store=getattr(runtime, "store", None))
    walk.context = r.context._replace(config=config, runtime=runtime, scope=scope, rescoped=rescoped, resuming=False)
    limits = (r.results.max_concurrency, own.get("max_concurrency"), config.get("max_concurrency"))
    r.results.max_concurrency = min((limit for limit in limits if type(limit) is int), default=None)
    handlers.stand_before(r, handlers.listed(r, config["callbacks"]))
    return walk
