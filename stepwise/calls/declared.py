"""`read_only` and `harmless`: what the user knows of their code and the scout cannot see."""

from __future__ import annotations

import copy
import functools
import inspect
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from typing import Any, Literal, TypeVar, cast

from stepwise.calls.context import CallContext, active, at
from stepwise.calls.destinations import Destination
from stepwise.calls.keys import Identity, exact_key, key_of, key_or_none
from stepwise.calls.lookup import ask, ask_async
from stepwise.calls.spec import CallAdapter, CallSpec, Effect
from stepwise.runtime import patches
from stepwise.runtime.errors import StepwiseError
from stepwise.runtime.patches import Purpose
from stepwise.settings.options import Settings
from stepwise.settings.patterns import is_request_pattern
from stepwise.trace.model import Kind

T = TypeVar("T")
Declaration = Literal["read_only", "harmless"]
# Arguments that LangChain passes to a tool or a retriever, and that are new on every call.
PLUMBING = ("run_manager", "callbacks")

_marked: dict[int, Declaration] = {}
_web_reads: set[Any] = set()
matched: set[str] = set()  # the declarations by name or pattern that have matched something in this process
_swept: dict[tuple[str, ...], int] = {}  # by patterns, how many modules were loaded at the last search
_libraries_swept: dict[tuple[str, ...], set[str]] = {}  # and the installed ones, which need no second search


def read_only(target: T) -> T:
    """Declare that a function, tool, retriever or step only reads.

    It may then run early on another thread, and equal calls in one run may share one answer.
    """
    return cast(T, _declare(target, "read_only"))


def harmless(target: T) -> T:
    """Declare that no call depends on the effects of a function, such as a progress display."""
    return cast(T, _declare(target, "harmless"))


def web_read(target: T) -> T:
    """Declare that a library's tool class or method only asks a web service. Like any request, it is never merged."""
    _web_reads.add(target)
    return read_only(target)


def _declare(target: Any, declaration: Declaration) -> Any:
    if isinstance(target, staticmethod | classmethod):
        return type(target)(_declare(target.__func__, declaration))
    if inspect.isroutine(target) or isinstance(target, functools.partial):
        target = tapped(target)
    try:
        weakref.finalize(target, _marked.pop, id(target), None).atexit = False
    except TypeError:
        raise StepwiseError(
            f"{declaration} takes a function, tool, retriever or class, not a {type(target).__name__}. "
            f"To declare by name, write wrap(graph, {declaration}=[...])."
        ) from None
    _marked[id(target)] = declaration
    return target


def declaration(settings: Settings | None, thing: Any, *names: str) -> Declaration | None:
    """What the user declared of a function or an object: by decorator, or by one of its names."""
    thing = thing.__func__ if type(thing) is types.MethodType else thing
    if _marked and (found := _marked.get(id(thing)) or _marked.get(id(type(thing)))):
        return found
    if settings is None or not (settings.read_only or settings.harmless):
        return None
    named = thing if isinstance(thing, types.FunctionType | type) or inspect.isroutine(thing) else type(thing)
    qualified, module = getattr(named, "__qualname__", ""), getattr(named, "__module__", "builtins")
    return _by_name(settings.read_only, settings.harmless, (*names, qualified, f"{module}.{qualified}"))


def declares_anything(settings: Settings | None) -> bool:
    return bool(_marked or (settings and (settings.read_only or settings.harmless)))


def is_read_only(settings: Settings, runnable: Any, step: str) -> bool:
    """Whether a step is declared `read_only`, by its name or by its function."""
    function = getattr(runnable, "func", None) or getattr(runnable, "afunc", None)
    return bool((_marked or settings.read_only) and function and declaration(settings, function, step) == "read_only")


@functools.lru_cache(maxsize=4096)
def _by_name(read_only: tuple[str, ...], skipped: tuple[str, ...], names: tuple[str, ...]) -> Declaration | None:
    names = (*names, *(name.rpartition("<locals>.")[2] for name in names))
    found = {pattern for pattern in (*read_only, *skipped) for name in names if fnmatchcase(name, pattern)}
    matched.update(found)
    return None if not found else "harmless" if found.isdisjoint(read_only) else "read_only"


@functools.lru_cache(maxsize=4096)
def _may_be_named(last_parts: tuple[str, ...], name: str) -> bool:
    return any(fnmatchcase(name, part) for part in last_parts)


