"""What one run may waste on guesses at an agent's turns. Reads and model requests are counted apart.

Each needed call makes up for a share of a wasted one. An agent may run up a small debt, and the nearer it is to that
limit, the likelier a guess must be. So the allowance goes to the best guesses, however well the agent can be guessed.
"""

from __future__ import annotations

from typing import NamedTuple

from stepwise.calls.declared import UserCall
from stepwise.calls.spec import CallAdapter, CallSpec
from stepwise.calls.table import Entry
from stepwise.lookahead.guess_budget import tokens_of
from stepwise.lookahead.turns.agents import Agent
from stepwise.settings.options import Settings

REQUEST_SHARE = 0.44  # of `waste_share`. Each of these requests holds a whole conversation
# The most debt, in needed calls that it takes to repay.
READ_DEBT, REQUEST_DEBT = 22, 80
# The least chance that a guess must have with no debt, and at the limit. The second is high, so that only
# a nearly certain guess can reach the limit, where even such a guess would be refused.
READ_BARS, REQUEST_BARS = (0.08, 0.6), (0.32, 1.15)


class Allowance(NamedTuple):
    """One kind of waste."""

    share: float
    most_debt: float
    bars: tuple[float, float]

    def debt(self, before: float, wasted: int, needed: int) -> float:
        return max(0.0, before + wasted - needed * self.share)

    def bar(self, debt: float) -> float:
        """The least chance that a guess must have. It is over 1 if no more may be wasted."""
        if debt + 1 > self.most_debt:
            return 2.0
        low, high = self.bars
        return low + (high - low) * (debt / self.most_debt) ** 2


class TurnBudget:
    """One run's, for one agent. Passes use it, and the real run's threads only add to the `needed` counts.

    A guess counts as wasted until it is taken.
    """

    def __init__(self, agent: Agent, settings: Settings) -> None:
        self.agent, self._settings = agent, settings
        reads, requests = settings.waste_read_share, settings.waste_share * REQUEST_SHARE
        self._reads = Allowance(reads, reads * READ_DEBT, READ_BARS)
        self._requests = Allowance(requests, requests * REQUEST_DEBT, REQUEST_BARS)
        self.reads: list[Entry] = []
        self.requests: list[Entry] = []
        self.needed_reads = self.needed_requests = 0

    def read_bar(self) -> float:
        return self._reads.bar(self._read_debt())

    def request_bar(self) -> float:
        """A request in flight counts against the limit, but does not raise the bar for the one that follows it."""
        if self._requests.bar(debt := self._request_debt()) > 1:
            return 2.0
        return self._requests.bar(max(0.0, debt - sum(entry.usable and not entry.takers for entry in self.requests)))

    def run_has_room_for(self, tokens: int) -> bool:
        """Whether one more model request fits the limits on any one run's guesses."""
        untaken, settings = [entry for entry in self.requests if not entry.takers], self._settings
        tokens += sum(map(tokens_of, untaken))
        return len(untaken) < settings.waste_calls_per_run and tokens <= settings.waste_tokens_per_run

    def is_of_a_copy(self, read: CallSpec) -> bool:
        """Whether a read's tool is new for each call. That shows when it is not the object that a guess was sent to."""
        guessed = [entry.request.adapter for entry in list(self.reads) if entry.request.name == read.name]
        if read.kind == "tool" and any(_callee(other) is not _callee(read.adapter) for other in guessed):
            self.agent.copied.add(read.name)
        return read.name in self.agent.copied

    def _read_debt(self) -> float:
        return self._reads.debt(self.agent.read_debt, _untaken(self.reads), self.needed_reads)

    def _request_debt(self) -> float:
        return self._requests.debt(self.agent.request_debt, _untaken(self.requests), self.needed_requests)

    def settle(self) -> None:
        self.agent.read_debt, self.agent.request_debt = self._read_debt(), self._request_debt()


def _untaken(entries: list[Entry]) -> int:
    return sum(not entry.takers for entry in entries)


def _callee(adapter: CallAdapter) -> object:
    return adapter.callee if isinstance(adapter, UserCall) else None
