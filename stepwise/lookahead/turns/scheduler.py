"""The scout's scheduler under `learn`, which also makes passes on guesses at what a model will answer.

    a model call is in flight     guess its tool calls
    a pass that previews them     starts the declared reads, as if a stream had named them and nothing else were known
    under `overlap_turns`         passes on the whole supposed message start the next request, once it has its results

The passes evaluate the app's own loop, so whatever would stand before a real call holds a guessed one back.
"""

from __future__ import annotations

import time
from collections.abc import Hashable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, cast

from stepwise.calls.context import CallContext
from stepwise.calls.table import Entry
from stepwise.libraries.chat_models import ChatCall
from stepwise.lookahead.governor import GOVERNOR
from stepwise.lookahead.launcher import Launcher
from stepwise.lookahead.record import GraphRecord
from stepwise.lookahead.scheduler import Scheduler
from stepwise.lookahead.simulate.passes import Simulator
from stepwise.lookahead.turns.agents import AGENTS, declared_tools, key_of_agent
from stepwise.lookahead.turns.budget import TurnBudget
from stepwise.lookahead.turns.guessed_pass import GuessedPass, Turn, chance_of
from stepwise.lookahead.turns.guesser import Guess
from stepwise.lookahead.turns.overlap import Overlaps, Supposition, reply_of, with_ids
from stepwise.lookahead.turns.transcript import Parsed, ToolCall, Transcript
from stepwise.run.state import ActualCall, Invocation, Run
from stepwise.runtime.sync_async import Pause
from stepwise.runtime.threads import SCOUTS, NoThread

RUNS_TO_JUDGE = 24  # for the governor. Many of an agent's runs only chat, so a few say little about what it gains
MOST_READS = 8  # guessed for one model call


class _EveryCall(set[Hashable]):
    """A pass on a guess follows every answer that it can get."""

    def __contains__(self, uid: object) -> bool:
        return True


