"""What to change, from recorded runs. The built-in findings arrive by the same hook as a plugin's.

A saving is for one run: the affected calls are shortened, the run's DAG is replayed, and the gain is averaged over all
the audited runs of that graph. Each is estimated alone, so they do not add up.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal

from stepwise import plugins
from stepwise.plugins import Finding
from stepwise.report.advice import LAYERS
from stepwise.report.analysed import AnalysedRun, AnalysedTraces
from stepwise.report.audit import context, decisions, discarded, distance, independent, repeated, unsplit, waiting
from stepwise.report.audit.graph_runs import GraphRuns, grouped
from stepwise.report.figures import identity
from stepwise.settings import options
from stepwise.trace.model import Trace
from stepwise.trace.prices import Prices

FINDERS = (
    independent.sequential,
    independent.held,
    repeated.reads,
    repeated.retries,
    discarded.unused_answers,
    decisions.fixed,
    decisions.turned_off,
    context.system_prompt,
    context.cache_misses,
    context.growing_history,
    context.unused_tools,
    context.changing_prefix,
    unsplit.unsplit_system_prompt,
    distance.far,
    waiting.unbatched,
    waiting.single_embeddings,
    waiting.nobody_waits,
    waiting.no_budget,
)


def audit(traces: Sequence[Trace], *, by: Literal["time", "money"] = "time") -> list[Finding]:
    """All findings, layer by layer, with the largest saving first within each layer."""
    order = list(LAYERS)

    def rank(finding: Finding) -> tuple[float, ...]:
        gains = -(finding.saving_ms or 0), -(finding.saving_usd or 0)
        return order.index(finding.layer if finding.layer in order else "other"), *gains[:: 1 if by == "time" else -1]

    return sorted(plugins.findings(traces), key=rank)


def stepwise_findings(traces: Sequence[Trace]) -> Iterator[Finding]:
    settings = options.load()
    prices = Prices(settings)
    runs = traces.runs if isinstance(traces, AnalysedTraces) else [AnalysedRun(trace, prices) for trace in traces]
    oldest_first = sorted(runs, key=lambda run: run.trace.started_at)
    for (graph, *_), runs in grouped(oldest_first, lambda run: identity(run.trace)).items():
        slowest_ms = max(run.trace.total_ms for run in oldest_first if run.trace.graph == graph)
        audited = GraphRuns(graph, runs, settings, slowest_ms)
        yield from (replace(finding, graph=graph, runs=len(runs)) for find in FINDERS for finding in find(audited))
