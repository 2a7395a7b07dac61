"""The scope of a run: its latency class, deadline, tenant, and the constraints on where its calls may go."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cached_property
from types import FrameType
from typing import Any, Literal, get_args

from stepwise.runtime.errors import StepwiseError
from stepwise.settings.durations import Duration, seconds

Latency = Literal["interactive", "near_real_time", "background"]
Pin = Literal["task", "thread"]
LATENCIES: tuple[Latency, ...] = get_args(Latency)
_NAMES = ("latency", "within", "tenant", "local_only", "regions", "pin", "max_cost")
_PINS: tuple[Pin | None, ...] = (None, "task", "thread")  # from loose to tight


@dataclass(frozen=True)
class Scope:
    latency: Latency = "interactive"
    within_s: float | None = None
    tenant: str | None = None
    local_only: bool = False
    regions: frozenset[str] | None = None  # None allows all
    pin: Pin | None = None
    max_cost: float | None = None  # US dollars for each run
    chosen: bool = field(default=False, compare=False)  # whether anyone named the latency
    step_patterns: frozenset[str] = frozenset()  # the routes' `steps` that match this step, or one that it is inside

    @cached_property
    def confined(self) -> bool:
        """Whether `local_only` or `regions` rules out some servers."""
        return self.local_only or self.regions is not None

    @cached_property
    def restricted(self) -> bool:
        """Whether some calls may be refused, so that each must be seen, in every mode and on every thread."""
        return self.local_only or self.regions is not None or self.max_cost is not None

    def allows(self, *, local: bool, region: str | None) -> bool:
        """Whether a call may go to this server. A local one with no region passes, as the data is already there."""
        within = self.regions is None or region in self.regions or (local and region is None)
        return within and (local or not self.local_only)

    def refusal(self, problem: str) -> str:
        """The error message for a call that the constraints forbid."""
        bounds = {"is local_only": "`local = true`"} if self.local_only else {}
        if self.regions is not None:
            bounds[f"has regions = {sorted(self.regions)}"] = "a `region` among those"
        return (
            f"This run {' and '.join(bounds)}, and {problem}. "
            f"In stepwise.toml, route the model to an endpoint that has {' and '.join(bounds.values())}."
        )

    @property
    def restrictions(self) -> dict[str, Any]:
        """The fields that no inner scope may lift, in the form that `narrowed` takes."""
        kept = {"tenant": self.tenant, "local_only": self.local_only, "regions": self.regions, "pin": self.pin}
        return kept if self.max_cost is None else kept | {"max_cost": self.max_cost}

    def narrowed(self, given: Any, *, trusted: bool) -> Scope:
        """This scope with `given` applied. A request's config is not trusted: it can only tighten."""
        latency, within, tenant, local_only, regions, pin, max_cost = _checked(given)
        if regions is not None:
            regions = frozenset(regions) if self.regions is None else self.regions & set(regions)
        inherited_s = self.within_s if latency in (None, self.latency) or not self.chosen else None
        return Scope(
            latency or self.latency,
            inherited_s if within is None else within.seconds if isinstance(within, Duration) else seconds(within),
            (tenant or self.tenant) if trusted else (self.tenant or tenant),
            self.local_only or bool(local_only),
            self.regions if regions is None else regions,
            max(self.pin, pin, key=_PINS.index),
            min((float(cap) for cap in (self.max_cost, max_cost) if cap is not None), default=None),
            self.chosen or latency is not None,
            self.step_patterns,
        )

    def with_restrictions_of(self, other: Scope) -> Scope:
        """This scope, or a tighter one if `other` restricts anything that it does not."""
        tighter = self.narrowed(other.restrictions, trusted=False)
        return self if tighter == self else tighter

    def inside(self, outer: Scope) -> Scope:
        """This scope as entered inside a step whose scope is `outer`.

        `outer`'s constraints and routes hold. So does its latency class, unless this scope names one.
        """
        scope = self.narrowed(outer.restrictions, trusted=False).in_steps(outer.step_patterns)
        return scope if scope.chosen else replace(scope, latency=outer.latency, within_s=outer.within_s)

    def in_steps(self, patterns: Collection[str]) -> Scope:
        """This scope, in a step that these patterns of routes match."""
        return replace(self, step_patterns=self.step_patterns.union(patterns)) if patterns else self

    def under(self, defaults: Mapping[str, Any]) -> Scope:
        """This scope with the constraints in `defaults`, and with their class and deadline where it has none."""
        if not defaults:
            return self
        scope = self.narrowed(defaults, trusted=False)
        if self.chosen and scope.latency != self.latency:
            return replace(scope, latency=self.latency, within_s=self.within_s)
        return scope if self.within_s is None else replace(scope, within_s=self.within_s)


