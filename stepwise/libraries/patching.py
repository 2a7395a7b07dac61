"""Builds taps: wrappers around a library's methods through which a run sees its calls.

Taps go on classes, because models are often built inside a step or hidden in a chain. `runtime.patches` installs them.

| Function | For |
|---|---|
| `tap`, `tap_stream`, `tapped` | A call that a `Describer` describes, to be traced or answered from the table |
| `tap_with` | A method whose handling inside a run is a `Policy` of its own |
| `replace` | Any other replacement |
"""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import AsyncIterator, Callable, Coroutine, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any, Protocol

from wrapt import FunctionWrapper

from stepwise.calls import lookup as calls_lookup
from stepwise.calls import spans, writes
from stepwise.calls.context import Abandon, CallContext, StepView, active, at, writing
from stepwise.calls.spec import CallSpec
from stepwise.libraries import mocks
from stepwise.runtime import patches
from stepwise.runtime.errors import StepwiseError
from stepwise.runtime.patches import Purpose
from stepwise.runtime.sync_async import ASYNC, END, SYNC, BlockingIO, finish
from stepwise.scout.rules import Rule
from stepwise.settings.scopes import Scope

if TYPE_CHECKING:
    from stepwise.calls.metering import MeteredCall

# Given the sync or async IO, the context, a function that calls the original, the instance and the arguments.
Policy = Callable[
    [BlockingIO, CallContext, Callable[[], Any], Any, tuple[Any, ...], dict[str, Any]], Coroutine[Any, Any, Any]
]

_PRICED = ("model", "embedding")
# LangChain asks for these methods' signatures at each call, and would have to look through the tap each time.
_INSPECTED = ("_generate", "_agenerate", "_run", "_arun")


class Timer(AbstractContextManager[Any], Protocol):
    """A block that times the call made inside it."""

    def is_final(self, result: Any) -> bool:
        """Note the call's result, and say whether its caller may have it."""

    async def go_on(self, io: BlockingIO, result: Any, send: Callable[[], Any]) -> Any:
        """What the caller gets in place of a result that is not final."""


class Handling:
    """How a tapped call is made. `writes` counts it as an effect, and `inside` changes the context while it runs."""

    only_metered = False  # it is inside another call, and matters only to `max_cost`

    def __init__(self, request: CallSpec, *, writes: bool = False, **inside: Any) -> None:
        self.request, self.writes, self.inside = request, writes, inside


# Given the call's context, the method, and its arguments. None lets the call through untouched.
Describer = Callable[[CallContext, Any, tuple[Any, ...], dict[str, Any]], Handling | None]
# Given a store's method and its arguments: the store, and whether the call writes to it. Also called outside runs.
Access = Callable[[tuple[Any, ...], dict[str, Any]], tuple[Hashable, bool] | None]


