"""One run's report, as data. The terminal view and `--json` both print this."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from stepwise.plan.timing import timing
from stepwise.plan.tree import Tree, grow
from stepwise.report.served import Serving, serving
from stepwise.report.steps import Step, Tokens, count_tokens, rows, tokens
from stepwise.trace.model import Decision, Trace


@dataclass(frozen=True)
class Leg:
    """A step's share of the floor."""

    id: int
    name: str
    ms: float


@dataclass(frozen=True)
class Wasted:
    calls: int
    tokens: Tokens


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
class Summary:
    id: str
    graph: str
    started_at: float
    mode: str
    speculate: bool
    latency: str
    tenant: str | None
    status: str
    error: str | None
    total_ms: float
    floor_ms: float
    saved_ms: float
    scout_ms: float
    tokens: Tokens
    early_calls: int
    merged_calls: int
    wasted: Wasted
    serving: Serving
    estimates: Estimates
    resumed: bool
    resumes: Resumes | None
    critical_path: list[Leg]
    steps: list[Step]
    decisions: list[Decision]
    warnings: list[str]

    def to_json(self) -> str:
        return json.dumps(asdict(self, dict_factory=_rounded), indent=2)


def summarise(trace: Trace, *, paused: Trace | None = None, warnings: Sequence[str] = ()) -> Summary:
    """`paused` is the run that this one resumes."""
    tree = grow(trace)
    times, total = timing(tree), tree.root.got
    spent: dict[int, list[int]] = {}
    count_tokens(tree.root, spent)
    steps = rows(tree.root, times.critical_path, spent)
    return Summary(
        id=trace.id,
        graph=trace.graph,
        started_at=trace.started_at,
        mode=trace.mode,
        speculate=trace.speculate,
        latency=trace.latency,
        tenant=trace.tenant,
        status=trace.status,
        error=trace.error,
        total_ms=total,
        floor_ms=times.floor_ms,
        saved_ms=times.plain_ms - total,
        scout_ms=trace.scout_ms,
        tokens=tokens(list(tree.root.walk()), spent),
        early_calls=sum(span.how == "early" for span in trace.spans),
        merged_calls=sum(span.how == "merged" for span in trace.spans),
        wasted=_wasted(tree),
        serving=serving(trace),
        estimates=Estimates(
            times.plain_ms,
            None if times.on_ms is None else total - times.on_ms,
            None if times.speculate_ms is None else total - times.speculate_ms,
        ),
        resumed=trace.resumed,
        resumes=_resumes(paused, trace) if paused else None,
        critical_path=_legs(steps, times.critical_path),
        steps=steps,
        decisions=trace.decisions,
        warnings=[*warnings, *tree.warnings],
    )


def _wasted(tree: Tree) -> Wasted:
    spent: dict[int, list[int]] = {}
    for node in tree.wasted:
        count_tokens(node, spent)
    nodes = [inner for node in tree.wasted for inner in node.walk()]
    ids = {node.span.id for node in nodes}
    return Wasted(sum(node.span.parent not in ids for node in tree.wasted), tokens(nodes, spent))


def _resumes(paused: Trace, trace: Trace) -> Resumes:
    gap_ms = (trace.started_at - paused.started_at) * 1000 - paused.total_ms
    return Resumes(paused.id, paused.total_ms, max(gap_ms, 0.0))


def _legs(steps: list[Step], path: dict[int, float]) -> list[Leg]:
    critical = [step for step in steps if step.critical]
    owners = {call.id: step for step in critical for call in step.calls}
    owners |= {step.id: step for step in critical if step.id}
    shares: dict[int, Leg] = {}
    for span_id, ms in path.items():
        if step := owners.get(span_id):
            shares[step.id] = Leg(step.id, step.name, ms + (shares[step.id].ms if step.id in shares else 0.0))
    return list(shares.values())


def _rounded(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    return {name: round(value, 3) if isinstance(value, float) else value for name, value in fields}