def _checked(given: Any) -> list[Any]:
    if not isinstance(given, Mapping):
        raise StepwiseError(f"configurable['stepwise'] must be a dict with any of: {', '.join(_NAMES)}.")
    if unknown := [name for name in given if name not in _NAMES]:
        raise StepwiseError(f"A scope has no {unknown[0]!r}. It takes: {', '.join(_NAMES)}.")
    values = latency, _, tenant, local_only, regions, pin, max_cost = [given.get(name) for name in _NAMES]
    if latency not in (None, *LATENCIES):
        raise StepwiseError(f"latency={latency!r} is not one of: {', '.join(LATENCIES)}.")
    if not isinstance(tenant, str | None) or not isinstance(local_only, bool | None):
        raise StepwiseError("A scope's tenant must be a string, and its local_only True or False.")
    listed = isinstance(regions, list | tuple | set | frozenset) and all(isinstance(name, str) for name in regions)
    if not (regions is None or listed):
        raise StepwiseError(f"regions={regions!r} is not a list of names, such as ['eu'].")
    if pin not in _PINS:
        raise StepwiseError(f"pin={pin!r} is not 'task' or 'thread'.")
    is_number = isinstance(max_cost, int | float) and not isinstance(max_cost, bool)
    if max_cost is not None and not (is_number and 0 <= max_cost < sys.float_info.max):
        raise StepwiseError(f"max_cost={max_cost!r} is not an amount of US dollars, such as 0.50.")
    return values


UNSET = Scope()
unenforceable: str | None = None  # set to the reason if this process cannot follow runs, and so cannot confine them
current: ContextVar[Scope] = ContextVar("stepwise_scope", default=UNSET)
# The `scope` blocks that are open in this context, outermost first, each with the scope in force before it.
_open: ContextVar[tuple[tuple[Scope, Scope], ...]] = ContextVar("stepwise_open_scopes", default=())
# The blocks that are open in generators. A server may run each part of one in a new context, which forgets `current`.
_in_generators: dict[FrameType, list[Scope]] = {}
_GENERATOR = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR


def in_force() -> Scope:
    """The scope of the calling code."""
    found, frame = current.get(), sys._getframe(1) if _in_generators else None
    while frame and not (scopes := _in_generators.get(frame)):
        frame = frame.f_back
    if frame is None or not scopes:
        return found
    # A scope entered inside the generator's block stands. Any other here is its caller's, or another generator's.
    opened = [entered for entered, _ in _open.get()]
    inner = any(each is scopes[-1] for each in opened) and not any(
        other is found for owner, others in list(_in_generators.items()) if owner is not frame for other in others
    )
    return found if inner else scopes[-1].with_restrictions_of(found)


def check_enforceable(scope: Scope) -> None:
    if unenforceable and scope.restricted:
        raise StepwiseError(unenforceable)


@contextmanager
def scope(
    *,
    latency: Latency | None = None,
    within: str | None = None,
    tenant: str | None = None,
    local_only: bool | None = None,
    regions: Collection[str] | None = None,
    pin: Pin | None = None,
    max_cost: float | None = None,
) -> Iterator[None]:
    """Apply to the wrapped runs and a step's calls in the block. An inner scope cannot lift a constraint."""
    given = dict(zip(_NAMES, (latency, within, tenant, local_only, regions, pin, max_cost), strict=True))
    entered, generator = in_force().narrowed(given, trusted=True), _generator_that_enters(sys._getframe(1))
    check_enforceable(entered)
    _open.set((*_open.get(), (entered, current.get())))
    current.set(entered)
    if generator:
        _in_generators.setdefault(generator, []).append(entered)
    try:
        yield
    finally:
        if generator:
            _in_generators[generator].pop()
            if not _in_generators[generator]:
                del _in_generators[generator]
        _leave(entered)


def _generator_that_enters(frame: FrameType | None) -> FrameType | None:
    """The generator frame that holds the `with` statement, or None. `@contextmanager` frames are skipped."""
    while frame and "contextlib" in (
        frame.f_globals.get("__name__"),
        frame.f_back and frame.f_back.f_globals.get("__name__"),
    ):
        frame = frame.f_back
    return frame if frame and frame.f_code.co_flags & _GENERATOR else None


def _leave(entered: Scope) -> None:
    """Close a `scope` block. A generator's may end in another context, or before a block that began later."""
    blocks = list(_open.get())
    for index, (scope, before) in enumerate(blocks):
        if scope is entered:
            if blocks[index + 1 :]:
                blocks[index + 1] = blocks[index + 1][0], before
            else:
                current.set(before)
            _open.set((*blocks[:index], *blocks[index + 1 :]))
            return
