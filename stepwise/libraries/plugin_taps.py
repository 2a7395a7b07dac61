"""Taps that a plugin describes. One function says what a call does, and both the real run and the scout ask it."""

from __future__ import annotations

import inspect
import sys
import types
from collections.abc import Callable, Hashable
from contextlib import suppress
from contextvars import Context
from functools import partial
from typing import Any

from stepwise.calls.context import CallContext
from stepwise.calls.declared import declaration, private
from stepwise.calls.destinations import SECRET_NAME, Destination
from stepwise.calls.keys import REDUCERS, Identity, Unkeyable, exact_key
from stepwise.calls.spec import CallAdapter, CallSpec, Effect
from stepwise.libraries import clients, patching
from stepwise.plugins.hooks import Call
from stepwise.runtime import patches
from stepwise.runtime.patches import Purpose
from stepwise.runtime.urls import host_of, server_of
from stepwise.scout import rules
from stepwise.scout.concrete import attributes_of
from stepwise.scout.evaluator import Evaluator
from stepwise.scout.values import Awaitable, Needs, NotUnderstood, Pending, Unknown
from stepwise.settings.scopes import Scope
from stepwise.trace.decisions import scout as reasons
from stepwise.trace.model import Kind, Span

Describe = Callable[[dict[str, Any]], Call | None]
_MODELS = ("model", "embedding")

REDUCERS["numpy.ndarray"] = lambda array: (array.dtype.str, array.tolist())


def tap(owner: type | types.ModuleType, name: str, describe: Describe) -> None:
    """Tap a class's method or a module's function, sync or async.

    `describe` gets the arguments by name, with `...` for any that the scout does not know yet. It gives a `Call`, or
    None to leave the call alone. It runs often and on any thread, so it must be quick and change nothing. The scout
    calls it with the context variables that the step will have.
    """
    original = inspect.getattr_static(owner, name)
    if type(original) is not types.FunctionType:
        raise LookupError(f"{owner.__name__}.{name} is not a plain function or method")
    described = _PluginTap(original, describe, is_method=isinstance(owner, type))
    tapped = patching.tapped(original, described.handling, described.predict, described.access)
    patches.install(owner, name, tapped, Purpose.CALLS)
    if not described.is_method:  # the app may have imported the function by name
        for module in list(sys.modules.values()):
            for alias, value in list((attributes_of(module) or {}).items()):
                if value is original:
                    patches.install(module, alias, tapped, Purpose.CALLS)


def patch(owner: type | types.ModuleType, name: str, replacement: Any) -> None:
    """Replace an attribute where `tap` does not fit. Unlike `setattr`, it is listed by `stepwise doctor`."""
    patches.install(owner, name, replacement, Purpose.CALLS)


def _resource(call: Call) -> Hashable:
    """Its server, or else the library, as in the name `Qdrant.upsert`."""
    return server_of(call.url) if call.url else ("store", call.name.partition(".")[0])


def _secrets(key: Any, depth: int = 3) -> list[Any]:
    """The parts of a call's key that are named like credentials or addresses."""
    if not depth or not isinstance(key, dict | list | tuple):
        return []
    pairs = key.items() if isinstance(key, dict) else [("", part) for part in key]
    found: list[Any] = []
    for name, part in pairs:
        named = isinstance(name, str) and (SECRET_NAME.search(name) or name.endswith(("base", "url", "headers")))
        found += [(name, part)] if named else _secrets(part, depth - 1)
    return found


class _PluginCall(CallAdapter):
    """One call of a function that a plugin has tapped, as the plugin describes it."""

    def __init__(self, call: Call, original: Any, scope: Scope, args: Any, kwargs: dict[str, Any]) -> None:
        self.call, self.original, self.scope, self.args, self.kwargs = call, original, scope, args, kwargs

    def spec(self, key: bytes | None, kind: Kind | None = None, **known: Any) -> CallSpec:
        """`known` are the fields that depend on who is asking."""
        call, reads = self.call, self.call.kind not in _MODELS
        host, destinations = call.url and host_of(call.url), None
        with suppress(Unkeyable):
            sender = call.url, [Identity(each) for each in call.holds], _secrets(call.key)
            destinations = (Destination.of(host, *sender, model=None if reads else call.name),)
        return CallSpec(
            kind or call.kind,
            call.name,
            self,
            key=key,
            host=host,
            destinations=destinations,
            invalidated_by=Effect.NONE if not reads else Effect.WORLD if call.url else Effect.MEMORY,
            resources=(_resource(call),) if reads else (),
            shared=call.kind != "model",
            **known,
        )

    def key(self) -> bytes | None:
        call = self.call
        # A confined run must check every request, and beneath a keyed call only those of the user's code are seen.
        if call.key is None or (call.code is None and self.scope.confined):
            return None
        identities = [Identity(each) for each in (self.original, call.code, *call.holds)]
        return exact_key(identities, call.key, self.scope.tenant)

    def can_share(self, answer: Any) -> bool:
        return self.call.keep is None or self.call.keep(answer)

    def asked(self) -> tuple[Any, dict[str, Any]]:
        return (self.args, self.kwargs), self.kwargs

    def measure(self, span: Span, answer: Any) -> None:
        if self.call.measure:
            self.call.measure(span, answer)

    def content(self, answer: Any) -> dict[str, Any]:
        return {"output": None if self.call.kind == "embedding" else repr(answer)}


