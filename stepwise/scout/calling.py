"""Calling: by a rule where the callee is known, and otherwise by evaluating its source."""

from __future__ import annotations

import ast
import functools
import inspect
import sys
import types
from collections.abc import Callable
from itertools import takewhile
from typing import Any

from stepwise.scout import (
    aliases,
    attributes,
    caches,
    containers,
    exceptions,
    expressions,
    iteration,
    objects,
    rules,
    statements,
)
from stepwise.scout.evaluator import Evaluator
from stepwise.scout.frames import Frame
from stepwise.scout.kinds import is_instance, lookup
from stepwise.scout.source import Function, first_line, is_framework, is_generator, is_standard, node_of
from stepwise.scout.values import (
    HARMLESS,
    MISSING,
    SHOWN,
    Awaitable,
    Bound,
    Builtin,
    Closure,
    NotUnderstood,
    OverBudget,
    Raised,
    Unknown,
)
from stepwise.trace.decisions import causes, offers
from stepwise.trace.decisions import scout as reasons

MAX_DEPTH = 48
PATIENCE = 3
# The parts of the standard library that are evaluated like any other code.
_EVALUATED_STANDARD = (
    "collections.namedtuple.",
    "collections.UserDict.",
    "collections.UserList.",
    "collections.ChainMap.",
)


class _GiveUp(BaseException):
    """So much of a library's call is not understood that the rest of it is not worth evaluating."""


