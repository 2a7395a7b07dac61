"""How long a recorded run would have taken under other declarations, or under `speculate`.

The run's rehearsal says what each call needs once every GET is a read. A request that stays undeclared is put back as
what it is, an effect that later calls wait for. The run's DAG is then replayed with its recorded times.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from stepwise.analysis.dag import Changes, Dag, build, replay
from stepwise.analysis.tree import build_tree
from stepwise.report.analysed import AnalysedRun
from stepwise.report.audit.independent import only_calls
from stepwise.trace import rehearsals
from stepwise.trace.decisions.offers import READING_METHODS
from stepwise.trace.model import Needs, Span
from stepwise.trace.rehearsals import RunShape, Variant

SOONER_MS = 5


class Option(NamedTuple):
    setting: str
    value: Any


SPECULATE = Option("speculate", True)
Options = frozenset[Option]


class _Times(NamedTuple):
    total_ms: float
    calls_ms: float  # if nothing took time but the calls' own work
    head_starts: dict[int, float]  # by span, how long before the real run asks for it
    needs: dict[int, Needs | None]
    dag: Dag


def call_names(run: AnalysedRun) -> dict[int, Hashable]:
    """By span id, a name for each call that is the same in other runs: its step, what it asks, and which it is."""
    names: dict[int, Hashable] = {}
    seen: dict[Hashable, int] = {}
    for span_id, location in run.locations.items():
        if (span := location.node.span).kind != "step":
            sort = location.path, span.kind, span.name
            seen[sort] = seen.get(sort, 0) + 1
            names[span_id] = sort, seen[sort]
    return names


class ReplayedRun:
    """One run, and its time under any options. For one thread.

    Fields:
        rehearsal: that of its shape, if one is stored.
        _alike: the spans of each run of its shape. On a busy machine only some show what can go early.
        _observed: by span, the needs that `observe` mode found in each run of its shape that it sampled.
        _usual: the spans of the calls that most runs make, which are the ones that a guess would send.
    """

    def __init__(
        self, run: AnalysedRun, home: Path, usual: set[Hashable], shapes: list[RunShape], sampled: list[RunShape]
    ) -> None:
        self.run, self._shape = run, RunShape(run.trace)
        self._alike = [each.spans for each in shapes if each.name == self._shape.name]
        self._observed: dict[int, list[Needs]] = {}
        for each in sampled:
            if each.name == self._shape.name:
                found = {span.id: span.needs for span in each.spans if span.needs and not span.pattern}
                for span_id, needs in self._shape.restored(each.stored(found)).items():
                    self._observed.setdefault(span_id, []).append(needs)
        self.rehearsal = rehearsals.load(home, self._shape)
        self._usual = {span_id for span_id, name in call_names(run).items() if name in usual}
        self._replays: dict[Options, _Times] = {}

    def saving_ms(self, before: Options, after: Options) -> float:
        """Both sides are replayed, so that a saving comes from the options and not from what a replay leaves out.

        It is at most what overlapping calls save. The code between them shares one GIL, and gains nothing by moving.
        And a call that the options free starts only once the scout has evaluated its step.
        """
        was, now = self._replay(before), self._replay(after)
        freed = (span for span, needs in now.needs.items() if needs and needs != was.needs.get(span))
        delays = dict.fromkeys(freed, self.rehearsal.step_ms if self.rehearsal else 0.0)
        return min(was.total_ms - replay(now.dag, delays).total_ms, was.calls_ms - self._calls_ms(now.dag, delays))

    def on_saves_ms(self, options: Options) -> float:
        """For a run that was only observed."""
        return min(
            self.run.trace.total_ms - self._replay(options).total_ms,
            self._calls_ms(self.run.dag) - self._replay(options).calls_ms,
        )

    def moved(self, before: Options, after: Options) -> list[Span]:
        """The calls that would go ahead of the real run under `after`, and not under `before`."""
        was, now = self._replay(before).head_starts, self._replay(after).head_starts
        calls = (span for span in self._shape.spans if span.kind != "step")
        return [span for span in calls if now.get(span.id, 0) > SOONER_MS >= was.get(span.id, 0)]

    def _replay(self, options: Options) -> _Times:
        if options not in self._replays:
            trace, needs = self.run.trace, self._needs(options)
            trace = replace(trace, spans=[replace(span, needs=needs.get(span.id)) for span in trace.spans])
            dag = build(build_tree(trace), "needs")
            done = replay(dag)
            starts = {span: done.reached[at.asked] - done.reached[at.start] for span, at in dag.moments.items()}
            total_ms = min(done.total_ms, trace.total_ms)
            self._replays[options] = _Times(total_ms, self._calls_ms(dag), starts, needs, dag)
        return self._replays[options]

    def _calls_ms(self, dag: Dag, changes: Changes | None = None) -> float:
        calls = {span.id for span in self.run.trace.spans if span.kind != "step"}
        return replay(only_calls(dag, calls), changes).total_ms

    def _needs(self, options: Options) -> dict[int, Needs | None]:
        spans = self._shape.spans
        if self.rehearsal is None:  # in `observe` mode, the trace itself says what a guess would do
            guessed = self._usual if SPECULATE in options else ()
            return {span.id: (span.id in guessed and span.needs_guessing) or span.needs for span in spans}
        needs = self._rehearsed(options, guessing=False)
        if SPECULATE in options:
            needs |= {span: own for span, own in self._rehearsed(options, guessing=True).items() if span in self._usual}
        # With the answers in hand, the scout may have seen more than its rehearsal did.
        for span in spans:
            if span.how == "merged" or (span.how == "early" and not needs.get(span.id)):
                needs[span.id] = span.needs
            elif own := needs.get(span.id):
                needs[span.id] = self._borne_out(span, own)
            elif span.id not in needs and span.id in self._observed:
                needs[span.id] = self._observed[span.id][-1]
        return needs

    def _borne_out(self, span: Span, needs: Needs) -> Needs:
        """A call's needs, without those that it was seen not to wait for, or observed not to need."""
        at = self._shape.positions
        seen = [(spans, spans[at[span.id]]) for spans in self._alike]
        early = [(spans, own) for spans, own in seen if own.how == "early" and (own is span or not own.guessed)]
        after = [each for each in needs.after if all(spans[at[each]].end_ms <= own.start_ms for spans, own in early)]
        from_the_start = [each.after for each in self._observed.get(span.id, ()) if each.since is None]
        return Needs([each for each in after if all(each in found for found in from_the_start)], needs.since)

    def _variant(self, options: Options, guessing: bool) -> Variant:
        """The variant with the most of the chosen functions, and no other."""
        chosen = {option.value for option in options}
        variants = self.rehearsal.variants if self.rehearsal else []
        fitting = (each for each in variants if each.speculate == guessing and chosen.issuperset(each.declared))
        return max(fitting, key=lambda each: len(each.declared), default=Variant([], guessing, {}))

    def _rehearsed(self, options: Options, *, guessing: bool) -> dict[int, Needs | None]:
        variant, spans = self._variant(options, guessing), self._shape.spans
        needs, locations = self._shape.restored(variant.needs), self.run.locations
        declared = [span.id for position, span in enumerate(spans) if position in variant.inside]
        inside = {node.span.id for each in declared if each in locations for node in locations[each].node.walk()}
        effects = [
            span
            for span in spans
            if span.pattern and Option("read_only", span.pattern) not in options and span.id not in inside
        ]
        found: dict[int, Needs | None] = dict.fromkeys(needs)
        for span in spans:
            if span.id in needs and needs[span.id].since != span.id and not any(span is effect for effect in effects):
                waits = (
                    self._not_passed(needs[span.id], needs, effects) if guessing and span.kind == "model" else effects
                )
                before = [each.id for each in waits if each.end_ms <= (span.asked_ms or 0)]
                found[span.id] = Needs(sorted({*needs[span.id].after, *before}), needs[span.id].since)
        return found

    def _not_passed(self, own: Needs, rehearsed: dict[int, Needs], effects: list[Span]) -> list[Span]:
        """The calls that even a guessed model call waits for.

        The scout sees the reply to an undeclared request only in the state that its step returns. And a request off
        the usual route, or a GET that the rehearsal never met, is in code that may have changed the prompt.
        """
        steps = {span_id: location.step for span_id, location in self.run.locations.items()}
        needed = {steps.get(each.id) for each in effects if each.id in own.after}
        return [each for each in self._shape.spans if each.kind != "step" and steps.get(each.id) in needed] + [
            each
            for each in self._shape.spans
            if each.pattern
            and (each.id not in self._usual or (each.pattern.startswith(READING_METHODS) and each.id not in rehearsed))
        ]
