"""Tells the gateway what is coming, so that prefixes are cached before they are needed.

It is given the order of the calls, and a local server reads the known beginning of each model call that is certain
but waits for an answer.
"""

from __future__ import annotations

from collections.abc import Hashable
from concurrent.futures import Future
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING

from stepwise.calls.order import order_of
from stepwise.scout.findings import PredictedCall
from stepwise.trace.decisions import ahead
from stepwise.trace.served import Served

if TYPE_CHECKING:
    from stepwise.run.state import Run

MOST_IN_A_RUN = 32
_HAS_PREFIX = attrgetter("request.has_prefix")


class PrefixWarmup:
    def __init__(self, run: Run) -> None:
        self.run, self._order = run, order_of(run.task)
        self._started: dict[Hashable, Future[Served | None] | None] = {}

    def start(self, calls: list[PredictedCall], *, limited: bool) -> bool:
        """Takes all the calls of a finished pass, in the plain run's order. Returns whether any was warmed."""
        self._order.publish(calls, limited=limited)
        if self.run.table.closed:
            self._order.publish(())
        due = [call for call in filter(_HAS_PREFIX, calls) if call.behind and not (call.held or call.made)]
        for call in due:
            if call.uid not in self._started and len(self._started) < MOST_IN_A_RUN and not self.run.table.closed:
                request = call.request.adapter.known_prefix()
                gateway = self.run.gateway_for(call.settings)
                future = self._started[call.uid] = gateway.warm(request, call.scope) if request else None
                if future:
                    future.add_done_callback(partial(self._ended, call))
        return any(self._started.values())

    def close(self) -> None:
        self._order.publish(())  # the calls refer to the run, which would never be freed
        for future in filter(None, list(self._started.values())):
            future.cancel()

    def _ended(self, call: PredictedCall, future: Future[Served | None]) -> None:
        if future.cancelled():
            return
        if isinstance(error := future.exception(), Exception):
            self.run.fault(error)
        elif served := future.result():
            self.run.recorder.trace.warmed_tokens += served.evaluated_tokens or 0
            self.run.recorder.decide(ahead.WARMED.at(call.step, call.site))