def _described(describe: Describer, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The context and the `Handling` for a call. Both are None outside a run, or inside a tapped call."""
    here, owner = active(), args[0] if args else original
    if here is None or here.owner is owner:
        return None, None
    if here.within:
        if here.within.early and here.within.request.transparent and here.step.has_handlers:
            raise Abandon  # the user's code has reached something that the run's handlers must hear of
        if here.within.request.kind in _PRICED or here.scope.max_cost is None:
            return None, None
    try:
        handling = describe(here, original, args, kwargs)
    except StepwiseError:
        raise
    except Exception as error:
        here.step.run.fault(error)
        return None, None
    if handling and here.within:
        handling.only_metered = True
        return here, handling
    if handling and here.declared and here.step.has_handlers:
        here.declared.shareable = False  # a merged call would report nothing to the handlers
    return handling and here._replace(**{"owner": owner, **handling.inside}), handling


def _sender(io: BlockingIO, here: CallContext, request: CallSpec, send: Callable[[], Any]) -> Callable[[], Any]:
    """`send`, held to the run's `max_cost` if it has one."""
    if request.kind not in _PRICED or (scope := here.step.scope_now()).max_cost is None:
        return send
    call = metered(io, here.step, scope, request, early=here.early is not None)
    return call.sender(send) if call else send


def metered(io: BlockingIO, step: StepView, scope: Scope, request: CallSpec, *, early: bool) -> MeteredCall | None:
    """What holds a call to its scope's `max_cost`. None if there is no cap, or no model is asked."""
    if scope.max_cost is None or request.kind not in _PRICED:
        return None
    from stepwise.calls.metering import MeteredCall

    return MeteredCall(io, step, scope, request, early=early)


def _accessed(access: Access | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable | None:
    """Note a read for the `read_only` call that it is part of, and give the store that a write goes to."""
    resource, is_write = _resource(access, args, kwargs) or (None, False)
    here = active() if resource else None
    if here and not is_write and (call := here.within or here.declared):
        call.reads_from(resource)
    return resource if is_write and not (here and here.ignore_effects) else None


def _effects(here: CallContext, handling: Handling) -> Any:
    if handling.writes and (watcher := here.step.run.watcher):
        watcher.wrote(here)
    return writing(here) if handling.writes else writes.NO_WRITE


@contextmanager
def _as_a_write(here: CallContext, handling: Handling, timed: spans.traced) -> Iterator[list[Any]]:
    with _effects(here, handling), timed as results:
        yield results


def _function(original: Any, describe: Describer) -> Any:
    def tap(*args: Any, **kwargs: Any) -> Any:
        here, handling = _described(describe, original, args, kwargs)
        if not handling:
            return original(*args, **kwargs)
        send = _sender(SYNC, here, handling.request, functools.partial(original, *args, **kwargs))
        if handling.only_metered:
            return send()
        if not (timed := calls_lookup.timer_for(here, handling.request)):
            return calls_lookup.ask(here, handling.request, send)
        with _as_a_write(here, handling, timed) if handling.writes else timed as results:
            results.append(send())
        return results[0]

    return tap


def _coroutine(original: Any, describe: Describer) -> Any:
    async def tap(*args: Any, **kwargs: Any) -> Any:
        here, handling = _described(describe, original, args, kwargs)
        if not handling:
            return await original(*args, **kwargs)
        send = _sender(ASYNC, here, handling.request, functools.partial(original, *args, **kwargs))
        if handling.only_metered:
            return await send()
        if not (timed := calls_lookup.timer_for(here, handling.request)):
            return await calls_lookup.ask_async(here, handling.request, send)
        with _as_a_write(here, handling, timed) if handling.writes else timed as results:
            results.append(await send())
        return results[0]

    return tap


def _tap_of(original: Any, describe: Describer, access: Access | None, *, awaits: bool) -> Any:
    tap = (_coroutine if awaits else _function)(original, describe)

    def accessing(*args: Any, **kwargs: Any) -> Any:
        with writes.to(_accessed(access, args, kwargs)):
            return tap(*args, **kwargs)

    async def awaiting(*args: Any, **kwargs: Any) -> Any:
        with writes.to(_accessed(access, args, kwargs)):
            return await tap(*args, **kwargs)

    return tap if access is None else awaiting if awaits else accessing


class _TracedStream:
    """Traces a stream that does not go through the table. Its consumer owns it, and its context between items."""

    def __init__(self, io: BlockingIO, here: CallContext, handling: Handling, send: Callable[[], Any]) -> None:
        self.io, self.here, self.handling, self.source = io, here, handling, send()
        self.span = spans.begin(here, handling.request)
        self.items: list[Any] = []

    async def next(self) -> Any:
        with _effects(self.here, self.handling), at(self.here._replace(span=self.span, meter=self.span)):
            item = await self.io.next(self.source)
        if item is not END:
            self.items.append(item)
            if self.span.first_token_ms is None:
                self.span.first_token_ms = self.here.step.run.recorder.now() - self.span.start_ms
                spans.mark(self.handling.request, self.span, item)
        return item

    async def leave(self, error: BaseException | None) -> None:
        spans.measure(self.here, self.handling.request, self.span, self.items)
        spans.end(self.here, self.handling.request, self.span, self.items, error)
        await self.io.close(self.source)


def _open_stream(io: BlockingIO, here: CallContext, handling: Handling, send: Callable[[], Any]) -> Any:
    if handling.request.key_omitted or handling.request.key is not None:
        return calls_lookup.Lookup(io, here, handling.request, send)
    return _TracedStream(io, here, handling, send)


def _generator(original: Any, describe: Describer) -> Any:
    def items(stream: Any) -> Any:
        error = None
        try:
            while (item := finish(stream.next())) is not END:
                yield item
        except BaseException as raised:
            error = raised
            raise
        finally:
            finish(stream.leave(error))

    def tap(*args: Any, **kwargs: Any) -> Any:
        here, handling = _described(describe, original, args, kwargs)
        send: Callable[[], Any] = functools.partial(original, *args, **kwargs)
        send = _sender(SYNC, here, handling.request, send) if handling else send
        return items(_open_stream(SYNC, here, handling, send)) if handling and not handling.only_metered else send()

    return tap


def _async_generator(original: Any, describe: Describer) -> Any:
    async def items(stream: Any) -> AsyncIterator[Any]:
        error = None
        try:
            while (item := await stream.next()) is not END:
                yield item
        except BaseException as raised:
            error = raised
            raise
        finally:
            await stream.leave(error)

    def tap(*args: Any, **kwargs: Any) -> Any:
        here, handling = _described(describe, original, args, kwargs)
        send: Callable[[], Any] = functools.partial(original, *args, **kwargs)
        send = _sender(ASYNC, here, handling.request, send) if handling else send
        return items(_open_stream(ASYNC, here, handling, send)) if handling and not handling.only_metered else send()

    return tap


def tap(
    cls: type,
    name: str,
    describe: Describer,
    rule: Rule | None = None,
    *,
    is_async: bool | None = None,
    access: Access | None = None,
) -> None:
    """Tap a method that `cls` itself defines. `rule` tells the scout what a call of it does."""
    mocks.watch(cls, name)
    proxy = None
    original: Any = vars(cls).get(name)
    while issubclass(type(original), FunctionWrapper):  # a tracer came first, and must go on seeing each real call
        proxy, original = original, original.__wrapped__
    if type(original) is types.FunctionType and not _is_tap(original):
        awaits = inspect.iscoroutinefunction(original) if is_async is None else is_async
        tap = _named_like(original, _tap_of(original, describe, access, awaits=awaits), rule)
        if name in _INSPECTED:
            tap.__signature__ = inspect.signature(original)
        if proxy is None:
            patches.install(cls, name, tap, Purpose.CALLS)
        else:
            patches.install_beneath(proxy, cls, name, tap, Purpose.CALLS)


def tapped(original: Any, describe: Describer, rule: Rule | None, access: Access | None) -> Any:
    """The tap for any function, for the caller to put in its place."""
    tap = _tap_of(original, describe, access, awaits=inspect.iscoroutinefunction(original))
    return _named_like(original, tap, rule)


def tap_stream(cls: type, name: str, describe: Describer, *, is_async: bool) -> None:
    mocks.watch(cls, name)
    if type(original := vars(cls).get(name)) is types.FunctionType and not _is_tap(original):
        _set(cls, name, original, (_async_generator if is_async else _generator)(original, describe), None)


def tap_with(
    cls: type,
    name: str,
    policy: Policy,
    outside: Callable[..., Hashable | None] | None = None,
    purpose: Purpose = Purpose.CALLS,
    only_if: Callable[[CallContext], object] | None = None,
    timer: Callable[..., Timer | None] | None = None,
) -> None:
    """Tap a method with a policy of its own, written once as a coroutine.

    `outside` gets the arguments of a call that is in no run, and gives the host that it may write to.
    `only_if` says whether a call in a run needs the policy, whose frames are resumed at each of the call's waits.
    `timer` gets the context and the arguments in an `only_timed` step, and may give a `Timer` to use in its place.
    """
    original = getattr(cls, name)
    mocks.watch(cls, name)

    def plain(self: Any, *args: Any, **kwargs: Any) -> Any:
        here = active()
        if here and timer and here.step.only_timed and (timed := timer(here, self, *args, **kwargs)):
            with timed:
                send = functools.partial(original, self, *args, **kwargs)
                return result if timed.is_final(result := send()) else finish(timed.go_on(SYNC, result, send))
        if here and (not only_if or only_if(here)):
            return finish(policy(SYNC, here, functools.partial(original, self, *args, **kwargs), self, args, kwargs))
        if here or not outside:
            return original(self, *args, **kwargs)
        with writes.to(_resource(outside, self, *args, **kwargs)):
            return original(self, *args, **kwargs)

    async def awaiting(self: Any, *args: Any, **kwargs: Any) -> Any:
        here = active()
        if here and timer and here.step.only_timed and (timed := timer(here, self, *args, **kwargs)):
            with timed:
                send = functools.partial(original, self, *args, **kwargs)
                return result if timed.is_final(result := await send()) else await timed.go_on(ASYNC, result, send)
        if here and (not only_if or only_if(here)):
            return await policy(ASYNC, here, functools.partial(original, self, *args, **kwargs), self, args, kwargs)
        if here or not outside:
            return await original(self, *args, **kwargs)
        with writes.to(_resource(outside, self, *args, **kwargs)):
            return await original(self, *args, **kwargs)

    _set(cls, name, original, awaiting if inspect.iscoroutinefunction(original) else plain, None, purpose)


def _resource(find: Callable[..., Any] | None, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return find and find(*args, **kwargs)
    except Exception:  # the arguments are wrong, and the method itself is about to say so
        return None


def replace(cls: type, name: str, function: Any, purpose: Purpose = Purpose.CALLS) -> None:
    """Put `function` in the place of a method, under that method's name and signature."""
    _set(cls, name, getattr(cls, name), function, None, purpose)


def _is_tap(function: Any) -> bool:
    return bool(function.__globals__ is globals())


def _set(cls: type, name: str, original: Any, tap: Any, rule: Rule | None, purpose: Purpose = Purpose.CALLS) -> None:
    patches.install(cls, name, _named_like(original, tap, rule), purpose)


def _named_like(original: Any, tap: Any, rule: Rule | None) -> Any:
    functools.update_wrapper(tap, original).stepwise_rule = rule  # type: ignore[attr-defined]
    return tap


def for_subclasses(base: Any, apply: Callable[[type], None]) -> None:
    """Apply to each subclass, present and future, and not to `base`: LangChain compares methods with its own."""
    inherited = vars(base).get("__init_subclass__")

    def hook(cls: Any, /, **kwargs: Any) -> None:
        (inherited.__get__(None, cls) if inherited else super(base, cls).__init_subclass__)(**kwargs)
        apply(cls)

    patches.install(base, "__init_subclass__", classmethod(hook), Purpose.SUBCLASSES)
    for cls in set(_descendants(base)):
        apply(cls)


def _descendants(cls: type) -> Iterable[type]:
    children: list[type] = type.__subclasses__(cls)
    for child in children:
        yield child
        yield from _descendants(child)
