"""What a pass of the scout found, and which answers would make another worth while."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass
from itertools import filterfalse
from operator import attrgetter
from typing import Any

from stepwise.lookahead.guess_budget import Guesses
from stepwise.scout.findings import Obstacle, PredictedCall, StepAnalysis
from stepwise.scout.values import Needs

_ENTRY, _KEY = attrgetter("entry"), attrgetter("request.key")


@dataclass
class Prediction:
    calls: list[PredictedCall]
    obstacles: list[Obstacle]
    waits: list[Needs]  # each is a set of answers that some call, branch or route waits for
    limit: int | None  # the smallest `max_concurrency` on the way
    moves: int  # where the real run was
    guessing: bool
    previewing: bool
    partial: bool = True  # the pass goes on
    ended: bool = False  # it reached the end of the graph
    exhaustive: bool = False  # it met no obstacle or undecided route up to the end, or up to the graph's tail
    tasks: Collection[Hashable] = ()  # the uids of the steps that it came through
    error: Any = None  # what a step is going to raise
    crossed: bool = False  # it went past a route that is not decided
    cut_short: bool = False  # it found more calls than could start
    doubtful: bool = False  # a pass that guesses could see further
    fresh: bool = False  # some step had to be evaluated anew
    reached: int = 0  # the superstep at which it stopped
    guesses: Guesses | None = None  # if it rests on a guess that has an option and a budget of its own

    @property
    def complete(self) -> bool:
        """Every call to the end of the run has started."""
        return self.ended and not self.crossed and all(call.entry for call in self.calls)

    def unstarted(self) -> list[PredictedCall]:
        calls = filterfalse(_ENTRY, filter(_KEY, self.calls))
        return [call for call in calls if not (call.made or call.held or call.request.declined)]

    def due(self) -> set[Hashable]:
        return due(self.calls, self.waits)


def waits_of(calls: Iterable[PredictedCall]) -> list[Needs]:
    return [needs for call in calls if not call.made for needs in (call.needs, call.held and call.held.needs) if needs]


def waits_of_step(findings: list[StepAnalysis], *, learning: bool) -> list[Needs]:
    """What a running step waits for. That includes all its answers, if they may rule out an effect or a branch."""
    calls = [call for found in findings for call in found.calls]
    effects = any(call.gap for call in calls) or any(found.gap for found in findings)
    if (effects or learning) and any(found.forked for found in findings):
        return [*waits_of(calls), frozenset(call.uid for call in calls if call.certain)]
    return waits_of(calls)


def due(calls: list[PredictedCall], waits: list[Needs]) -> set[Hashable]:
    """The answers that were pending when they were evaluated, have arrived since, and complete some wait."""
    arrived: set[Hashable] = set()
    pending: set[Hashable] = set()
    for call in calls:
        if call.answer is None and call.certain:
            ended = call.entry is not None and call.entry.ended
            (arrived if ended and call.entry and (call.entry.view or call.entry.usable) else pending).add(call.uid)
    return {uid for needs in waits if arrived and needs.isdisjoint(pending) for uid in needs & arrived}
