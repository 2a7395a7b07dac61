"""Pairs a pass's predicted calls with the spans of the real run, and says what each span would have waited for.

Calls are paired within one visit to a step, by kind and in order. A loop over a pending answer is predicted once,
so that call stands for all the spans between its neighbours.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple

from stepwise.calls.spec import CallSpec
from stepwise.lookahead.dependencies import why_not
from stepwise.scout.findings import PredictedCall
from stepwise.trace.decisions.offers import READING_METHODS
from stepwise.trace.model import Needs, Span

Visit = tuple[str, int]  # a step's name, and how many times it had run before
Pair = tuple[list[PredictedCall], list[Span]]
MadeBy = Callable[[str], Callable[[Span], bool]]  # for a function's bare name, whether it made a call


class RealCall(NamedTuple):
    span: Span
    visit: Visit
    destination: Hashable  # None where the rule on new destinations does not apply


def real_calls(spans: list[Span], requests: dict[int, CallSpec]) -> list[RealCall]:
    """The calls that could go early. `requests` holds, by span id, those that went through the call table."""
    visits: dict[int | None, Visit] = {}
    count: Counter[str] = Counter()
    calls = []
    for span in spans:
        visits[span.id] = (span.name, count[span.name]) if span.kind == "step" else visits.get(span.parent, ("", 0))
        count[span.name] += span.kind == "step"
        if request := requests.get(span.id):
            places = tuple(each.without_model_at_a_provider() for each in request.destinations or ())
            calls.append(RealCall(span, visits[span.id], None if request.declared else places or None))
        elif span.how != "wasted" and (span.kind == "tool" or span.name.startswith(READING_METHODS)):
            calls.append(RealCall(span, visits[span.id], None))
    return calls


class Matching:
    """One pass's calls, paired with the real ones.

    Fields:
        misfits: how many calls of either side have no partner.
        _spans: by the uid of a predicted call, the spans that it stands for.
    """

    def __init__(self, predicted: list[PredictedCall], real: list[RealCall], made_by: MadeBy):
        self._predicted, self._real = predicted, {call.span.id: call for call in real}
        self._spans: dict[Hashable, list[Span]] = {}
        self._calls: dict[int, list[PredictedCall]] = {}
        for calls, spans in _pairs(predicted, real, made_by):
            for call in calls:
                self._spans.setdefault(call.uid, []).extend(spans)
            self._calls |= dict.fromkeys((span.id for span in spans), calls)
        unmade = sum(call.certain and call.uid not in self._spans for call in predicted)
        self.misfits = unmade + sum(call.span.kind != "tool" and call.span.id not in self._calls for call in real)

    def spans_of(self, uids: Iterable[Hashable]) -> set[int]:
        return {span.id for uid in uids for span in self._spans.get(uid, ())}

    def declared_code(self) -> list[int]:
        """The spans that would be part of a `read_only` function's call."""
        return [span_id for span_id, calls in self._calls.items() if calls[0].request.transparent]

    def needs(self, *, guessing: bool) -> dict[int, Needs]:
        """By the id of each paired span. One that waits for the real run has itself as its `since`."""
        passed: dict[tuple[int, int], int] = {}  # by count of obstacles, the first span after them
        for span_id, calls in sorted(self._calls.items()):
            passed.setdefault(calls[0].obstacles, span_id)
        return {span_id: self._needs_of(span_id, passed, guessing) or Needs([], span_id) for span_id in self._calls}

    def _needs_of(self, span_id: int, passed: dict[tuple[int, int], int], guessing: bool) -> Needs | None:
        after: set[int] = set()
        since = 0
        for call in self._calls[span_id]:
            obstacle = why_not(call)
            decided = obstacle is None or (obstacle.code == "undecided" and obstacle.needs)
            # A guess passes an effect, but a request that is not known in full may hold that effect's result.
            if not decided or (call.hold.effect and not call.request.key):
                if call.request.declined or not any(call.hold):
                    return None
                since = max(since, passed.get(call.obstacles, span_id))
            if (answers := self._answers(call.needs | (obstacle.needs if obstacle else frozenset()))) is None:
                return None
            after |= answers | self._looped_before(call)
            if call.request.kind == "function":  # its own requests come one after another
                after.update(span.id for span in self._spans[call.uid])
        if not guessing:
            since, screening = self._destination_rule(span_id, since)
            after |= screening
        return Needs(sorted(each for each in after if each < span_id), since or None) if since < span_id else None

    def _looped_before(self, call: PredictedCall) -> set[int]:
        """A request that is not known in full may be built from what a loop of unknown length gathered in its step."""
        if call.request.key or not call.certain:
            return set()
        earlier = self._predicted[: self._predicted.index(call)]
        return self.spans_of(each.uid for each in earlier if not each.certain and each.uid[0] == call.uid[0])

    def _answers(self, uids: frozenset[Hashable], depth: int = 8) -> set[int] | None:
        """The spans of these calls. A declared function that left no span stands for what it needs itself."""
        found: set[int] = set()
        for uid in uids:
            if uid in self._spans:
                found.update(span.id for span in self._spans[uid])
            for call in (call for call in self._predicted if call.uid == uid and uid not in self._spans):
                untraced = call.request.kind == "function" and not call.held
                if (call.certain and not untraced) or not depth:
                    return None
                if (inner := self._answers(call.needs - {uid}, depth - 1)) is None:
                    return None
                found |= inner
        return found

    def _destination_rule(self, span_id: int, since: int) -> tuple[int, set[int]]:
        """Safety rule 2: the real run's first call to this destination, and the model calls that may screen this."""
        span, _, destination = self._real[span_id]
        if destination is None:
            return since, set()
        first = min(each for each, call in self._real.items() if call.destination == destination)
        models = (call for call in self._real.values() if call.span.kind == span.kind == "model")
        return max(since, first), {call.span.id for call in models if call.destination != destination}