class TurnScheduler(Scheduler):
    """The pass lock guards its fields, except that the real run adds to `_turns` and `_budgets`, and sets the flags."""

    def __init__(self, run: Run, record: GraphRecord, calls: list[ActualCall], launcher: Launcher) -> None:
        super().__init__(run, record, calls, launcher)
        self._simulator = Simulator(self.tracker, self.simulators[0], previewing=True)
        self._simulator.cache.wanted = _EveryCall()
        self._overlaps = Overlaps(run.table)
        self._turns: dict[Entry, Turn] = {}  # until each has been learnt from
        self._budgets: dict[Hashable, TurnBudget] = {}
        self._latest: TurnBudget | None = None  # of the agent whose tools the real run is calling
        self._parsed: Parsed = {}
        self._pass_due = self._guesses_due = False

    @property
    def fruitful(self) -> bool:
        """An agent with read-only tools is worth watching, although many of its runs call none."""
        return super().fruitful or any(budget.agent.guesser.reads for budget in self._budgets.values())

    @property
    def spent_s(self) -> float:
        """Without a full garbage collection that fell in a pass, which would outweigh many runs' guessing."""
        return max(0.0, super().spent_s - self.tracker.uncharged_s)

    def close(self, **outcome: bool) -> None:
        super().close(**outcome)
        for budget in self._budgets.values():
            budget.settle()
            if budget.agent.guesser.reads:
                self.tracker.record.costs.span = RUNS_TO_JUDGE
        if self._budgets:
            with suppress(NoThread):
                SCOUTS.submit(partial(self._learn_the_rest, self._answered_turns()))

    # What the real run reports

    def call_began(self, call: ActualCall, context: CallContext) -> Pause | None:
        pause = self._tell_the_scout(call, context)
        if self.awake and not call.nested:
            self.run.guarded(self._note_call, call)
        return pause

    def _tell_the_scout(self, call: ActualCall, context: CallContext) -> Pause | None:
        return super().call_began(call, context)

    def _note_call(self, call: ActualCall) -> None:
        request, step = call.request, call.step
        if request.declared and self._latest:
            self._latest.needed_reads += not call.retaken and call.first
            self._latest.is_of_a_copy(request)
            self._latest.agent.guesser.note_reads([request.name] * request.transparent)
        elif request.kind == "model" and step.settings.learns(step.name) and self.run.lookahead_is_optional:
            if (key := key_of_agent(call)) is None:
                return
            if (budget := self._budgets.get(key)) is None:
                budget = self._budgets[key] = TurnBudget(AGENTS.get(key), step.settings)
                budget.agent.guesser.note_reads(self._declared_tools(step.invocation))
            self._latest, budget.needed_requests = budget, budget.needed_requests + (not call.retaken)
            messages = list(cast(ChatCall, request.adapter).messages)
            turn = Turn(call.entry, step, budget, messages, step.scope.tenant, step.invocation.loop.step)
            turn = self._turns.setdefault(call.entry, turn)
            turn.messages, turn.real = messages, True
            self._request_guesses()

    def _declared_tools(self, invocation: Invocation) -> Iterable[str]:
        return declared_tools(invocation)

    def call_answered(self, entry: Entry) -> Pause | None:
        overlapping = bool(self._overlaps.open())
        if entry.ended and entry.request.kind == "model":
            self.run.guarded(self._overlaps.answered, entry)
        pause = None if self._adds_nothing(entry) else super().call_answered(entry)
        if entry.ended and overlapping:
            self._request_guesses()
        return pause

    def _adds_nothing(self, entry: Entry) -> bool:
        """Whether a stream has named only calls that were guessed, or is one that the run may never ask for."""
        if entry.ended or (turn := self._turns.get(entry)) is None:
            return False
        return not turn.real or all(turn.tried.get(ToolCall.of(call)) for call in entry.preview)

    # Passes

    def _request_pass(self, cause: Any) -> None:
        self._pass_due = True
        super()._request_pass(cause)

    def _request_guesses(self) -> None:
        self._guesses_due = True
        self._wake.set()
        self._start_serving()

    def _look_ahead(self) -> bool:
        # A step that ends with no analysis makes early reads stale, so its analysis comes before any guess.
        if all(step.analysis is not None for step in self.tracker.running()):
            self._guess()
        if self._pass_due:
            self._pass_due = False
            super()._look_ahead()
        self._guess()
        return True

    def _guess(self) -> None:
        if not (self._guesses_due and self.run.root.running):
            return
        self._guesses_due = False
        try:
            while self.settings.mode == "on" and not self.launcher.halted and self._advance():
                pass
        except BaseException:
            self._guesses_due = True
            raise
        if self._has_time_to_learn():
            for turn in self._answered_turns(but_the_last=True):
                self._learn(turn)

    def _has_time_to_learn(self) -> bool:
        """Learning takes the GIL, so it waits until the run waits for a model, and no request is being built."""
        pending = [turn.entry for turn in list(self._turns.values()) if turn.entry.usable and not turn.entry.ended]
        return any(entry.takers for entry in pending) and all(entry.sent or entry.takers for entry in pending)

    def _advance(self) -> bool:
        """Start what the guesses so far allow. Returns whether that sent a model request, which is guessed at next."""
        for turn in list(self._turns.values()):
            if turn.entry.usable and not (turn.entry.ended or turn.supposed) and turn.budget.agent.guesser.reads:
                self._suppose(turn)
        return self._follow()

    def _guess_of(self, turn: Turn) -> Guess:
        if turn.guess is None:
            tools = cast(ChatCall, turn.entry.request.adapter).options.get("tools")
            turn.guess = turn.budget.agent.guesser.guess(Transcript(turn.messages, tools, self._parsed))
        return turn.guess

    def _suppose(self, turn: Turn) -> None:
        """Start a turn's likely reads, and take its likeliest message for its answer if that is likely enough."""
        guess, budget, reached = self._guess_of(turn), turn.budget, chance_of(turn.under)
        best = guess.messages[0] if guess.messages and self.settings.overlap_turns else None
        whole = best if best and best.chance * reached >= budget.request_bar() else None
        bar = budget.read_bar()
        likely = [one.calls[0] for one in guess.calls[:MOST_READS] if one.chance * reached >= bar]
        wanted = dict.fromkeys([*(whole.calls if whole else ()), *likely])
        self._try(turn, [call for call in wanted if call not in turn.tried and call.name not in budget.agent.copied])
        if whole and all(map(turn.tried.get, whole.calls)):
            turn.supposed = True
            self._overlaps.suppose(turn.entry, Supposition(whole.calls, whole.chance))

    def _try(self, turn: Turn, calls: list[ToolCall]) -> None:
        names = dict.fromkeys(call.name for call in calls)
        free = bool(calls) and self._preview(turn, with_ids(tuple(calls)))
        if free or len(names) == 1:
            turn.tried |= dict.fromkeys(calls, free)
            return
        for name in names:  # one tool that needs approval holds back all that are called with it
            self._try(turn, [call for call in calls if call.name == name])

    def _preview(self, turn: Turn, calls: list[dict[str, Any]]) -> bool:
        """Start these reads if nothing stands before them, whatever else the message holds. Says whether that is so."""
        return self._pass(turn, calls).found_free_reads

    def _follow(self) -> bool:
        """Go on from the supposed answers. Returns whether that sent a model request."""
        supposed = [turn for entry in self._overlaps.open() if (turn := self._turns.get(entry))]
        return bool(supposed) and self._pass(supposed[-1], None).sent_a_request

    def _pass(self, turn: Turn, previewed: list[dict[str, Any]] | None) -> GuessedPass:
        self.planner.hand_over()
        supposed: dict[Entry, Any] = {entry: one.answer for entry, one in self._overlaps.open().items()}
        self._simulator.cache.supposed = supposed | ({turn.entry: previewed} if previewed else {})
        guessed = self._guessed(turn, previewed)
        guessed.start(self._simulator.predict(self.budget.deadline(), guessed.after_superstep))
        return guessed

    def _guessed(self, turn: Turn, previewed: list[dict[str, Any]] | None) -> GuessedPass:
        return GuessedPass(turn, previewed, self._overlaps, self._turns, self._launch)

    # Learning

    def _answered_turns(self, *, but_the_last: bool = False) -> list[Turn]:
        """The last is left until the run has called its tools, which shows which of them are declared."""
        real = [turn for turn in list(self._turns.values()) if turn.real]
        return [turn for turn in real[: len(real) - but_the_last] if turn.entry.ended]

    def _learn(self, turn: Turn) -> None:
        if self._turns.pop(turn.entry, None) and turn.entry.view and turn.budget.agent.guesser.reads:
            turn.budget.agent.guesser.learn(self._guess_of(turn), reply_of(turn.entry.view[0]))

    def _learn_the_rest(self, turns: list[Turn]) -> None:
        began = time.thread_time()
        with self._lock:
            for turn in turns:
                self._learn(turn)
            self._turns.clear()
            self._parsed.clear()
        AGENTS.trim()
        GOVERNOR.spent_s += time.thread_time() - began
