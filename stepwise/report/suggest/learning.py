"""`learn` for a step, from what the learner found in `observe` mode that it would have done."""

from __future__ import annotations

from itertools import pairwise
from statistics import median

from stepwise.report.audit.graph_runs import GraphRuns, grouped
from stepwise.report.suggest.suggestion import Advice, Suggestion, Withheld, is_worth
from stepwise.report.text import counted, duration, listed
from stepwise.trace.decisions.learner import estimate_in
from stepwise.trace.decisions.offers import Vetoes, asks_a_model

MOST_WRONG = 0.25  # of the requests that it would have sent
RUNS_TO_LEARN = 5
RISK = (
    "The step must have no check that sometimes masks or withholds text, since a learnt request is sent without "
    "running its code."
)


def advise(advice: Advice, graph: GraphRuns, vetoes: Vetoes) -> None:
    found = [(run, estimate) for run in graph.runs for each in run.trace.decisions if (estimate := estimate_in(each))]
    by_step = grouped(found, lambda pair: pair[1].step)
    for step, pairs in by_step.items():
        right, wrong = sum(each.right for _, each in pairs), sum(each.wrong for _, each in pairs)
        visits = {seen.run for seen in graph.where(lambda span, step=step: span.kind == "step" and span.name == step)}  # type: ignore[misc]
        share = len(visits) / len(graph.runs)
        saving_ms = share * median(min(each.saving_ms, run.trace.total_ms) for run, each in pairs)
        if graph.settings.learns(step) or not is_worth(saving_ms, median(run.trace.total_ms for run, _ in pairs)):
            continue
        missed = f"{wrong} of its {right + wrong} learnt requests would have been wrong"
        if veto := vetoes.of_step(step) or (wrong > MOST_WRONG * (right + wrong) and missed):
            advice.withheld.append(Withheld(graph.graph, f"learn for {step}", veto))
            continue
        advice.suggestions.append(
            Suggestion(
                setting="learn",
                value=step,
                graph=graph.graph,
                saving_ms=saving_ms,
                evidence=f"In {counted(len(pairs), 'observed run')}, learning would have started "
                f"{counted(right, 'call')} early and sent {wrong} wrong.",
                risk=RISK,
                site=graph.runs[-1].trace.drawn.get(step),
            )
        )
    _note_tools(advice, graph, vetoes)
    if sum(run.trace.mode == "observe" for run in graph.runs) < RUNS_TO_LEARN:
        _note_unread(advice, graph, [step for step in _unread_steps(graph) if step not in by_step])


def _note_tools(advice: Advice, graph: GraphRuns, vetoes: Vetoes) -> None:
    """An agent's reads can be guessed. A trace holds no arguments, so no replay can say how well."""
    tools = graph.where(lambda span: span.kind == "tool" and span.how == "direct")
    outlines = [call.outline for call in graph.asked if call.outline]
    chosen = {name for outline in outlines for name in outline.called or ()}  # and not called by the app's own code
    reading = [
        tool
        for tool in tools
        if tool.node.children and (tool.span.name in chosen or not outlines) and not vetoes.of_call(tool.span)
    ]
    most_ms = graph.removed(reading)[0] if graph.asked and not graph.settings.learn else 0.0
    if is_worth(most_ms, median(run.trace.total_ms for run in graph.runs)):
        advice.notes.append(
            f"A run waits {duration(most_ms)} for {listed(tool.span.name for tool in reading)}, in which no write was "
            "seen. `learn` can start a `read_only` tool beside the model call that asks for it, but these runs cannot "
            "show how often it would guess right. See the manual's page on agent loops."
        )


def _unread_steps(graph: GraphRuns) -> list[str]:
    """The steps that make one model call after another in code which the scout could not follow."""
    asked = [call for call in graph.where(asks_a_model) if not call.node.children]
    foreseen = {call.location.step.span.name for call in asked if call.span.needs or call.span.how != "direct"}
    decisions = (each for run in graph.runs for each in run.trace.decisions)
    foreseen -= {each.step for each in decisions if each.code in ("not-understood", "no-source", "budget")}
    steps = []
    for calls in grouped(asked, lambda call: (call.run, call.location.step)).values():
        in_turn = any(later.span.how == "direct" and one.node.got <= later.node.asked for one, later in pairwise(calls))
        if in_turn and (name := calls[0].location.step.span.name) not in foreseen and not graph.settings.learns(name):
            steps.append(name)
    return steps


def _note_unread(advice: Advice, graph: GraphRuns, steps: list[str]) -> None:
    if steps:
        advice.notes.append(
            f"In {listed(steps)}, model calls run in turn in code that the scout cannot follow. To find whether "
            f"`learn` would overlap them, record {RUNS_TO_LEARN} runs in one process with STEPWISE_MODE=observe."
        )
