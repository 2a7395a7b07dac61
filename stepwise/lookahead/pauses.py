"""Whether the real run pauses while its running steps are evaluated, and for how long.

A step that runs unanalysed counts as having every effect, so the reads that went early are made again. A short pause
can cost less than that.
"""

from __future__ import annotations

from typing import Any

from stepwise.calls.table import Entry
from stepwise.lookahead.record import LONG_STEP, LONGEST_WAIT, SHORT_STEP, code_of
from stepwise.lookahead.tracking import TrackedStep, Tracker
from stepwise.run.state import Invocation
from stepwise.scout.source import is_framework

ALLOWANCE_S = 0.025  # for all of a run's pauses, or for each while a later step could share a read
ALLOWANCE_SHARE = 0.02  # and this much of the run's time so far
LONG_PAUSE_S = 0.25  # for one pause, where an early read would be made again or a branch would not be learnt


class Pauses:
    """One run's. Only the real run's threads use it."""

    def __init__(self, tracker: Tracker) -> None:
        self.tracker, self.run, self.record = tracker, tracker.run, tracker.record
        self.spent_s = 0.0

    def limit_s(self, invocation: Invocation, cause: Any) -> float | None:
        """How long to pause: 0 for not at all, None for as long as the evaluation takes."""
        steps = [self.tracker.of(step) for step in list(invocation.steps.values()) if not step.finished]
        unanalysed = [step.step for step in steps if step.analysis is None]
        if any(step.deferrable for step in unanalysed):
            return None  # a loop that begins unanalysed may wait for a batch in each iteration
        if not any(self._is_worth_it(step, cause) for step in steps):
            return 0
        if self.run.resumable or invocation.deferrable:
            return None
        left_s = ALLOWANCE_S + ALLOWANCE_SHARE * self.run.recorder.now() / 1000 - self.spent_s
        table = self.run.table
        costly = table.has_untaken_reads() or self.run.settings.speculate  # which learns from the evaluation
        return max(LONG_PAUSE_S * costly, ALLOWANCE_S * bool(table.fresh_reads()), left_s)

    def _is_worth_it(self, step: TrackedStep, cause: Any) -> bool:
        code, learning = code_of(step.step.bound), self.tracker.learning
        reads, fuel = self.run.table.fresh_reads(), self.record.fuel.get(code)
        if fuel is not None and fuel > LONGEST_WAIT:  # the pause would end before the evaluation did
            return False
        if cause is not step.step and self.teaches(step):
            return True
        if isinstance(cause, Entry) and step.analysis:
            if step.has_branches_to_learn:
                return True
            effect = step.effects_before(None)
            reads = [entry for entry in reads if effect >= entry.request.invalidated_by]
        if any(not entry.takers for entry in reads) or (self.run.resumable and step.analysis is None):
            return True
        if fuel is None:
            return _is_users(step.step.bound)
        if code in self.record.storing:  # it cannot be evaluated while it changes what is being evaluated
            return True
        return fuel < (LONG_STEP if reads and not learning else SHORT_STEP)

    def teaches(self, step: TrackedStep) -> bool:
        """Whether a step has asked for its last answer, which is there already, and has branches to be learnt."""
        if not (self.tracker.learning and any(found.unsure for found in step.analysis or ())):
            return False
        return all(call.made and call.entry and call.entry.ended for call in step.predicted() if call.certain)


def _is_users(bound: Any) -> bool:
    function = getattr(bound, "func", None) or getattr(bound, "afunc", None)
    return not is_framework(getattr(function, "__module__", None) or type(bound).__module__)
