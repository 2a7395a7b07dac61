"""What each call waited for, gathered over a run's passes and written into its trace.

An answer carries no mark once it is known, so the scout sees a dependency only while its answer is pending. When a
call could have started is taken to depend on all the others too. `data_needs` tells which of them it really used.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from stepwise.calls.table import Entry
from stepwise.lookahead.data_needs import DataNeeds, Sighting
from stepwise.lookahead.simulate.prediction import Prediction
from stepwise.runtime.errors import warn_once
from stepwise.scout.findings import Obstacle, PredictedCall
from stepwise.trace.decisions import ahead, offers
from stepwise.trace.decisions.scout import CANNOT_FOLLOW
from stepwise.trace.model import Decision, Needs, Span

if TYPE_CHECKING:
    from stepwise.lookahead.tracking import Tracker
    from stepwise.run.state import ActualCall

MAX_RECORDS = 20_000
LIFTABLE = ("effect", "not-understood", "no-source", "handler", "sleep", "store")


@dataclass(slots=True)
class _Record:
    after: set[Hashable] = field(default_factory=set)
    cause: Any = None  # the step, call or answer at which it was first seen, or stopped being stuck
    stuck: bool = False  # it waits for the real run, and not for answers alone
    unheld: tuple[_Record, Obstacle] | None = None  # as it stood when only an obstacle kept it back


def decision_of(obstacle: Obstacle) -> Decision:
    return Decision(
        obstacle.code,
        False,
        obstacle.step,
        obstacle.reason,
        obstacle.site and str(obstacle.site),
        obstacle.fix,
    )


def why_not(call: PredictedCall) -> Obstacle | None:
    """What keeps a call from going early, apart from the answers that its arguments need."""
    if call.request.declined:
        code, reason, fix = call.request.declined
        return Obstacle(code, reason, call.step, call.site, fix)
    if any(not limit.calls for limit in call.limits):
        return Obstacle(
            "rate-limiter",
            "it is behind a lock, semaphore or pool that other runs share",
            call.step,
            call.site,
        )
    if call.varies and not call.held:
        return Obstacle(
            "varies",
            "its arguments hold a time, a random value or something else that is not known ahead",
            call.step,
            call.site,
        )
    return call.held


def needed(call: PredictedCall) -> Obstacle:
    steps = sorted({uid[0][1] for uid in call.needs - call.checks})  # type: ignore[index]
    sources = ", ".join(step for step in steps if step != call.step) or "an earlier call of this step"
    return Obstacle("needs-answer", f"it needs an answer from {sources}", call.step, call.site)


class Dependencies:
    """One run's. Passes and the start of a plan add to it, and the end of the run takes what they found."""

    def __init__(self, tracker: Tracker, calls: list[ActualCall]) -> None:
        self.tracker, self.run, self.made, self.uids = tracker, tracker.run, calls, tracker.uids
        self.sightings: dict[Hashable, Sighting] = {}
        self.records: tuple[dict[Hashable, _Record], ...] = {}, {}  # without guesses, and with them
        self.passes = [0, 0]  # likewise
        self.obstacles: dict[Any, Obstacle] = {}  # those worth a decision, each once
        self.met: set[tuple[str, Any]] = set()  # the code and site of every obstacle
        self.ruled_out: set[str] = set()  # the steps whose code no fix may declare
        self.waiting: dict[Any, PredictedCall] = {}  # by step, its first call that needs another step's answer

    def note(self, prediction: Prediction, cause: Any) -> None:
        records, first = self.records[prediction.guessing], not self.passes[prediction.guessing]
        self.passes[prediction.guessing] += prediction.moves > 0
        # An answer that came before the first pass was never seen pending, so any call may have used it.
        known = {self.uids.get(made) for made in self.made if made.entry.ended} if first else set()
        known -= {call.uid for call in prediction.calls if call.answer is None} if known else set()
        if len(records) < MAX_RECORDS and not prediction.guessing:
            self._sight(prediction)
        for call in prediction.calls if len(records) < MAX_RECORDS else ():
            if call.noted:
                continue
            call.noted, obstacle = True, why_not(call)
            stuck = obstacle is not None and not (obstacle.code == "undecided" and obstacle.needs)
            if (record := records.get(call.uid)) is None:
                sibling = records.get((*call.uid[:2], -1))
                record = records[call.uid] = (
                    _Record(set(sibling.after), sibling.cause, sibling.stuck)
                    if sibling
                    else _Record(set(known), None if first else cause)
                )
            record.after |= call.needs | (obstacle.needs if obstacle else frozenset())
            if obstacle and obstacle.code in LIFTABLE and call.request.key and not record.unheld:
                record.unheld = _Record(record.after - obstacle.needs, record.cause), obstacle
            record.cause, record.stuck = cause if record.stuck and not stuck else record.cause, stuck
            if not prediction.guessing and call.behind and not call.made:
                if obstacle:
                    self.obstacles.setdefault(obstacle[:4], obstacle)
                elif any(uid[0] != call.uid[0] for uid in call.needs - call.checks):  # type: ignore[index]
                    self.waiting.setdefault(call.step, call)
        if not prediction.guessing:
            self.ruled_out |= offers.steps_ruled_out(prediction.obstacles)
            self.met.update((obstacle.code, obstacle.site) for obstacle in prediction.obstacles)
            self.obstacles.update(
                (obstacle[:4], obstacle) for obstacle in prediction.obstacles if obstacle.code != "effect"
            )

    def _sight(self, prediction: Prediction) -> None:
        if not (new := [call for call in prediction.calls if not call.noted]):
            return
        recorder, calls = self.run.recorder, prediction.calls
        late = any(call.answer is not None for call in calls) or any(span.got_ms for span in recorder.trace.spans)
        pending, now = {call.uid for call in calls if call.answer is None} if late else None, recorder.now()
        for call in new:
            if (seen := self.sightings.get(call.uid)) is None:
                earlier = self.sightings.get((*call.uid[:2], -1))  # the same call, before its branch was decided
                seen = self.sightings[call.uid] = Sighting(pending)
                if earlier and earlier.pending is None:
                    seen.pending, seen.needs, seen.opaque = None, set(earlier.needs), earlier.opaque
            seen.needs |= call.needs - call.checks
            seen.opaque |= call.varies and not call.request.declined
            seen.known_ms = seen.known_ms or (now if call.request.key else None)
            seen.concurrent = call.concurrent and not call.limits

    def close(self, objections: dict[Hashable, Obstacle], *, finished: bool) -> None:
        recorder = self.run.recorder
        late = {self.uids.get(made) for made in self.made if not made.entry.early}
        held = [objection for uid, objection in list(objections.items()) if uid in late]
        obstacles = *self.obstacles.values(), *held, *map(needed, self.waiting.values())
        for obstacle in offers.vetted(map(decision_of, obstacles), self.ruled_out):
            if finished and obstacle.code == "raises":  # the run has shown that the scout was wrong
                obstacle = CANNOT_FOLLOW.at(obstacle.step, obstacle.site)
            recorder.decide(obstacle)
            if obstacle.code == "no-source":
                warn_once("no source", f"{obstacle.reason}, so calls after it wait for it. {obstacle.fix}")
        spans: dict[Hashable, list[int]] = {}
        for made in self.made:
            if isinstance(own := self.uids.get(made), tuple):
                for uid in (own, (*own[:2], -1)):
                    spans.setdefault(uid, []).append(made.span.id)
        for made in self.made:
            span, first = made.span, made.entry.span
            if span.how == "merged":
                span.needs = Needs([first.id] if first else [])
                recorder.decide(ahead.MERGED.filled(call=span.name).at(made.step.name, span.site))
                continue
            span.needs, span.needs_guessing = (
                self._needs(records.get(self.uids.get(made)), span, spans) for records in self.records
            )
            if (record := self.records[0].get(self.uids.get(made))) and record.unheld:
                span.needs_unheld, site = self._needs(record.unheld[0], span, spans), record.unheld[1].site
                span.held_at = site and str(site)
            if span.guessed:
                span.needs = span.needs_guessing
            if span.how == "early" and span.needs is None:
                span.needs = Needs(
                    [
                        other.span.id
                        for other in self.made
                        if other.span.end_ms <= span.start_ms and other.span.id < span.id
                    ][-8:]
                )
        self.run.guarded(lambda: DataNeeds(self.tracker, self.made, spans).write(self.sightings))

    def _needs(self, record: _Record | None, span: Span, spans: dict[Hashable, list[int]]) -> Needs | None:
        if record is None or record.stuck:
            return None
        after = {number for uid in record.after for number in spans.get(uid, ()) if number < span.id}
        cause = record.cause.span if record.cause else None
        if cause is None or cause is span:
            return Needs(sorted(after)) if cause is None else None
        if isinstance(record.cause, Entry):
            return Needs(sorted(after | ({cause.id} if cause.id < span.id else set())))
        return Needs(sorted(after), cause.id) if cause.id < span.id else None