def call(r: Evaluator, callee: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """The result of a call. What is not understood becomes an obstacle here."""
    r.spend()
    try:
        if r.tape:
            return r.tape.call(callee, args, kwargs, functools.partial(_dispatch, r, callee, args, kwargs))
        return _dispatch(r, callee, args, kwargs)
    except NotUnderstood as problem:
        if r.mode.trusted:
            r.use(args, kwargs)
        aliases.hand_over(r, callee, *args, *kwargs.values())
        return not_understood(r, callee, str(problem))


def method(r: Evaluator, obj: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return call(r, attributes.get(r, obj, name), list(args), kwargs)


def awaited(r: Evaluator, value: Any) -> Any:
    if type(value) is Awaitable:
        return value.run()
    if type(value) is Unknown:
        return r.each(value, lambda option: awaited(r, option)) if value.options else value
    return method(r, value, "__await__")


def finished(r: Evaluator, result: Any) -> Any:
    """What a function gave, awaited if the function was async."""
    return result.run() if type(result) is Awaitable else result


def not_understood(r: Evaluator, callee: Any, what: str) -> Unknown:
    name = qualified(callee)
    inside = r.users_function()
    declarable = (
        name if name and not is_framework(name) and (not r.location.frames or r.location.frames[-1].users) else inside
    )
    if any(offers.writes_sql(frame.node) for frame in r.location.frames if frame.users):
        declarable = None
    if term := _term(r, name):
        result = r.effect(reasons.in_function(reasons.TERM_NOT_UNDERSTOOD, declarable, term=term))
    elif entry := _library_entry(r):
        library, name = entry.module.partition(".")[0], (entry.function or "").removeprefix(f"{entry.module}.")
        name = name.removesuffix(".__init__").removesuffix(".__call__")
        result = r.effect(reasons.in_function(reasons.LIBRARY_NOT_UNDERSTOOD, declarable, library=library, name=name))
    else:
        what += f" in {name}" if name and name not in what else ""
        result = r.effect(reasons.in_function(reasons.NOT_UNDERSTOOD, declarable, what=what))
    if r.locals.patience and r.location.frames and not r.location.frames[-1].users:
        r.locals.patience -= 1
        if not r.locals.patience:
            raise _GiveUp
    return result


def _term(r: Evaluator, name: str | None = None) -> str | None:
    """What a user calls the library object that the app has entered here, or else the one that `name` belongs to."""
    entered = [frame.function for frame in takewhile(lambda frame: not frame.users, reversed(r.location.frames))]
    return next(filter(None, (causes.term_for(each) for each in (*reversed(entered), name) if each)), None)


def _library_entry(r: Evaluator) -> Frame | None:
    """The call by which the app entered the installed library that is being evaluated, if one is.

    A user knows that call, and not the library's insides, so it is what an obstacle there names.
    """
    inside = takewhile(lambda frame: not frame.users, reversed(r.location.frames))
    return next((frame for frame in reversed([*inside]) if frame.function and not is_framework(frame.module)), None)


def qualified(callee: Any) -> str | None:
    cls = type(callee)
    if cls is Bound:
        return qualified(callee.function)
    if cls in (types.MethodDescriptorType, types.WrapperDescriptorType):
        return f"{callee.__objclass__.__module__}.{callee.__qualname__}"
    if cls is types.BuiltinFunctionType and is_instance(callee.__self__, type):
        return f"{callee.__self__.__module__}.{callee.__qualname__}"
    if cls in (types.FunctionType, types.BuiltinFunctionType, functools._lru_cache_wrapper) or issubclass(cls, type):
        return f"{callee.__module__}.{callee.__qualname__}"
    return None


def _dispatch(r: Evaluator, callee: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    cls = type(callee)
    if cls is Bound:
        return call(r, callee.function, [*callee.args, *args], {**callee.kwargs, **kwargs})
    if cls is Closure:
        frame = callee.frame.child(r)
        return enter(r, frame, callee.node, (callee.defaults, callee.keyword_defaults), args, kwargs)
    if cls is Builtin:
        return rules.apply(r, callee.run, args, kwargs)
    if cls is Unknown:
        if callee.fields is HARMLESS:
            return _harmless(r, callee, [*args, *kwargs.values()])
        if not callee.options:
            raise NotUnderstood("a call of something that is not known yet")
        return r.each(callee, lambda option: call(r, option, args, kwargs))
    if cls is types.MethodType:
        return call(r, callee.__func__, [callee.__self__, *args], kwargs)
    if cls is functools.partial:
        return call(r, callee.func, [*callee.args, *args], {**callee.keywords, **kwargs})
    if cls in (types.BuiltinFunctionType, types.MethodWrapperType):
        owner = callee.__self__
        if owner is not None and not is_instance(owner, (types.ModuleType, type)):
            return call(r, lookup(type(owner), callee.__name__), [owner, *args], kwargs)
    if (name := qualified(callee)) is None:
        if lookup(cls, "__call__") is MISSING:
            raise NotUnderstood(f"calling a {cls.__name__}")
        return call(r, lookup(cls, "__call__"), [callee, *args], kwargs)
    return _named(r, callee, name, args, kwargs)


def _harmless(r: Evaluator, callee: Unknown, given: list[Any]) -> Unknown:
    """A call of what harmless code gave. It has no effect that matters, unless it is given code to run."""
    if callee is not SHOWN:
        aliases.hand_over(r, Unknown(), *given)
    elif any(type(value) in (Closure, Bound, types.FunctionType, types.MethodType) for value in given):
        raise NotUnderstood("what a logger or a display does with a function")
    return callee


def _named(r: Evaluator, callee: Any, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
    cls = type(callee)
    if (result := r.declared(callee, name, args, kwargs)) is not MISSING:
        return result
    if (rule := _rule(callee, name)) and (result := rule(r, callee, args, kwargs)) is not rules.EVALUATE_SOURCE:
        return result
    if issubclass(cls, type):
        return objects.construct(r, callee, args, kwargs)
    if cls is functools._lru_cache_wrapper:
        return caches.call(r, callee, args, kwargs)
    if cls is not types.FunctionType:
        raise NotUnderstood(name)
    return evaluate_function(r, callee, args, kwargs)


def _rule(callee: Any, name: str) -> rules.Rule | None:
    rule, package = rules.rule_for(name), name.partition(".")[0]
    if rule and package in sys.stdlib_module_names and not is_standard(package):
        return None
    if rule and type(callee) is types.FunctionType:
        # A user's decorator, or our own tap, may have copied a library function's name.
        module = callee.__globals__.get("__name__", "")
        genuine = is_framework(module) or module.partition(".")[0] == package
        if not genuine or (module.startswith("stepwise.") and hasattr(callee, "__wrapped__")):
            return None
    return rule


def evaluate_function(r: Evaluator, function: types.FunctionType, args: list[Any], kwargs: dict[str, Any]) -> Any:
    code, module = function.__code__, function.__globals__.get("__name__", "")
    if function in r.locals.stubs:
        return call(r, r.locals.stubs[function], args, kwargs)
    if module.startswith("stepwise.") and (original := getattr(function, "__wrapped__", None)):
        # One of our taps, which may say what its call does.
        rule = getattr(function, "stepwise_rule", None)
        result = rule(r, original, args, kwargs) if rule else rules.EVALUATE_SOURCE
        return call(r, original, args, kwargs) if result is rules.EVALUATE_SOURCE else result
    if code.co_qualname.partition(".")[0] in rules.TRANSPARENT.get(module, ()) and hasattr(function, "__wrapped__"):
        accepted = inspect.signature(function.__wrapped__).parameters
        added = {"config", "langsmith_extra"} - set(accepted)  # a tracing decorator's own parameters
        return call(r, function.__wrapped__, args, {k: v for k, v in kwargs.items() if k not in added})
    if is_standard(module) and not f"{module}.{code.co_qualname}".startswith(_EVALUATED_STANDARD):
        return _standard_decorator(r, function, args, kwargs)
    foreign = not is_framework(module) and not r.is_users(module, code.co_filename)
    if foreign and (r.mode.trusted or module.partition(".")[0] in r.locals.opaque_packages):
        raise NotUnderstood(f"{module}.{code.co_qualname}")
    if (node := node_of(code, r.once)) is None:
        r.use(args, kwargs)
        aliases.hand_over(r, function, *args, *kwargs.values())
        # A library's generated code has no source either, and that is nothing for the user to mend.
        return not_understood(r, None, "generated code") if _term(r) else r.no_source(function)
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    frame = Frame(r, function.__globals__, code.co_filename, cells)
    frame.function = f"{module}.{code.co_qualname}"
    owners = code.co_qualname.split(".")[:-1]
    frame.owner = next(
        (a for a, b in zip(owners[::-1], ["", *owners[::-1]], strict=False) if "<locals>" not in (a, b)), None
    )
    defaults = function.__defaults__ or (), function.__kwdefaults__ or {}
    return enter(r, frame, node, defaults, args, kwargs)


def _standard_decorator(r: Evaluator, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    if function.__code__.co_qualname in (
        "contextmanager.<locals>.helper",
        "asynccontextmanager.<locals>.helper",
    ):
        return exceptions.Managed(call(r, function.__wrapped__, args, kwargs))
    if function.__code__.co_qualname == "singledispatch.<locals>.wrapper" and args and type(args[0]) is not Unknown:
        return call(r, function.dispatch(type(args[0])), args, kwargs)
    raise NotUnderstood(qualified(function) or "a function")


def enter(r: Evaluator, frame: Frame, node: Function, defaults: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    _bind(r, frame, node.args, defaults, args, kwargs)
    if _recurses_blindly(r, node, [*args, *kwargs.values()]):
        raise NotUnderstood("a recursion whose depth is not known yet")
    if args and not frame.parent:
        frame.first_argument = args[0]
    frame.live = r.position.live.get((frame.file, first_line(node))) if r.position.live else None
    if is_generator(node):
        frame.captured = True
        return iteration.new_lazy(r, functools.partial(_generate, r, frame, node))
    if isinstance(node, ast.AsyncFunctionDef):
        return Awaitable(functools.partial(_start, r, frame, node))
    return _run(r, frame, node)


def _start(r: Evaluator, frame: Frame, node: Function) -> Any:
    """Code that is not evaluated may run any coroutine or generator that it can reach, but not one that is running."""
    if frame in r.location.frames:
        raise NotUnderstood("a coroutine or generator that is already running")
    return _run(r, frame, node)


def _recurses_blindly(r: Evaluator, node: Function, arguments: list[Any]) -> bool:
    """Whether a function has twice called itself on an undecided branch, and now does so on unknown arguments.

    Nothing would end such a recursion but the limit on depth, which ends the whole pass.
    """
    if not r.flow.doubts:
        return False
    depths = {frame.doubts for frame in r.location.frames if frame.node is node} | {len(r.flow.doubts)}
    return len(depths) > 2 and (Unknown in map(type, arguments) or bool(r.needs(*arguments)))


def _generate(r: Evaluator, frame: Frame, node: Function, consume: Callable[[Any], None]) -> None:
    if frame not in r.location.frames:
        frame.on_yield = consume
    _start(r, frame, node)


def _run(r: Evaluator, frame: Frame, node: Function) -> Any:
    if len(r.location.frames) > MAX_DEPTH:
        raise OverBudget(reasons.CALLS_TOO_DEEP.filled(limit=MAX_DEPTH))
    site, path = r.location.site, r.location.path
    frame.node, frame.doubts = node, len(r.flow.doubts)
    frame.returns, frame.is_async = r.new_exit(), isinstance(node, ast.AsyncFunctionDef)
    r.heap.born[id(frame.variables)] = r.heap.epoch  # a coroutine's belong to the task that runs it
    r.location.frames.append(frame)
    r.location.path = (*path, site.line if site else 0)
    entering = not frame.users and len(r.location.frames) > 1 and r.location.frames[-2].users
    patience, r.locals.patience = r.locals.patience, PATIENCE if entering else r.locals.patience
    try:
        if isinstance(node, ast.Lambda):
            return expressions.value_of(frame, node.body)
        return r.land(frame.returns, statements.run_block, frame, node.body)
    except _GiveUp:
        if not entering:
            raise
        aliases.hand_over(r, *frame.variables.values())
        return Unknown(plain=r.mode.trusted)
    finally:
        r.location.frames.pop()
        r.locals.patience = patience if entering else r.locals.patience
        r.location.site, r.location.path = site, path
        if not frame.captured:
            r.heap.overlay.pop(id(frame.variables), None)


def _bind(
    r: Evaluator, frame: Frame, spec: ast.arguments, defaults: Any, args: list[Any], kwargs: dict[str, Any]
) -> None:
    names = [parameter.arg for parameter in (*spec.posonlyargs, *spec.args)]
    keywords = [parameter.arg for parameter in spec.kwonlyargs]
    bound = frame.variables
    bound.update(zip(names, args, strict=False))
    if spec.vararg:
        bound[spec.vararg.arg] = tuple(args[len(names) :])
    spare = {}
    for name, value in kwargs.items():
        if name in keywords or name in names[len(spec.posonlyargs) :]:
            if name in bound:
                raise Raised(TypeError(f"got multiple values for argument {name!r}"))
            bound[name] = containers.present(r, value)
        else:
            spare[name] = value
    if spec.kwarg:
        bound[spec.kwarg.arg] = r.heap.new(spare)
    for name, value in (*zip(reversed(names), reversed(defaults[0]), strict=False), *defaults[1].items()):
        bound.setdefault(name, value)
    too_many = (len(args) > len(names) and not spec.vararg) or (spare and not spec.kwarg)
    if too_many or any(name not in bound for name in (*names, *keywords)):
        raise Raised(TypeError("the arguments do not match the function's parameters"))
