"""The scheduler of a run whose graph is a `StockLoop`. The scout evaluates only the steps that run other tools."""

from __future__ import annotations

import copy
import time
from collections.abc import Hashable, Iterable
from typing import Any, cast

from stepwise.calls.context import CallContext
from stepwise.calls.spec import CallSpec, Effect
from stepwise.calls.table import Entry
from stepwise.libraries import copies
from stepwise.libraries.chat_models import ChatCall
from stepwise.lookahead.launcher import Launcher
from stepwise.lookahead.proposals import proposal
from stepwise.lookahead.record import GraphRecord
from stepwise.lookahead.simulate.prediction import Prediction
from stepwise.lookahead.turns.guessed_pass import GuessedPass, Turn
from stepwise.lookahead.turns.scheduler import TurnScheduler
from stepwise.lookahead.turns.stock import TOOLS, StockLoop, calls_in
from stepwise.run.state import ActualCall, Expectation, Invocation, Run, Step
from stepwise.runtime.sync_async import Pause
from stepwise.scout.findings import PredictedCall, StepAnalysis
from stepwise.trace.outline import CHARS_PER_TOKEN

LAST_SUPERSTEPS = 4  # before the recursion limit, where the loop may stop or answer for the model
LONGEST_BUILD_S = 0.04  # of a request, which may also leave by a way that no tap sees
WRITING_S = 0.001  # from the tap to the socket


def scheduler_for(run: Run, record: GraphRecord, calls: list[ActualCall], launcher: Launcher) -> TurnScheduler:
    loop = StockLoop.of(run.root) if run.settings.mode == "on" and run.lookahead_is_optional else None
    if loop and run.settings.learns(loop.model_step):
        return StockScheduler(run, record, calls, launcher, loop)
    return TurnScheduler(run, record, calls, launcher)


