"""Calls that ran one after another, though the later did not need the earlier."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from stepwise.analysis.dag import WAIT, Dag, build, replay
from stepwise.analysis.phases import held_ms
from stepwise.plugins import Finding
from stepwise.report.analysed import AnalysedRun
from stepwise.report.audit.graph_runs import GraphRuns, Occurrence, grouped, sample, steps_of
from stepwise.report.text import counted

WORTH = 0.03  # of a run's total


def sequential(audited: GraphRuns) -> Iterator[Finding]:
    """Find independent calls that ran in sequence. Runs whose calls went early or queued have nothing to gain."""
    spans = (span for run in audited.runs for span in run.trace.spans)
    helped = any(span.how in ("early", "wasted") or held_ms(span) for span in spans)
    unhelped = [
        run
        for run in audited.runs
        if not (helped and run.trace.mode == "on") and any(span.needs for span in run.trace.spans)
    ]
    gains = {run: _gain(run, build(run.tree, "needs")) for run in sample(unhelped)}
    if not (calls := max((moved for _, moved in gains.values()), key=len, default=[])):
        return
    if audited.inferred:
        why = "quoted nothing of the answers just before them. That is inferred: check it in the code"
        fix = "Wrap the graph with stepwise.wrap, which proves it before it overlaps them, or run them side by side."
    else:
        why = "had all their arguments before the calls ahead of them ended"
        fix = 'Run with mode="on" and call_ahead=True, the defaults, and they start together.'
    yield Finding(
        code="independent-steps",
        layer="steps",
        message=f"Independent calls run one after another in {steps_of(calls)}.",
        evidence=f"In run {calls[0].run.trace.id[:8]}, {counted(len(calls), 'call')} {why}.",
        fix=fix,
        step=calls[0].location.path,
        site=calls[0].site,
        saving_ms=audited.mean_ms(unhelped, lambda run: gains[run][0]),
    )


def held(audited: GraphRuns) -> Iterator[Finding]:
    """One finding for each line of the user's that kept calls from going early."""
    kept = audited.where(lambda span: span.needs_unheld and span.held_at)
    # A model that is told a tool's result must not hear it before the tool has acted.
    movable = (call for call in kept if not (call.outline and call.outline.last == "tool"))
    for calls in audited.largest(grouped(movable, lambda call: call.span.held_at).values()):
        yield from _held(audited, calls)


def _held(audited: GraphRuns, calls: list[Occurrence]) -> Iterator[Finding]:
    site, by_run = calls[0].span.held_at, grouped(calls, lambda call: call.run)

    def saving(run: AnalysedRun) -> float:
        return _gain(run, build(run.tree, "ran", freed={call.span.id for call in by_run[run]}))[0]

    if not (saving_ms := audited.mean_ms(by_run, saving)):
        return
    shown = (each for run in by_run for each in audited.vetoes.decisions(run.trace))
    declined = (each for each in shown if each.site == site and not each.applied)
    cause = max(declined, key=lambda decision: decision.fix is not None, default=None)
    but = f", but {cause.reason}" if cause else ""
    move = "If the calls after it do not depend on it, move it after them"
    # If it is only declared, a check on its result or a new destination may still hold the calls.
    declare = "Declaring it may save less or nothing, so first see whether `stepwise suggest` offers this"
    yield Finding(
        code="held-calls",
        layer="steps",
        message=f"One line holds back independent calls in {steps_of(calls)}.",
        evidence=f"In {audited.share_of_runs(calls)} their arguments were ready{but}.",
        fix=f"{move}. {declare}:\n{cause.fix}" if cause and cause.fix else f"{move}.",
        step=cause.step if cause else calls[0].location.path,
        site=site,
        saving_ms=saving_ms,
    )


def _gain(run: AnalysedRun, sooner: Dag) -> tuple[float, list[Occurrence]]:
    """The saving, and the calls that move. It counts only if calls overlap, and not just the code between them."""
    locations = run.locations
    calls = {
        key for key, location in locations.items() if location.node.span.kind != "step" and not location.node.children
    }
    was, now = (replay(only_calls(dag, calls)) for dag in (run.dag, sooner))
    saving_ms = run.ran.total_ms - replay(sooner).total_ms
    if min(saving_ms, was.total_ms - now.total_ms) <= WORTH * was.total_ms or saving_ms <= WORTH * run.ran.total_ms:
        return 0.0, []
    return saving_ms, [
        Occurrence(run, location)
        for key, location in locations.items()
        if key in calls
        and (location.node.span.needs or location.node.span.needs_unheld)
        and _goes_early(run, sooner, key, was.reached, now.reached)
    ]


def only_calls(dag: Dag, calls: set[int]) -> Dag:
    """The DAG in which nothing takes time but the work of these calls."""
    edges = [e if e.ms <= 0 or (e.span in calls and e.part != WAIT) else e._replace(ms=0.0) for e in dag.edges]
    return replace(dag, edges=edges)


def _goes_early(run: AnalysedRun, sooner: Dag, call: int, was: list[float], now: list[float]) -> bool:
    """Whether it starts before the real run would ask for it."""
    asked, start, _, _ = sooner.moments[call]
    return now[start] < min(now[asked], was[run.dag.moments[call].start]) - 1e-6
