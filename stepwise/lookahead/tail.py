"""The tail of a graph: the steps after its last call that goes early or is merged. The scout leaves them out.

Many graphs fan out first and end in a chain of long prompts, and evaluating that chain was half of the scout's work.
"""

from __future__ import annotations

from stepwise.lookahead.record import FEWEST_RUNS_BETWEEN_LOOKS
from stepwise.lookahead.resting import FRUITLESS_RUNS_WHILE_LEARNING
from stepwise.lookahead.tracking import Tracker
from stepwise.run.state import ActualCall, Invocation, Step

RUNS_TO_AGREE = 3


class Tail:
    """One run's. The real run's threads use it, and passes see its steps as `Tracker.tail`."""

    def __init__(self, tracker: Tracker) -> None:
        self.tracker, self.run, self.record = tracker, tracker.run, tracker.record
        optional = self.run.settings.mode == "on" and self.run.lookahead_is_optional
        if optional and len(self.record.tails) == RUNS_TO_AGREE and self.record.runs % FEWEST_RUNS_BETWEEN_LOOKS:
            tracker.tail = frozenset.intersection(*self.record.tails)

    def holds(self, invocation: Invocation) -> bool:
        """Whether the running steps are all in it, and need no analysis to keep an early read fresh."""
        if not (self.tracker.tail and invocation is self.run.root):
            return False
        names = (step.name for step in list(invocation.steps.values()))
        return self.tracker.tail.issuperset(names) and not self.run.table.has_untaken_reads()

    def expects(self, call: ActualCall) -> bool:
        """Whether this is a usual call of such a step. One more than usual ends the tail for this run."""
        if not self.holds(call.step.invocation):
            return False
        if len(call.step.calls) > self.record.calls[call.step.name]:
            self.tracker.tail = frozenset()
        return bool(self.tracker.tail)

    def learn(self, calls: list[ActualCall]) -> None:
        if self.tracker.learning and self.record.runs <= FRUITLESS_RUNS_WHILE_LEARNING:
            return  # its later steps may gain once their branches can be guessed
        gains = [index for index, call in enumerate(calls) if not call.own]
        # Whether a step that sleeps may run early depends on all that follows it.
        if gains and not any(self.tracker.of(call.step).early_call for call in calls):
            names = [_outermost(call.step).name for call in calls]
            tail = frozenset(names[gains[-1] + 1 :]) - frozenset(names[: gains[-1] + 1])
            self.record.tails = (*self.record.tails, tail)[-RUNS_TO_AGREE:]


def _outermost(step: Step) -> Step:
    return _outermost(step.invocation.parent) if step.invocation.parent else step