class _PredictedPluginCall(_PluginCall):
    """`variables` are the step's context variables, in which a library may keep headers."""

    def __init__(
        self, call: Call, tap: _PluginTap, scope: Scope, args: list[Any], kwargs: dict[str, Any], variables: Context
    ) -> None:
        super().__init__(call, tap.original, scope, args, kwargs)
        self.tap, self.variables = tap, variables

    def sender(self, spec: CallSpec) -> Callable[[], Any] | None:
        bound = self.tap.is_method
        args = [*self.args[:bound], *map(private, self.args[bound:])]
        kwargs = {name: private(value) for name, value in self.kwargs.items()}
        again = self.variables.copy().run(self.tap.call, args, kwargs)
        key = again and again.effect == "none" and _PluginCall(again, self.original, self.scope, args, kwargs).key()
        unchanged = key == spec.key
        return partial(self.original, *args, **kwargs) if unchanged else None


class _PluginTap:
    """A function that a plugin has tapped. It plans the real run's calls of it, and predicts the scout's."""

    def __init__(self, original: Any, describe: Describe, *, is_method: bool) -> None:
        self.original, self.describe, self.is_method = original, describe, is_method
        self.signature = inspect.signature(original)
        self.may_be_a_store = True
        parameters = self.signature.parameters.values()
        self.rest = next((each.name for each in parameters if each.kind is each.VAR_KEYWORD), "")

    def call(self, args: Any, kwargs: dict[str, Any]) -> Call | None:
        try:
            given = self.signature.bind(*args, **kwargs).arguments
        except TypeError:  # the function itself will say so
            return None
        rest = given.pop(self.rest, {})
        return self.describe(rest | given)

    def access(self, args: Any, kwargs: dict[str, Any]) -> tuple[Hashable, bool] | None:
        call = self.call(args, kwargs) if self.may_be_a_store else None
        self.may_be_a_store &= call is None or call.kind not in _MODELS
        return (_resource(call), call.effect == "write") if call and self.may_be_a_store else None

    def handling(
        self, here: CallContext, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> patching.Handling | None:
        call = self.call(args, kwargs)
        if call is None:
            return None
        adapter, step = _PluginCall(call, original, here.scope, args, kwargs), here.step
        key = adapter.key()
        if call.kind in _MODELS:
            if here.meter and not here.within and not (key and call.effect == "none"):
                return None  # a layer above is timing it already, and the table has no part in it
            clients.check_allowed(here, call.url and host_of(call.url), call.name)
        if call.code is not None:
            declared = declaration(step.settings, call.code, call.name)
            key = key if declared == "read_only" else None
            return patching.Handling(
                adapter.spec(key, transparent=True),
                writes=not declared,
                owner=None,
                ignore_effects=here.ignore_effects or bool(declared and not key),
                read_only=here.read_only or declared == "read_only",
            )
        if call.effect == "none":
            return patching.Handling(adapter.spec(key), ignore_effects=here.ignore_effects or not key, repeatable=True)
        writes_to_a_store = call.effect == "write" and call.kind == "retrieval"
        if writes_to_a_store and (cache := step.gateway.read_cache("retrieval", here.scope)):
            cache.outdate()
        return patching.Handling(adapter.spec(None, "tool" if writes_to_a_store else None), writes=True)

    def predict(self, r: Evaluator, original: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if self.is_method and args:
            fields = id(attributes_of(args[0]))
            if type(args[0]) is Unknown or fields in r.heap.born or fields in r.heap.overlay:
                raise NotUnderstood("a client that is not known yet")
        if r.variables().copy().run(self.call, *self._known(r, args, kwargs)[:2]) is None:
            return rules.EVALUATE_SOURCE
        read = partial(self._read, r, args, kwargs)
        return Awaitable(read) if inspect.iscoroutinefunction(original) else read()

    def _known(self, r: Evaluator, args: list[Any], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any], Any]:
        """The real arguments, and the answers that the others wait for; None if all are known."""
        waits: list[Needs] = []

        def real(value: Any) -> Any:
            try:
                return r.real(value, carry=True)
            except Pending as pending:
                waits.append(pending.needs)
                return ...

        own = [*args[: self.is_method], *map(real, args[self.is_method :])]
        named = {name: real(value) for name, value in kwargs.items()}
        return own, named, frozenset().union(*waits) if waits else None

    def _read(self, r: Evaluator, given: list[Any], named: dict[str, Any]) -> Any:
        args, kwargs, needs = self._known(r, given, named)
        variables, scope = r.variables(), r.context.scope  # a library may keep headers in a context variable
        call = variables.copy().run(self.call, args, kwargs)
        if call is None or call.code is not None or call.effect == "unknown":
            return r.effect(reasons.MAY_RUN_CODE.filled(function=self.original.__qualname__))
        if call.effect == "write":
            return r.effect(reasons.HAS_EFFECT.filled(name=call.name))
        adapter = _PredictedPluginCall(call, self, scope, args, kwargs, variables)
        key, declined = adapter.key() if needs is None else None, None
        if needs is None and key is None:
            declined = reasons.ONLY_TIMED.filled(name=call.name)
        request = adapter.spec(key, declined=declined, is_async=inspect.iscoroutinefunction(self.original))
        return r.predict(request, needs or frozenset(), partial(Unknown, None))
