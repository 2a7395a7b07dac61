"""Caches what a step or a node's tools may do on any state, for as long as all else that they use is the same."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

from stepwise.libraries import runnables
from stepwise.lookahead.simulate.evaluator import RunEvaluator
from stepwise.scout.footprints import EVERYTHING, Footprint
from stepwise.scout.guards import Guards
from stepwise.scout.heap import same
from stepwise.scout.values import MISSING, Unknown

T = TypeVar("T")


class _CachedSurvey(Generic[T]):
    """A cached survey and what it assumed. Runs on any thread share it, and it never changes."""

    def __init__(self, r: RunEvaluator, result: T, footprint: Footprint) -> None:
        self.result, self.guards = result, Guards(r.heap, footprint)
        self.run = _run_of(r) if footprint.outside else None
        configurable = id(runnables.config_of(r)["configurable"])
        self.keys = [key for at, key in footprint.reads if at == configurable]
        self.surroundings = self._surroundings(r)

    def _surroundings(self, r: RunEvaluator) -> Any:
        """What each run has its own objects for."""
        config, runtime = runnables.config_of(r), r.context.runtime
        given = r.heap.read(config["configurable"], MISSING)
        used = (
            given if EVERYTHING in self.keys or type(given) is Unknown else [given.get(k, MISSING) for k in self.keys]
        )
        return used, sorted(config["metadata"]), [getattr(runtime, name, None) for name in ("context", "store")]

    def holds(self, r: RunEvaluator) -> bool:
        return (
            self.run in (None, _run_of(r))
            and same(self.surroundings, self._surroundings(r))
            and self.guards.hold(r.heap)
        )


def _run_of(r: RunEvaluator) -> str:
    return r.tracker.run.recorder.trace.id


_known: weakref.WeakKeyDictionary[Any, dict[Hashable, _CachedSurvey[Any]]] = weakref.WeakKeyDictionary()


def surveyed(r: RunEvaluator, node: Any, key: Hashable, survey: Callable[[], T]) -> T:
    """The cached result of `survey`, which must leave the heap as it found it."""
    found: dict[Hashable, _CachedSurvey[T]] = (_known if r.surveys is None else r.surveys).setdefault(node, {})
    if (known := found.get(key)) is None or not known.holds(r):
        config = runnables.config_of(r)
        config = config | {"metadata": dict.fromkeys(config["metadata"], Unknown())}  # it differs from run to run
        with r.once(), r.using(context=r.context._replace(config=config)), r.heap.tracking() as footprint:
            result = survey()
        known = found[key] = _CachedSurvey(r, result, footprint)
    result = known.result
    return result
