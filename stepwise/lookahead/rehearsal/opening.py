"""Keeps the first superstep of a run, from which it can be rehearsed once it has finished."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from stepwise.lookahead.rehearsal.allowance import ALLOWANCE
from stepwise.lookahead.rehearsal.rehearse import rehearse
from stepwise.lookahead.simulate.walk import Superstep
from stepwise.run.channels import state_keys
from stepwise.trace import store

if TYPE_CHECKING:
    from stepwise.run.state import ActualCall, Invocation, Run


class Opening:
    """The first superstep of a run that may be rehearsed. The thread of the run's loop owns it."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._start: Superstep | None = None

    def note(self, invocation: Invocation) -> None:
        if self._start is None and invocation is self._run.root and invocation.settings.store_traces:
            self._start = Superstep.of(invocation, state_keys(invocation.loop.specs)).before_its_steps()

    def rehearse_later(self, calls: list[ActualCall]) -> None:
        """The run has finished, with the scout awake to its end."""
        run, start, requests = self._run, self._start, {call.span.id: call.request for call in calls}

        if start and not run.faults and ALLOWANCE.reserve():
            store.rehearser.submit(partial(rehearse, run, start, requests))
