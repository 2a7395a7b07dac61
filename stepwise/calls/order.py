"""The order in which the plain run would make a run's calls.

A provider bills a prompt by what it has cached, so the bill depends on which call arrives first. The scout publishes
the order here, and the gateway reads it to keep an early call behind those whose prefix it would have found cached.
"""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Protocol
from weakref import WeakKeyDictionary

from stepwise.calls.handle import RunHandle
from stepwise.calls.spec import CallSpec
from stepwise.calls.table import Entry


class OrderedCall(Protocol):
    request: CallSpec
    step: str
    entry: Entry | None  # None until the call has been started


class CallOrder:
    """Written by the scout's thread, and read by those of the calls."""

    def __init__(self) -> None:
        self._calls: Sequence[OrderedCall] = ()
        self.limited = False  # the run has a `max_concurrency`, so a call that waits keeps another from starting

    @property
    def changed(self) -> Future[None]:
        """Done at the next `publish`. It is made on demand, since nobody waits in most runs."""
        changed: Future[None] = vars(self).get("_changed") or vars(self).setdefault("_changed", Future())
        return changed

    def publish(self, calls: Sequence[OrderedCall], *, limited: bool = False) -> None:
        self._calls, self.limited = calls, limited
        if changed := vars(self).pop("_changed", None):
            changed.set_result(None)

    def before(self, entry: Entry) -> list[OrderedCall] | None:
        """The calls to the same model that come before an early call, or None if that is not known yet."""
        ours = entry.request
        earlier: list[OrderedCall] = []
        for call in self._calls:
            theirs = call.request
            if call.entry is entry:
                return earlier
            # An early tool or step may call any model.
            if theirs.kind == "model" and (
                ours.kind != "model" or (theirs.host, theirs.name) == (ours.host, ours.name)
            ):
                earlier.append(call)
        return [] if entry.guessed else None  # guesses have no certain order


_orders: WeakKeyDictionary[RunHandle, CallOrder] = WeakKeyDictionary()


def order_of(task: RunHandle) -> CallOrder:
    return _orders.get(task) or _orders.setdefault(task, CallOrder())
