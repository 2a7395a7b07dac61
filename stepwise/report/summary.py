"""One run's report, as data. The terminal view and `--json` both print this."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from stepwise.analysis.data import unknown
from stepwise.analysis.timing import timing
from stepwise.analysis.whatif import Conditions
from stepwise.plugins import Finding
from stepwise.report import declined, focus, verdict
from stepwise.report.analysed import AnalysedRun
from stepwise.report.served import ServingSummary, serving
from stepwise.report.steps import StepRow, TokenCounts, rows, tokens
from stepwise.report.text import to_json
from stepwise.settings import options
from stepwise.trace.model import Decision, Trace
from stepwise.trace.prices import Prices

MAX_INDENTED_STEPS = 1_000  # indenting is five times slower, and nobody reads that much


@dataclass(frozen=True)
class CriticalStep:
    """A step on the critical path, and its share of the floor."""

    id: int
    name: str
    ms: float


@dataclass(frozen=True)
class Wasted:
    calls: int
    tokens: TokenCounts
    uncounted_calls: int  # model calls that reported no tokens, as when they were cancelled. They may still be billed


@dataclass(frozen=True)
class Estimates:
    plain_ms: float
    on_saves_ms: float | None  # this and the next only for a run in `observe` mode
    speculate_saves_ms: float | None


@dataclass(frozen=True)
class Resumes:
    id: str
    total_ms: float
    person_ms: float  # from the pause to this run's start; in neither total


@dataclass(frozen=True)
class WhatIf:
    """How a predicted run compares with the recorded one."""

    conditions: Conditions
    recorded_ms: float
    added_ms: float
    recorded_cost_usd: float | None
    wait_in_service_times: float | None


@dataclass(frozen=True)
class Summary:
    id: str
    graph: str
    started_at: float
    mode: str
    source: str | None  # the tool that recorded it, if not stepwise
    dependencies: Literal["recorded", "inferred"]
    speculate: bool
    latency: str
    tenant: str | None
    status: str
    error: str | None
    total_ms: float
    response_ms: float | None
    first_token_ms: float | None
    first_token_at: Literal["caller", "model"] | None  # where it was measured
    answered_by: str | None
    floor_ms: float  # an upper bound, unless `unknown_dependencies` is 0
    unknown_dependencies: int  # calls and slow steps that are only assumed to need what came before them
    saved_ms: float
    scout_ms: float
    split: verdict.Split
    vendors: list[verdict.ModelLatency]
    tokens: TokenCounts
    cost_usd: float | None
    unpriced: dict[str, int]
    early_calls: int
    merged_calls: int
    wasted: Wasted
    serving: ServingSummary
    estimates: Estimates
    resumed: bool
    resumes: Resumes | None
    slowest_step: focus.SlowestStep | None
    failure: focus.FailedSpan | None
    critical_path: list[CriticalStep]
    steps: list[StepRow]
    decisions: list[Decision]
    warnings: list[str]
    findings: list[Finding] = field(default_factory=list)
    whatif: WhatIf | None = None

    def to_json(self) -> str:
        return to_json(self, indent=len(self.steps) <= MAX_INDENTED_STEPS)


def summarise(
    trace: Trace | AnalysedRun,
    *,
    paused: Trace | None = None,
    warnings: Sequence[str] = (),
    findings: Sequence[Finding] = (),
) -> Summary:
    """The report of one run. `paused` is the run that this one resumes."""
    run = trace if isinstance(trace, AnalysedRun) else AnalysedRun(trace, Prices(options.load()))
    trace = run.trace
    tree, answer = run.tree, verdict.answer(run)
    times, total = timing(tree), tree.root.got
    steps = rows(run, times.critical_path)
    at_model = answer.first_token_ms if answer else None
    return Summary(
        id=trace.id,
        graph=trace.graph,
        started_at=trace.started_at,
        mode=trace.mode,
        source=trace.source,
        dependencies="inferred" if trace.source else "recorded",
        speculate=trace.speculate,
        latency=trace.latency,
        tenant=trace.tenant,
        status=trace.status,
        error=trace.error,
        total_ms=total,
        response_ms=answer.response_ms if answer else None,
        first_token_ms=at_model if trace.first_token_ms is None else trace.first_token_ms,
        first_token_at="caller" if trace.first_token_ms is not None else None if at_model is None else "model",
        answered_by=answer.step if answer else None,
        floor_ms=times.floor_ms,
        unknown_dependencies=len(unknown(tree)),
        saved_ms=times.plain_ms - total,
        scout_ms=trace.scout_ms,
        split=verdict.split(run),
        vendors=verdict.vendors(run),
        tokens=tokens(list(tree.root.walk()), run.tokens),
        cost_usd=run.bill.usd,
        unpriced=run.bill.unpriced,
        early_calls=sum(span.how == "early" for span in trace.spans),
        merged_calls=sum(span.how == "merged" for span in trace.spans),
        wasted=_wasted(run),
        serving=serving(trace),
        estimates=Estimates(
            times.plain_ms,
            None if times.on_ms is None else total - times.on_ms,
            None if times.speculate_ms is None else total - times.speculate_ms,
        ),
        resumed=trace.resumed,
        resumes=_resumes(paused, trace) if paused else None,
        slowest_step=focus.slowest(run, times),
        failure=focus.failure(run),
        critical_path=_critical_steps(steps, times.critical_path),
        steps=steps,
        decisions=declined.reported(run),
        warnings=[*warnings, *tree.warnings],
        findings=list(findings),
    )


def _wasted(run: AnalysedRun) -> Wasted:
    tree = run.tree
    nodes = [inner for node in tree.wasted for inner in node.walk()]
    ids = {node.span.id for node in nodes}
    uncounted = sum(node.span.kind == "model" and node.span.id not in run.tokens for node in tree.wasted)
    return Wasted(sum(node.span.parent not in ids for node in tree.wasted), tokens(nodes, run.tokens), uncounted)


def _resumes(paused: Trace, trace: Trace) -> Resumes:
    gap_ms = (trace.started_at - paused.started_at) * 1000 - paused.total_ms
    return Resumes(paused.id, paused.total_ms, max(gap_ms, 0.0))


def _critical_steps(steps: list[StepRow], path: dict[int, float]) -> list[CriticalStep]:
    critical = [step for step in steps if step.critical]
    owners = {call.id: step for step in critical for call in step.calls}
    owners |= {step.id: step for step in critical if step.id}
    shares: dict[int, CriticalStep] = {}
    for span_id, ms in path.items():
        if step := owners.get(span_id):
            shares[step.id] = CriticalStep(step.id, step.name, ms + (shares[step.id].ms if step.id in shares else 0.0))
    return list(shares.values())
