"""Which of the predicted calls to start now.

A call goes early only if the real run has something to wait for first. Where room is short, the
call with the longest chain behind it goes first, and room is kept for what the real run will ask.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

from langchain_core.runnables.config import var_child_runnable_config

from stepwise.calls import hosts
from stepwise.calls.context import CallContext, StepView
from stepwise.calls.execute import start_early
from stepwise.calls.gateway import Gateway
from stepwise.calls.spec import Effect
from stepwise.calls.table import Entry
from stepwise.libraries import mocks, patching
from stepwise.lookahead import guess_budget, safety
from stepwise.lookahead.prefix_warmup import PrefixWarmup
from stepwise.lookahead.simulate.ahead import chain_lengths
from stepwise.lookahead.simulate.prediction import Prediction
from stepwise.run.detached import Detached
from stepwise.runtime.sync_async import ASYNC, SYNC
from stepwise.scout.findings import Obstacle, PredictedCall
from stepwise.settings.scopes import Scope
from stepwise.trace.decisions import ahead

if TYPE_CHECKING:
    from stepwise.run.state import Run

AMPLE_ROOM = 16
POOLED_ROOM = 2000  # for each host. A sync call holds a thread while it waits.


class Launcher:
    """Starts one run's early calls, whoever predicted them.

    A pass or a plan's follower calls `launch`, never both at once. Any thread may call `propose`.
    """

    def __init__(self, run: Run) -> None:
        self.run, self.table, self.settings = run, run.table, run.settings
        self.halted = False  # the governor has shed the run's look-ahead
        self.promising = False  # some call could have gone early
        self.objections: dict[Hashable, Obstacle] = {}  # by call, the last safety rule that held it back
        self.guesses = guess_budget.GuessBudget(run.settings)
        self.warming = PrefixWarmup(run)
        self._runs_gateway = run.gateway_for(run.settings)

    def launch(self, prediction: Prediction, is_current: Callable[[], bool]) -> bool:
        """Start what may start. While a pass goes on, that is only what needs no choosing among calls.

        `is_current` is asked under the table's lock before each call starts. Returns False if it said no.
        """
        ready = [call for call in prediction.unstarted() if self._wanted(call, prediction) and self._safe(call)]
        self.promising |= bool(ready)
        if not (prediction.partial or prediction.guessing or prediction.previewing):
            self.promising |= self.warming.start(prediction.calls, limited=bool(prediction.limit))
        if self.settings.mode != "on" or self.halted or not ready or self._mocked:
            return True
        if prediction.limit or any(
            self._room(call) < (AMPLE_ROOM if prediction.partial else len(ready)) for call in ready
        ):
            if prediction.partial:
                return True
            lengths = chain_lengths({call.uid: call.needs for call in prediction.calls})
            ready.sort(key=lambda call: -lengths[call.uid])
        budget = prediction.guesses or (self.guesses if prediction.guessing else None)
        for call in ready:
            if (full := self._room(call) <= 0) and hosts.host(call.request.host).narrowed():
                self.run.recorder.decide(ahead.HOST_NARROWED.at(call.step, call.site))
            if full or not self._within_limits(call, prediction):
                continue
            if budget and (reason := budget.refuses(call)):
                self.run.recorder.decide(reason.at(call.step, call.site))
            elif not self._start(call, is_current, guessed=bool(budget), budget=budget):
                return False
        return True

    def propose(self, call: PredictedCall, *, guessed: bool = False, budgeted: bool = False) -> Entry | None:
        """Start one call of a predictor other than the scout, if it may start now, and return its entry.

        A `guessed` call is traced as a guess. A `budgeted` one counts against the budget that `speculate` has.
        """
        limit = self.run.root.max_concurrency
        if self.halted or self.settings.mode != "on" or not (call.settings.call_ahead and self._can_go(call)):
            return None
        if objection := safety.objection(call, self.run, self._gateway(call)):
            self.run.recorder.decide(objection.message.at(call.step, call.site))
        elif budgeted and (reason := self.guesses.refuses(call)):
            self.run.recorder.decide(reason.at(call.step, call.site))
        elif not self._mocked and self._room(call) > 0 and not (limit and len(self.table.unjoined()) >= limit - 1):
            self._start(call, lambda: not self.halted, guessed=guessed, budget=self.guesses if budgeted else None)
        return call.entry

    @cached_property
    def _mocked(self) -> bool:
        if method := mocks.mocked():
            self.run.recorder.decide(ahead.MOCKED.filled(method=method).at())
        return bool(method)

    def _gateway(self, call: PredictedCall) -> Gateway:
        return self._runs_gateway if call.settings is self.settings else self.run.gateway_for(call.settings)

    def _wanted(self, call: PredictedCall, prediction: Prediction) -> bool:
        request, settings = call.request, call.settings
        if prediction.guesses:
            switch = prediction.guesses.wants(call)
        elif prediction.previewing:
            switch = settings.early_tools and request.invalidated_by != Effect.NONE
        else:
            switch = settings.early_steps if call.is_step else settings.call_ahead
        allowed = settings.speculate or not prediction.guessing or settings.mode == "observe"
        return self._can_go(call) and switch and allowed

    def _can_go(self, call: PredictedCall) -> bool:
        request, settings = call.request, call.settings
        usable = not (request.is_async and self.run.loop is None) and request.key not in self.table.failed
        allowed = settings.mode == self.settings.mode
        deferrable = not self.run.task.attended or call.scope.latency == "interactive"
        gathered = deferrable and self._gathered(call)
        request.pooled = gathered or (deferrable and self._gateway(call).delays(call.scope))
        # `behind` says that the real run has something to wait for first, and so would not send the call now itself.
        # A sync call may be waiting for a thread that another call of its pool holds.
        return usable and allowed and (call.behind or (gathered and not request.is_async))

    def _gathered(self, call: PredictedCall) -> bool:
        request = call.request
        return self._gateway(call).gathers(call.scope, request.kind, request.name, request.host)

    def _safe(self, call: PredictedCall) -> bool:
        if objection := safety.objection(call, self.run, self._gateway(call)):
            self.objections[call.uid] = objection
        return objection is None

    def _room(self, call: PredictedCall) -> int:
        pooled = call.request.pooled
        most = POOLED_ROOM if pooled and self._gathered(call) else call.settings.max_calls_per_host
        return hosts.host(call.request.host, pooled=pooled).room(most)

    def _within_limits(self, call: PredictedCall, prediction: Prediction) -> bool:
        for limit in call.limits:
            # The real run takes these places in order, so only the first few calls may have one.
            waiting = (
                other for other in prediction.calls if limit in other.limits and not (other.entry and other.entry.ended)
            )
            if not any(other is call for other, _ in zip(waiting, range(limit.calls), strict=False)):
                return False
        return not prediction.limit or len(self.table.unjoined()) < prediction.limit - _kept_for_real_run(prediction)

    def _start(
        self,
        call: PredictedCall,
        is_current: Callable[[], bool],
        *,
        guessed: bool,
        budget: guess_budget.WasteLimit | None,
    ) -> bool:
        request, table = call.request, self.table
        assert call.variables is not None
        request.made_in(call.scope)
        try:
            send = request.adapter.sender(request)
        except Exception:  # an argument that cannot be copied
            send = None
        step = cast("StepView", Early(self.run, call, self._gateway(call)))
        metered = patching.metered(ASYNC if request.is_async else SYNC, step, call.scope, request, early=True)
        with table.lock:
            if table.closed or not self.run.root.running or not is_current():
                return False
            call.entry = call.entry or (table.find(request) if request.shared else None)
            if send is None or call.made or call.entry:
                return True
            if metered and not metered.reserve_early():
                self.run.recorder.decide(ahead.OVER_MAX_COST.at(call.step, call.site))
                return True
            entry = call.entry = table.add(request, self.run.recorder.now(), early=True)
            entry.guessed, entry.step, entry.site = guessed, call.step, call.site and str(call.site)
            entry.superstep = call.superstep
        if budget:
            budget.sent(call, entry)
        variables = call.variables.copy()
        config: Any = self.run.root.loop.config | {"callbacks": None}
        variables.run(var_child_runnable_config.set, config)
        start_early(CallContext(step, None), entry, metered.early_sender(send, entry) if metered else send, variables)
        return True

    def close(self, needed: list[Entry]) -> None:
        self.warming.close()
        self.guesses.settle(needed)


class Early:
    """Stands for the step that an early call belongs to, which has not begun."""

    def __init__(self, run: Run, call: PredictedCall, gateway: Gateway) -> None:
        self.run, self.name, self.settings = run, call.step, call.settings
        self.scope, self.has_handlers = call.scope, bool(run.root.handlers)
        self.max_concurrency, self.wants_frames, self.traces_briefly = None, False, False
        self.wants_keys = self.only_timed = False
        self.gateway = gateway

    def scope_now(self) -> Scope:
        return self.scope

    def detached(self) -> Detached:
        return Detached(self.name, self.settings, self.scope, self.run.gateway_for, self.run.task)

    def queued(self, ms: float) -> None:
        """Nothing waits for an early call yet."""


def _kept_for_real_run(prediction: Prediction) -> int:
    """The most calls that the real run may have in flight at once, among those not yet ended."""
    lanes: dict[Hashable, set[Hashable]] = {}
    for call in prediction.calls:
        if not (call.entry and call.entry.ended) and (call.made or not call.entry):
            lanes.setdefault(call.superstep, set()).add(call.uid if call.concurrent else call.uid[0])
    return max(map(len, lanes.values()), default=1)
