"""Who a run is for, and how long it may take."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

from stepwise.errors import StepwiseError

Latency = Literal["interactive", "near_real_time", "background"]
DURATION = r"\s*(\d+(?:\.\d+)?)\s*(ms|s|m|h|d)\s*"
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}


@dataclass(frozen=True)
class Scope:
    latency: Latency = "interactive"
    within_s: float | None = None
    tenant: str | None = None
    local_only: bool = False

    def narrowed(self, given: Any, *, trusted: bool) -> Scope:
        """This scope with `given` applied. A request's config is not trusted: it can only tighten."""
        names = ("latency", "within", "tenant", "local_only")
        if not isinstance(given, Mapping):
            raise StepwiseError(f"configurable['stepwise'] must be a dict with any of: {', '.join(names)}.")
        if unknown := [name for name in given if name not in names]:
            raise StepwiseError(f"A scope has no {unknown[0]!r}. It takes: {', '.join(names)}.")
        latency, within, tenant, local_only = map(given.get, names)
        if latency not in (None, *get_args(Latency)):
            raise StepwiseError(f"latency={latency!r} is not one of: {', '.join(get_args(Latency))}.")
        if not isinstance(tenant, str | None) or not isinstance(local_only, bool | None):
            raise StepwiseError("A scope's tenant must be a string, and its local_only True or False.")
        return replace(
            self,
            latency=latency or self.latency,
            within_s=self.within_s if within is None else seconds(within),
            tenant=(tenant or self.tenant) if trusted else (self.tenant or tenant),
            local_only=self.local_only or bool(local_only),
        )


current: ContextVar[Scope] = ContextVar("stepwise_scope", default=Scope())  # noqa: B039 (it is frozen)


def seconds(duration: Any) -> float:
    """The seconds in a duration such as "200ms" or "6h"."""
    found = re.fullmatch(DURATION, str(duration))
    if not found:
        raise StepwiseError(f"{duration!r} is not a duration. Write a number and ms, s, m, h or d, as in '6h'.")
    return float(found[1]) * _SECONDS[found[2]]


@contextmanager
def scope(
    *,
    latency: Latency | None = None,
    within: str | None = None,
    tenant: str | None = None,
    local_only: bool | None = None,
) -> Iterator[None]:
    """Apply to every wrapped run that starts inside the block. An inner scope cannot lift `local_only`."""
    given = {"latency": latency, "within": within, "tenant": tenant, "local_only": local_only}
    token = current.set(current.get().narrowed(given, trusted=True))
    try:
        yield
    finally:
        current.reset(token)
