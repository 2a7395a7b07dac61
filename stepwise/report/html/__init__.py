"""A run's report as one page that needs no network. Python writes all of it but the waterfall's rows.

It needs a browser from 2024 or later.
"""

from __future__ import annotations

from collections.abc import Sequence

from stepwise.analysis.tree import SpanNode, SpanTree
from stepwise.report.analysed import AnalysedRun
from stepwise.report.html import dag, dependencies, histograms, verdict, waterfall
from stepwise.report.html.document import document, section
from stepwise.report.html.markup import Content, coded, tag
from stepwise.report.html.weights import Weight, weigh
from stepwise.report.summary import Summary
from stepwise.report.text import counted
from stepwise.settings import options
from stepwise.trace.model import Trace
from stepwise.trace.prices import Prices


def page(trace: Trace, summary: Summary, others: Sequence[Trace] = ()) -> str:
    """The HTML of a run's report. `others` are more runs of the graph, for the histograms."""
    run = AnalysedRun(trace, Prices(options.load()))
    weights = weigh(run.tree)
    over = f"This run and {counted(len(others), 'other')} of its graph." if others else "This run alone."
    more = tag("p.note", coded("From this run alone. `stepwise audit` reads many, and finds more.")) if others else None
    charts = list(histograms.draw(trace, others))
    main = [
        tag("section", verdict.verdict(summary), aria_label="Verdict"),
        section("What to change first", verdict.findings(summary), more),
        section("Waterfall", waterfall.frame(run.tree, summary)),
        section("Dependencies", _dependencies(run.tree, weights, summary)),
        section("Latency", tag("p.note", over), tag("div.histograms", charts)) if charts else None,
    ]
    rows = waterfall.data(run, weights, summary)
    return document(trace.graph, verdict.about(summary), main, data=rows, scripts=("waterfall.js", "picture.js"))


def _dependencies(tree: SpanTree, weights: dict[SpanNode, Weight], summary: Summary) -> Content:
    graph, left_out = dependencies.reduce(tree, weights)
    if not graph:
        return tag("p.note", "The run has no step that took time.")
    apart = [box for box in graph if not graph.degree[box]]
    joined = graph.copy()
    joined.remove_nodes_from(apart)
    notes = ["An arrow leads to what uses a result."] * bool(joined)
    if unknown := sum(box.unknown for box in graph):
        why = next((f": {each.reason}" for each in summary.decisions if each.code in ("shed", "resting", "budget")), "")
        notes.append(f"The dependencies of {unknown:,} of the {len(graph):,} boxes are unknown{why}. Those are dashed.")
    else:
        notes.append("The critical path, which sets the floor, has thick red lines.")
    if tree.trace.source:
        notes.append("Every arrow is inferred, and so is dashed.")
    if left_out:
        notes.append(f"Left out: {left_out:,} of the quicker steps and calls.")
    fit = tag("button", "Fit to the width", id="fit-picture", type="button", hidden="") if joined else None
    return (
        tag("div.toolbar", tag("p.note", " ".join(notes)), fit),
        tag(f"div.dag.{'inferred' * bool(tree.trace.source)}", dag.draw(joined), id="picture") if joined else None,
        tag("p.note", "With no arrow to or from them:") if joined and apart else None,
        tag("div.apart", (dag.draw_alone(box, graph) for box in apart)) if apart else None,
    )
