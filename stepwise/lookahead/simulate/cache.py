"""What a run's passes keep, so that a later pass evaluates only what has changed."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any

from stepwise.calls.table import Entry
from stepwise.lookahead.simulate.edges import Shape
from stepwise.run.channels import state_keys
from stepwise.scout.findings import Hold, Obstacle, PredictedCall, StepAnalysis
from stepwise.scout.values import Needs, Raised, Unknown
from stepwise.trace.decisions.codes import Message

MAX_CACHED = 4096


@dataclass(eq=False, slots=True)
class Evaluation:
    """The evaluation of one step or router on one state. `memo` says when it may be used again."""

    setting: Any  # the real step's stamp, and the evaluator's state that the result depends on
    values: dict[str, Any]  # its input
    reads: set[Any]  # the keys of the input that it used
    own_reads: set[Any]  # the same, without those used only in returning the whole state
    found: StepAnalysis
    result: Any  # or the `Raised` that ended it
    calls: list[PredictedCall]  # its subgraphs' too
    obstacles: list[Obstacle]
    waits: list[Needs]
    stores: list[tuple[Any, Any]]  # each older object that it changed, and the new content
    made: set[int]  # the ids of the containers that it made for its result
    before: tuple[bool, bool]  # whether a call or effect had come before, and whether the step was running
    after: tuple[Hold, bool, int, int, bool]  # `hold`, `busy`, added `blocks` and `effects`, and `wants_guesses`

    def outcome(self, found: list[StepAnalysis]) -> Any:
        """Add its analysis to `found`, then return its result or raise what it raised."""
        found.append(self.found)
        if isinstance(self.result, Raised):
            raise self.result
        return self.result


@dataclass(eq=False, slots=True)
class PassCache:
    """One simulator's cache. A run's simulators share every field but `own`. The scheduler's pass lock guards it."""

    own: dict[Hashable, Evaluation] = field(default_factory=dict)  # by task; valid only for this sort of pass
    common: dict[Hashable, Evaluation] = field(default_factory=dict)  # by task; they guessed nothing
    pending: dict[Hashable, Unknown] = field(default_factory=dict)  # the stand-in for each call's answer
    wanted: set[Hashable] = field(default_factory=set)  # the calls whose answers something waits for
    supposed: dict[Entry, Any] = field(default_factory=dict)  # what a previewing pass takes pending calls to answer
    too_long: dict[Hashable, Message] = field(default_factory=dict)  # the steps that ran out of fuel, and why
    handler_verdicts: dict[int, Any] = field(default_factory=dict)  # see `StepContext`
    remembered: dict[Hashable, Any] = field(default_factory=dict)  # see `Evaluator.remembered`
    layouts: dict[int, tuple[Any, dict[str, Any], dict[str, Shape]]] = field(default_factory=dict)

    def sibling(self) -> PassCache:
        """The cache for another sort of pass over the same run."""
        return replace(self, own={})

    def layout_of(self, nodes: dict[str, Any], specs: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Shape]]:
        """A graph's state keys, and the shapes of its nodes so far. Every pass needs them, and they never change."""
        if id(nodes) not in self.layouts:
            self.layouts[id(nodes)] = nodes, state_keys(specs), {}
        return self.layouts[id(nodes)][1:]

    def clear_if_full(self) -> None:
        if len(self.remembered) > MAX_CACHED:
            self.remembered.clear()
        if len(self.own) + len(self.common) + len(self.pending) > MAX_CACHED:
            for table in (self.own, self.common, self.pending, self.wanted, self.layouts):
                table.clear()