class StockScheduler(TurnScheduler):
    """The real run's threads add to `_known`, the steps that need no evaluation, and set `_building`.

    Passes add to `_free`.
    """

    def __init__(
        self, run: Run, record: GraphRecord, calls: list[ActualCall], launcher: Launcher, loop: StockLoop
    ) -> None:
        super().__init__(run, record, calls, launcher)
        self._loop = loop
        self._known: set[Step] = set()
        self._free: dict[Hashable, bool] = {}  # by a tool and the names of its arguments; see `StockLoop.is_free`
        self._building: Entry | None = None  # the real model call, until a pass has waited for it to be sent
        self.tracker.tail = frozenset({loop.model_step})

    @property
    def leaves_gaps(self) -> bool:
        return self.tracker.record.busy_tools

    def close(self, **outcome: bool) -> None:
        super().close(**outcome | {"may_plan": False})
        self.tracker.forget_steps()
        self._known.clear()

    # What the real run reports

    def superstep_began(self, invocation: Invocation) -> Pause | None:
        steps = list(invocation.steps.values())
        if not (self.awake and steps and invocation is self.run.root):
            return super().superstep_began(invocation)
        self.predictions = []
        if all(step.name == self._loop.model_step or self._only_reads(step) for step in steps):
            for step in steps:
                self.tracker.of(step).analysis = [StepAnalysis()]
            self._known.update(steps)
            return None
        if all(self._only_writes(step) or self._only_reads(step) for step in steps):
            return None  # with no analysis they count as writes
        return self.check_running_steps(invocation, steps[0]) if steps[0].name == TOOLS else None

    def _only_writes(self, step: Step) -> bool:
        return self._latest is not None and _tool_of(step) in self._latest.agent.writers and not step.calls

    def _only_reads(self, step: Step) -> bool:
        calls = calls_in(step.task.input) if step.name == TOOLS else []
        return bool(calls) and all(self._free.get(_form_of(call)) for call in calls)

    def expect(self, call: ActualCall) -> Expectation:
        return super().expect(call)._replace(predicted=True) if call.step in self._known else super().expect(call)

    def effects(self, of: Step | Invocation, *, in_all: bool = False) -> Effect:
        """A model that holds code of the app's, such as an HTTP hook, has no key and bypasses the call table."""
        if isinstance(of, Step) and of in self._known and not of.calls:
            return Effect.WORLD
        return super().effects(of, in_all=in_all)

    def _tell_the_scout(self, call: ActualCall, context: CallContext) -> Pause | None:
        if call.step not in self._known:
            return super()._tell_the_scout(call, context)
        self.tracker.busy = True
        self._building = call.entry if call.own and call.request.kind == "model" else None
        self._real_run_waits.set()
        return None

    def _declared_tools(self, invocation: Invocation) -> Iterable[str]:
        return self._loop.reads if invocation is self.run.root else super()._declared_tools(invocation)

    def step_ended(self, step: Step, effect: Effect) -> None:
        self.tracker.record.busy_tools |= bool(step.children) or sum(not call.nested for call in step.calls) > 1
        lone_write = effect == Effect.WORLD and not (step.calls or step.children or step.failed)
        if lone_write and self._latest and self.tracker.of(step).analysis and (tool := _tool_of(step)):
            self._latest.agent.writers.add(tool)
        super().step_ended(step, effect)

    # In place of passes

    def _look_ahead(self) -> bool:
        steps = list(self.run.root.steps.values())
        if self._previews == self._previewed and all(step in self._known or self._only_writes(step) for step in steps):
            self._pass_due = False
        return super()._look_ahead()

    def _guess(self) -> None:
        """Then judge the other tools that the model may call, so that their steps need no evaluation either."""
        building, self._building = self._building, None
        if building and building.request.sent_in_order:
            self.run.table.send_order.wait(self, superstep=0)
            self.run.table.send_order.give_way(self)
        elif building:
            _let_it_be_sent(building)
        super()._guess()
        for turn in list(self._turns.values()):
            for name, arguments in turn.budget.agent.guesser.forms() if turn.real and not turn.entry.ended else ():
                if not self._guesses_due:
                    self._is_free({"name": name, "args": arguments})

    def _is_the_loops(self, turn: Turn) -> bool:
        """A tool may run another agent, with the same tools but middleware, gates or a tenant of its own."""
        return turn.step.invocation is self._loop.invocation and turn.step.name == self._loop.model_step

    def _preview(self, turn: Turn, calls: list[dict[str, Any]]) -> bool:
        if not self._is_the_loops(turn):
            return super()._preview(turn, calls)
        if not all(map(self._is_free, calls)):
            return turn.real and super()._preview(turn, calls)
        return self._propose_reads(turn, calls, self._guessed(turn, calls)) is not None

    def _is_free(self, call: dict[str, Any]) -> bool:
        if (form := _form_of(call)) not in self._free and call["name"] in self._loop.reads:
            evaluator = self._simulator.evaluator(self.settings, self.budget.deadline())
            self._free[form] = self._loop.is_free(evaluator, *form)
        return self._free.get(form, False)

    def _follow(self) -> bool:
        """Go on from each answer that is supposed, or that an overlapped request has had."""
        supposed, turns = self._overlaps.open(), list(self._turns.values())
        sent = any(turn.entry in supposed and not self._is_the_loops(turn) for turn in turns) and super()._follow()
        for turn in [turn for turn in turns if self._is_the_loops(turn) and not turn.followed]:
            if supposition := supposed.get(turn.entry):
                sent |= self._go_on(turn, supposition.message)
            elif turn.entry.view and turn.entry.usable and not turn.real and any(one.open for one in turn.under):
                sent |= self._go_on(turn, turn.entry.view[0])
        return sent

    def _go_on(self, turn: Turn, answer: Any) -> bool:
        """Start the reads that this answer asks for, and once they have ended, the request that follows them."""
        calls, guessed = answer.tool_calls, self._guessed(turn, None)
        if not calls or answer.invalid_tool_calls or not all(map(self._is_free, calls)):
            return False
        reads = self._propose_reads(turn, calls, guessed) or []
        views = [read.entry.view if read.entry and read.entry.ended else None for read in reads]
        results = [view and self._loop.result(call, view[0]) for call, view in zip(calls, views, strict=False)]
        if not (results and all(results)):
            return False
        named = answer.model_copy(update={"name": self._loop.name}) if self._loop.name else answer
        request = _next_request(turn, [named, *results])
        self._start(guessed, [self._proposal(request, self._loop.model_step, turn, 0)])
        turn.followed = guessed.sent_a_request
        return guessed.sent_a_request

    def _propose_reads(
        self, turn: Turn, calls: list[dict[str, Any]], guessed: GuessedPass
    ) -> list[PredictedCall] | None:
        """None if the real run would not get to them all."""
        loop = self.run.root.loop
        ends = turn.superstep + LAST_SUPERSTEPS > loop.stop or (loop.control and loop.control.drain_requested)
        requests = [] if ends else [*map(self._loop.read, calls)]
        reads = [self._proposal(request, TOOLS, turn, index) for index, request in enumerate(requests) if request]
        with self.run.table.lock:
            for read in reads:
                read.entry = self.run.table.find(read.request)
        self._start(guessed, reads)
        return reads if len(reads) == len(calls) else None

    def _proposal(self, request: CallSpec, step: str, turn: Turn, index: int) -> PredictedCall:
        call = proposal(request, self.run.root, step, (((), step, turn.superstep, index), (), 1))
        call.superstep = turn.superstep + (1 if step == TOOLS else 2)
        return call

    def _start(self, guessed: GuessedPass, calls: list[PredictedCall]) -> None:
        limit, position = self.run.root.max_concurrency, self.tracker.position
        guessed.start(Prediction(calls, [], [], limit, position, guessing=False, previewing=True, partial=False))


def _let_it_be_sent(entry: Entry) -> None:
    """Wait while an async client builds its request. That takes the GIL, for longer as the conversation grows."""
    until = time.perf_counter() + LONGEST_BUILD_S
    while not (entry.sent or entry.ended) and time.perf_counter() < until:
        time.sleep(WRITING_S)
    time.sleep(WRITING_S)


def _next_request(turn: Turn, added: list[Any]) -> CallSpec:
    """The turn's own request with more messages, on private copies."""
    before = turn.entry.request
    last = cast(ChatCall, before.adapter)
    messages, stop, options = map(copies.of_request, ([*turn.messages, *added], last.stop, last.options))
    call = ChatCall(copy.copy(last.model), messages, stop, options, streamed=last.streamed)
    tokens = sum(len(str(message.content)) for message in messages) // CHARS_PER_TOKEN
    key = call.real_key(turn.tenant)
    return call.spec(key=key, tokens=tokens, destinations=call.destinations(), is_async=before.is_async)


def _form_of(call: dict[str, Any]) -> tuple[str, tuple[str, ...]]:
    return call["name"], tuple(call["args"])


def _tool_of(step: Step) -> str | None:
    calls = calls_in(step.task.input) if step.name == TOOLS and step.invocation is step.run.root else []
    return calls[0]["name"] if len(calls) == 1 else None
