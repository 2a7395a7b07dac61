"""The code inside a tool or a retriever, and functions that the user declared: tapped and evaluated alike."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

from stepwise.calls.context import CallContext, Retrieval
from stepwise.calls.declared import PLUMBING, Declaration, UserCall, declaration, declares_anything
from stepwise.calls.keys import key_or_none, sketch
from stepwise.calls.spec import CallSpec, Effect
from stepwise.libraries import handlers, runnables
from stepwise.libraries.patching import Handling
from stepwise.scout import calling, trials
from stepwise.scout.concrete import attributes_of
from stepwise.scout.evaluator import Evaluator
from stepwise.scout.kinds import unknown_of
from stepwise.scout.source import returns_nothing
from stepwise.scout.values import HARMLESS, Awaitable, NotUnderstood, Pending, Unknown
from stepwise.trace.model import Kind

_RUNTIMES = ("ToolRuntime", "Runtime")
_UNEQUAL = itertools.count()


def declared_of(settings: Any, owner: Any) -> Declaration | None:
    if not declares_anything(settings):
        return None
    fields = vars(owner)
    functions = [fields[name] for name in ("func", "coroutine") if fields.get(name)]
    found = (declaration(settings, thing, fields.get("name") or "") for thing in (owner, *functions))
    return next(filter(None, found), None)


def describe(kind: Kind, here: CallContext, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Handling:
    owner = args[0]
    name = vars(owner).get("name") or type(owner).__name__
    declared = None if here.ignore_effects else declared_of(here.step.settings, owner)
    if not declared and here.traces_briefly:  # no read inside it is merged, and no repeat is looked for
        retrieval = Retrieval(next(_UNEQUAL)) if kind == "retrieval" else here.retrieval
        return Handling(CallSpec(kind, name), retrieval=retrieval)
    given = _given(owner, kwargs)
    call = UserCall(owner, args[1:], given, here.scope.tenant)
    if declared == "read_only":
        return Handling(call.read_spec(kind, name))
    own = _retrieval(type(owner), vars(owner), args[1:], given)
    request = CallSpec(kind, name, call, likeness=(id(type(owner)), hash(own.identity)))
    retrieval = own if kind == "retrieval" else here.retrieval
    return Handling(request, ignore_effects=here.ignore_effects or bool(declared), retrieval=retrieval)


def _retrieval(cls: type, fields: Any, args: Any, given: dict[str, Any]) -> Retrieval:
    """The identity of a retriever's call. It goes by the retriever's fields, since a step often makes a new one."""
    return Retrieval((cls, sketch(fields, id), sketch((tuple(args), given), lambda _: next(_UNEQUAL))))


def _given(owner: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments that say what is asked. The config is one only if the tool's own function takes it."""
    function = vars(owner).get("func") or vars(owner).get("coroutine")
    unused = ("config",) if function and "config" not in runnables.parameters_of(function) else ()
    return {name: value for name, value in kwargs.items() if name not in (*PLUMBING, *unused)}


def rule(kind: Kind, r: Evaluator, original: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    owner = args[0]

    def evaluate() -> Any:
        retrieval = r.context.retrieving
        if kind == "retrieval":
            asked = r.heap.new({name: value for name, value in kwargs.items() if name not in PLUMBING})
            retrieval = r.computed(_predicted_retrieval, owner, tuple(args[1:]), asked, always=True)
        with r.using(context=r.context._replace(retrieving=retrieval)):
            result = calling.call(r, original, args, kwargs)
            return calling.finished(r, result)

    declared = None if r.mode.trusted or type(owner) is Unknown else declared_of(r.settings, owner)
    is_async = inspect.iscoroutinefunction(original)
    if declared:
        callee, given = (kind, vars(owner).get("name") or type(owner).__name__, owner), _given(owner, kwargs)
        spare: dict[str, Any] = {name: {} if name == "config" else None for name in kwargs if name not in given}
        send = partial(original, owner, **spare)
        evaluate = partial(declared_call, r, declared, callee, send, args[1:], given, evaluate, is_async)
    return Awaitable(evaluate) if is_async else evaluate()


def _predicted_retrieval(r: Evaluator, owner: Any, args: tuple[Any, ...], asked: dict[str, Any]) -> Retrieval:
    return _retrieval(type(owner), r.heap.read(attributes_of(owner) or {}), args, asked)


def declared_call(
    r: Evaluator,
    declared: Declaration,
    callee: tuple[Kind, str, Any],
    send: Callable[..., Any],
    args: list[Any],
    kwargs: dict[str, Any],
    evaluate: Callable[[], Any],
    is_async: bool,
) -> Any:
    """Skip harmless code. Predict a read-only call whole, unless each caller must see what it does inside."""
    if declared == "harmless":
        trials.skip_harmless(r, evaluate, callee[2], *args, *kwargs.values())
        r.found.slow = r.found.shows = r.position.behind = True
        return None if returns_nothing(callee[2]) else Unknown(fields=HARMLESS)
    r.locals.handler_reads.clear()
    trial = trials.read_only(r, evaluate, (*args, *kwargs.values()))
    inside = trial.found
    heard = inside.emits and handlers.listed(r, runnables.config_of(r).get("callbacks"))
    # The runtime that LangGraph gives a tool is new for each call, and is the run's own.
    personal = inside.personal or any(type(value).__name__ in _RUNTIMES for value in (*args, *kwargs.values()))
    if heard or personal or any(call.request.kind == "model" for call in inside.calls):
        with r.mode.using(trusted=True), r.using(context=r.context._replace(read_only=True)):
            return evaluate()
    if r.locals.handler_reads:
        r.touch_memory()
    kind, name, target = callee
    hint = getattr(target, "__annotations__", {}).get("return") if inspect.isfunction(target) else None
    pending = partial(unknown_of, hint)
    try:
        real_args, real_kwargs = trials.real_arguments(r, args, kwargs)
    except (Pending, NotUnderstood) as problem:
        request = CallSpec(kind, name, invalidated_by=Effect.MEMORY, transparent=True)
        return r.predict(request, getattr(problem, "needs", frozenset()), pending)
    finally:
        trial.keep(r)
    call = UserCall(target, real_args, real_kwargs, r.context.tenant, send)
    keyed = not any(_is_scouts(r, value) for value in (target, *real_args, *real_kwargs.values()))
    return r.predict(call.read_spec(kind, name, is_async=is_async, keyed=keyed), frozenset(), pending)


def _is_scouts(r: Evaluator, value: Any) -> bool:
    """Whether the scout made this object and it is keyed by identity, so that the real run's will differ."""
    made = id(value) in r.heap.born or id(attributes_of(value)) in r.heap.born
    return made and key_or_none(value) is None