def _pairs(predicted: list[PredictedCall], real: list[RealCall], made_by: MadeBy) -> Iterator[Pair]:
    tasks: defaultdict[str, dict[Hashable, int]] = defaultdict(dict)
    groups: defaultdict[tuple[Visit, str], list[PredictedCall]] = defaultdict(list)
    for call in predicted:
        task, request = call.uid[0], call.request
        visit = call.step, tasks[call.step].setdefault(task, len(tasks[call.step]))
        if not call.is_step:
            groups[visit, f"function {request.name}" if request.kind == "function" else request.kind].append(call)
    left = list(real)
    for (visit, sort), calls in sorted(groups.items(), key=lambda group: " " not in group[0][1]):  # functions first
        kind, _, name = sort.partition(" ")
        own = [call.span for call in left if call.visit == visit]
        if kind == "function":
            is_inside = made_by(name)
            spans = [span for span in own if is_inside(span) or (span.kind, span.name) == (kind, name)]
            left = [call for call in left if not any(call.span is span for span in spans)]
            each, odd = divmod(len(spans), len(calls))
            if each and not odd:
                yield from (([call], spans[at * each : (at + 1) * each]) for at, call in enumerate(calls))
            continue
        spans = [span for span in own if span.kind == kind]
        yield from _in_order(calls, spans) or _by_site(calls, spans)


def _in_order(calls: list[PredictedCall], spans: list[Span]) -> list[Pair]:
    """The certain calls at both ends take one span each, and the calls between them share the rest."""
    doubtful = [at for at, call in enumerate(calls) if not call.certain]
    if not doubtful:
        return [([call], [span]) for call, span in zip(calls, spans, strict=True)] if len(calls) == len(spans) else []
    lead, trail = doubtful[0], len(calls) - 1 - doubtful[-1]
    if len(spans) < lead + trail:
        return []
    middle = slice(lead, len(spans) - trail)
    ends = [*zip(calls[:lead], spans, strict=False), *zip(calls[doubtful[-1] + 1 :], spans[middle.stop :], strict=True)]
    return [*(([call], [span]) for call, span in ends), (calls[lead : doubtful[-1] + 1], spans[middle])]


def _by_site(calls: list[PredictedCall], spans: list[Span]) -> Iterator[Pair]:
    """For a step that also made calls which the scout could not see."""
    for site in dict.fromkeys(call.site for call in calls if call.site):
        lines = {f"{site.file}:{line}" for line in range(site.line, site.end_line + 1)}
        yield from _in_order([call for call in calls if call.site == site], [s for s in spans if s.site in lines])