class UserCall(CallAdapter):
    """A call of the user's own tool, retriever or function. `send` takes the arguments, and is only for early calls."""

    def __init__(
        self,
        callee: Any,
        args: Any,
        kwargs: dict[str, Any],
        tenant: str | None,
        send: Callable[..., Any] | None = None,
    ) -> None:
        self.callee, self.args, self.kwargs, self.tenant, self.send = callee, args, kwargs, tenant, send
        self.given = {name: value for name, value in kwargs.items() if name not in PLUMBING}

    def read_spec(self, kind: Kind, name: str, *, is_async: bool = False, keyed: bool = True) -> CallSpec:
        """The spec of a call that is declared `read_only`, or is one of a library's web reads."""
        callee = self.callee
        is_tool = type(callee) in _web_reads
        web = is_tool or (type(callee) is types.FunctionType and callee in _web_reads)
        account = web and key_or_none(vars(callee).get("api_wrapper") if is_tool else self.args[0])
        return CallSpec(
            kind,
            name,
            self,
            key=self.key() if keyed else None,
            transparent=True,
            declared=not web,
            destinations=(Destination(None, account),) if account else None,
            invalidated_by=Effect.WORLD if web else Effect.MEMORY,
            cached_as="retrieval" if kind == "retrieval" else None,
            shared=not web,
            is_async=is_async,
        )

    def key(self) -> bytes:
        """An argument that is not data counts by its identity."""
        callee, names = self.callee, sorted(self.given)
        parts = [exact_key(value) or Identity(value) for value in (*self.args, *map(self.given.get, names))]
        # Steps often make their own search tool, which has no state beyond its fields.
        identity = (type(callee) in _web_reads and key_or_none(callee)) or Identity(callee)
        return key_of(identity, self.tenant, names, parts)

    def sender(self, spec: CallSpec) -> Callable[[], Any] | None:
        args, kwargs = [*map(private, self.args)], {name: private(value) for name, value in self.kwargs.items()}
        unchanged = UserCall(self.callee, args, kwargs, self.tenant).key() == spec.key
        return functools.partial(self.send, *args, **kwargs) if self.send and unchanged else None

    def cache_key(self, spec: CallSpec) -> bytes | None:
        return key_or_none(self.callee, self.args, self.given)

    def content(self, answer: Any) -> dict[str, Any]:
        return {"input": repr((self.args, self.given)), "output": repr(answer)}


def private(value: Any) -> Any:
    """A copy of an argument for an early call, unless it counts by its identity."""
    return copy.deepcopy(value) if key_or_none(value) else value


def call_declared(
    here: CallContext, declared: Declaration, request: Callable[[], CallSpec], send: Callable[[], Any]
) -> Any:
    if declared == "read_only":
        return ask(here, request(), send)
    with at(here._replace(ignore_effects=True)):
        return send()


async def await_declared(
    here: CallContext, declared: Declaration, request: Callable[[], CallSpec], send: Callable[[], Any]
) -> Any:
    if declared == "read_only":
        return await ask_async(here, request(), send)
    with at(here._replace(ignore_effects=True)):
        return await send()


def tapped(function: Any) -> Any:
    """Wrap a function, so that a run which declares it sees its calls."""

    def dispatch(run: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        here, send = active(), functools.partial(function, *args, **kwargs)
        declared = here and not here.within and not here.ignore_effects and declaration(here.step.settings, tap)
        if not here or not declared:
            return send()
        name = getattr(function, "__name__", "function")
        return run(
            here,
            declared,
            lambda: UserCall(function, args, kwargs, here.scope.tenant).read_spec("function", name),
            send,
        )

    def plain(*args: Any, **kwargs: Any) -> Any:
        return dispatch(call_declared, args, kwargs)

    async def awaiting(*args: Any, **kwargs: Any) -> Any:
        return await dispatch(await_declared, args, kwargs)

    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function) or is_tap(function):
        return function  # a generator does its work later, in its caller's loop
    tap = functools.wraps(function)(awaiting if inspect.iscoroutinefunction(function) else plain)
    for name in ("cache_clear", "cache_info", "cache_parameters"):
        if hasattr(function, name):
            setattr(tap, name, getattr(function, name))
    return tap


def is_tap(function: Any) -> bool:
    return type(function) is types.FunctionType and function.__globals__ is globals()


def tap_by_name(settings: Settings) -> None:
    """Put a tap on each loaded function that a pattern names, wherever a module or a class refers to it."""
    patterns = tuple(name for name in settings.read_only + settings.harmless if not is_request_pattern(name))
    if not patterns or _swept.get(patterns) == len(sys.modules):
        return
    _swept[patterns] = len(sys.modules)
    taps: dict[Any, Any] = {}
    last_parts = tuple(pattern.rpartition(".")[2] for pattern in patterns)
    for owner, name, value in _members(_libraries_swept.setdefault(patterns, set())):
        function = value.__func__ if type(value) in (staticmethod, classmethod) else value
        if type(function) is not types.FunctionType or is_tap(function) or function.__name__.startswith("__"):
            continue
        if _may_be_named(last_parts, function.__name__) and declaration(settings, function):
            tap = taps.get(function) or taps.setdefault(function, tapped(function))
            patches.install(owner, name, tap if function is value else type(value)(tap), Purpose.DECLARED)


def _members(searched: set[str]) -> Iterator[tuple[Any, str, Any]]:
    """What each module and its classes hold. An installed module is added to `searched`, and skipped from then on."""
    for module_name, module in list(sys.modules.items()):
        package = module_name.partition(".")[0]
        ours = package in ("stepwise", "langgraph", "langchain_core", "pydantic", "openai", "networkx")
        if (
            type(module) is not types.ModuleType
            or ours
            or module_name in searched
            or (package in sys.stdlib_module_names and package != "__main__")
        ):
            continue
        names = vars(module)
        if "-packages" in str(names.get("__file__")) and not getattr(names.get("__spec__"), "_initializing", False):
            searched.add(module_name)
        for name, value in list(names.items()):
            yield module, name, value
            if issubclass(type(value), type) and value.__dict__.get("__module__") == module_name:
                yield from ((value, member, found) for member, found in list(vars(value).items()))
