"""The few settings that would pay, from recorded runs. Each is offered only if a replay of the runs shows a gain.

| Module | Job |
|---|---|
| `calling_ahead` | Request patterns, functions and `speculate`, which interact, and so are chosen together |
| `replaying` | How long a run would have taken under some of those |
| `learning`, `serving` | `learn` for a step; a route; a latency class |
| `accepting` | Writing one into `stepwise.toml` |

`trace.decisions.offers` has the rule for what is never offered.
"""

from __future__ import annotations

from collections.abc import Sequence

from stepwise.report.analysed import AnalysedRun
from stepwise.report.audit.graph_runs import GraphRuns, grouped
from stepwise.report.figures import identity
from stepwise.report.suggest import calling_ahead, learning, serving
from stepwise.report.suggest.suggestion import Advice
from stepwise.settings.options import Settings
from stepwise.trace.decisions.offers import Vetoes
from stepwise.trace.model import Trace
from stepwise.trace.prices import Prices


def suggest(traces: Sequence[Trace], settings: Settings, *, by_money: bool = False) -> Advice:
    traffic = [trace for trace in traces if trace.measured_saving_ms is None]
    own = sorted((trace for trace in traffic if not trace.source), key=lambda trace: trace.started_at)
    prices, advice = Prices(settings), Advice(runs=len(traffic))
    runs = [AnalysedRun(trace, prices) for trace in own]
    if len(traffic) < len(traces):
        advice.notes.append("Runs made by `stepwise compare` are not the app's traffic, so they are left out.")
    if len(own) < len(traffic):
        advice.notes.append("Another tool's traces do not show what a call waited for, so they are left out.")
    # A declaration holds for every graph that reads the file, so what any run of any of them shows can rule it out.
    vetoes = Vetoes(trace for trace in traces if not trace.source)
    graphs = [
        GraphRuns(name, its, settings) for (name, *_), its in grouped(runs, lambda run: identity(run.trace)).items()
    ]
    for graph in graphs:
        calling_ahead.advise(advice, graph, vetoes)
        learning.advise(advice, graph, vetoes)
        serving.advise(advice, graph, graphs)
    advice.rank(by_money=by_money)
    return advice
