"""Predictors other than the scout: the events that each hears, and the form in which it proposes a call.

A predictor never sends anything. It gives a `proposal` to `Launcher.propose`, which asks the safety rules.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from stepwise.calls.context import CallContext
from stepwise.calls.spec import CallSpec, Effect
from stepwise.calls.table import Entry
from stepwise.run.state import ActualCall, Expectation, Invocation, Step
from stepwise.scout.findings import Hold, PredictedCall, StepAnalysis
from stepwise.scout.values import NOTHING


class Predictor:
    """One run's. The events are those of `Lookahead`, and come on the real run's threads, after the scout has had them.

    No method may block. An error in one is a fault, which stops all of the run's predictors. `Predictors` counts the
    CPU time of each event for the governor.
    """

    spent_s = 0.0  # its CPU time outside these events
    saved_s = 0.0  # by early calls that no `ActualCall` took. Those that one took are counted already

    def superstep_began(self, invocation: Invocation) -> None: ...

    def analysed(self, step: Step, found: list[StepAnalysis], *, complete: bool) -> None:
        """The scout has evaluated a running step on its real input. This may come on the scout's thread."""

    def foresaw(self, graph: str, step: str, found: list[StepAnalysis]) -> None:
        """The scout has evaluated a step that has not begun, on as much of its input as is known."""

    def expect(self, call: ActualCall, expected: Expectation) -> Expectation:
        """Amend what is known of a real call, before it takes its entry. The table's lock is held."""
        return expected

    def call_began(self, call: ActualCall, context: CallContext) -> None: ...

    def call_answered(self, entry: Entry) -> None: ...

    def step_ended(self, step: Step) -> None: ...

    def stop(self) -> None:
        """The scout is stopping: after a fault, at the run's end, or in an agent of another framework."""

    def close(self, *, finished: bool) -> None:
        """The run has ended, and the scout's decisions are in its trace."""


def proposal(
    request: CallSpec, invocation: Invocation, step: str, uid: tuple[Hashable, ...], **known: Any
) -> PredictedCall:
    """A call of `step` that nothing holds back. `uid` begins with the step's own. `known` are further fields."""
    settings = invocation.settings
    fields: dict[str, Any] = {
        "variables": invocation.variables,
        "scope": settings.step_scope(invocation.scope, step),
    } | known
    return PredictedCall(
        uid, request, step, None, NOTHING, None, Hold(), Effect.NONE, (), concurrent=False, certain=True,
        settings=settings, graph=invocation.signature, superstep=invocation.loop.step, behind=True, **fields,
    )  # fmt: skip
