"""Which of the calls that a pass on a guess finds are proposed to the launcher, and where that pass ends."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from stepwise.calls.declared import UserCall
from stepwise.calls.table import Entry
from stepwise.libraries import clients
from stepwise.libraries.chat_models import ChatCall
from stepwise.lookahead.simulate.evaluator import Enough
from stepwise.lookahead.simulate.prediction import Prediction
from stepwise.lookahead.turns.budget import TurnBudget
from stepwise.lookahead.turns.guesser import Guess
from stepwise.lookahead.turns.overlap import Overlaps, Supposition
from stepwise.lookahead.turns.transcript import ToolCall
from stepwise.run.state import Step
from stepwise.scout.findings import PredictedCall
from stepwise.trace.decisions import ahead
from stepwise.trace.decisions import scout as reasons
from stepwise.trace.decisions.codes import Message

# The providers whose clients can be pointed at llama-server, and where LangChain's models keep those clients.
_MAY_BE_LLAMA = ("openai", "azure.ai.openai", "deepseek", "x_ai", "anthropic")
_CLIENTS, _ASYNC_CLIENTS = ("root_client", "_client"), ("root_async_client", "_async_client")


@dataclass(eq=False)
class Turn:
    """A model call that offers tools, real or overlapped. Passes write it, but for `real` and `messages`."""

    entry: Entry
    step: Step  # that made it, or that made the real call which it follows from
    budget: TurnBudget
    messages: list[Any]
    tenant: str | None
    superstep: int  # as LangGraph counts them
    under: list[Supposition] = field(default_factory=list)  # what it was sent on
    real: bool = False  # the real run has asked for it
    guess: Guess | None = None
    tried: dict[ToolCall, bool] = field(default_factory=dict)  # the reads that were previewed, and whether they may go
    supposed: bool = False  # a whole answer was supposed for it
    followed: bool = False  # a `StockScheduler` has sent the request after it


def chance_of(suppositions: list[Supposition]) -> float:
    return math.prod(one.chance if one.open else not one.refuted for one in suppositions)


@dataclass(eq=False)
class GuessedPass:
    """One pass, as the launcher's `Guesses`. It belongs to the pass's thread.

    With `previewed`, the turn's answer is known only to have those tool calls, and the pass is for their reads.
    Without, it takes each open supposition for its call's whole answer, and may come to the next model request.
    """

    turn: Turn
    previewed: list[dict[str, Any]] | None
    overlaps: Overlaps
    turns: dict[Entry, Turn]  # the run's, to which it adds the requests that it sends
    launch: Callable[[Prediction], None]
    found_free_reads: bool = False  # nothing stands before them
    sent_a_request: bool = False

    def start(self, prediction: Prediction) -> None:
        prediction.guesses = self
        self.launch(prediction)
        self.found_free_reads = any(_is_read(call) and not call.held for call in prediction.calls)

    def after_superstep(self, prediction: Prediction) -> None:
        """Start what can start, and end the pass where nothing after it could."""
        self.start(prediction)
        pending = (call for call in prediction.calls if call.answer is None or self.previewed)
        if self.sent_a_request or any(map(_is_read, pending)):
            raise Enough(reasons.ENOUGH_CALLS)

    def wants(self, call: PredictedCall) -> bool:
        if _is_read(call):
            return call.settings.early_tools and not (
                self._takes_its_id(call) or self.turn.budget.is_of_a_copy(call.request)
            )
        return self.previewed is None and call.settings.call_ahead and self._is_next_turn(call)

    def _takes_its_id(self, call: PredictedCall) -> bool:
        """Whether a tool is given the id of its call, which will be another in the real run."""
        adapter = call.request.adapter
        ids = [made["id"] for made in self.previewed or ()] + [
            i for one in self.overlaps.open().values() for i in one.ids
        ]
        return isinstance(adapter, UserCall) and any(
            type(value) is str and value in ids for value in adapter.given.values()
        )

    def _is_next_turn(self, call: PredictedCall) -> bool:
        """A made-up message goes only to the model that is taken to have said it, and only through the gateway."""
        adapter = call.request.adapter
        if not isinstance(adapter, ChatCall) or call.request.destinations != self.turn.entry.request.destinations:
            return False
        under = self.overlaps.under(adapter.messages)
        fields = vars(adapter.model)
        sdks = filter(None, map(fields.get, _ASYNC_CLIENTS if call.request.is_async else _CLIENTS))
        seen = adapter.provider not in _MAY_BE_LLAMA or all(map(clients.on_httpx, sdks))
        return seen and call.settings.overlap_turns and any(one.open for one in under) and chance_of(under) > 0

    def refuses(self, call: PredictedCall) -> Message | None:
        budget, adapter = self.turn.budget, call.request.adapter
        if not isinstance(adapter, ChatCall):
            return ahead.READ_GUESSES_SPENT if budget.read_bar() > 1 else None
        if not budget.run_has_room_for(call.request.tokens):
            return ahead.RUN_GUESSES_SPENT
        return ahead.TURN_UNLIKELY if chance_of(self.overlaps.under(adapter.messages)) < budget.request_bar() else None

    def sent(self, call: PredictedCall, entry: Entry) -> None:
        budget, adapter = self.turn.budget, call.request.adapter
        if not isinstance(adapter, ChatCall):
            budget.reads.append(entry)
            return
        budget.requests.append(entry)
        under = self.overlaps.sending(call, entry)
        step, tenant = self.turn.step, call.scope.tenant
        self.turns[entry] = Turn(entry, step, budget, adapter.messages, tenant, call.superstep, under)
        self.sent_a_request = True


def _is_read(call: PredictedCall) -> bool:
    return call.request.declared and not call.made
