"""Work that was done more than once: the same read again, and attempts that failed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from stepwise.plan.phases import Retry, lost_to, was_sent
from stepwise.plugins import Finding
from stepwise.report.audit.case import Case, Seen, grouped, steps_of
from stepwise.report.study import Study
from stepwise.report.text import counted, duration, listed, printable


def reads(case: Case) -> Iterator[Finding]:
    firsts = {again: first for study in case.studies for again, first in _repeats(study)}
    for calls in case.largest(grouped(firsts, lambda call: (call.span.kind, call.span.name)).values()):
        call, (saving_ms, saving_usd) = calls[0], case.removed(calls)
        if case.inferred:
            fix = "Keep the first result in the state."
        elif call.study.trace.mode != "on":
            fix = 'Keep the first result in the state, or run with mode="on", which merges equal reads.'
        else:
            fix = "Keep the first result in the state. Or, if it only reads, declare it read_only, and it is merged."
        yield Finding(
            code="repeated-read",
            layer="steps",
            message=f"{printable(call.span.name, 60)} is asked the same thing again in {steps_of(calls)}.",
            evidence=f"{counted(len(calls), 'call')} in {case.share_of_runs(calls)} had the arguments and the result "
            f"of an earlier one in {steps_of(firsts[each] for each in calls)}.",
            fix=fix,
            step=call.place.path,
            site=call.site,
            saving_ms=saving_ms,
            saving_usd=saving_usd,
        )


def _repeats(study: Study) -> Iterator[tuple[Seen, Seen]]:
    """Each outermost repeat that really did its work again, with the call that it repeats."""
    earlier: dict[tuple[str, ...], int] = {}
    inside: set[int] = set()
    for key, place in study.places.items():
        span, first_id = place.node.span, place.node.span.repeats
        if study.trace.source and span.kind not in ("step", "model") and span.status == "ok" and span.content:
            asked, got = span.content.get("input"), span.content.get("output")
            first_id = earlier.setdefault((span.kind, span.name, str(asked), str(got)), key) if asked else None
        if span.parent in inside:
            inside.add(key)
        elif first_id != key and first_id and (first := study.places.get(first_id)):
            inside.add(key)
            polled = span.kind == "http" and first.step is place.step and first.node.span.site == span.site
            if not polled and any(was_sent(node.span) for node in place.node.walk() if not node.children):
                yield Seen(study, place), Seen(study, first)


def retries(case: Case) -> Iterator[Finding]:
    found = {Seen(study, study.places[each.node.span.id]): each for study in case.studies for each in study.retries}
    for group in case.largest(grouped(found, lambda seen: (seen.place.path, seen.span.name)).values()):
        yield _retried(case, {seen: found[seen] for seen in group})


def _retried(case: Case, found: dict[Seen, Retry]) -> Finding:
    first, by_run = next(iter(found)), grouped(found, lambda seen: seen.study)
    lost = {study: lost_to([found[seen] for seen in group]) for study, group in by_run.items()}
    spans = [(Seen(study, study.places[key]), ms) for study in lost for key, ms in lost[study].items()]
    errors = Counter(seen.span.error for seen, _ in spans if seen.span.error)
    times, lost_ms = sum(retry.times for retry in found.values()), sum(ms for _, ms in spans)
    wasted = (seen for seen, ms in spans if ms >= seen.node.work)
    subject = "The step" if first.span.kind == "step" else f"{printable(first.span.name, 60)} in"
    return Finding(
        code="retries",
        layer="steps",
        message=f"{subject} {steps_of([first])} fails and is tried again.",
        evidence=f"{times:,} {'retry' if times == 1 else 'retries'} in {case.share_of_runs(found)}"
        + (f" took {duration(lost_ms)} in all, pauses included" if lost_ms else "")
        + (f", after {listed(errors)}." if errors else "."),
        fix="Remove the cause. For a rate limit, send less at once or add a second endpoint; for a malformed answer, "
        "ask for structured output. Let only one layer retry.",
        step=first.place.path,
        site=first.site,
        saving_ms=case.shortened_ms(spans),
        saving_usd=case.mean_usd(seen.study.cost([seen.span.id]) for seen in wasted),
    )
