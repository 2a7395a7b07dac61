"""Estimates, by replay, the least that a run could take and what it would have taken unwrapped."""

from __future__ import annotations

from dataclasses import dataclass, replace

from stepwise.analysis.crowding import crowding_ms
from stepwise.analysis.dag import WAIT, build, replay
from stepwise.analysis.phases import held_ms
from stepwise.analysis.tree import SpanTree

BRIEF = 0.2  # of the floor


@dataclass(frozen=True)
class Timing:
    floor_ms: float  # every call starts once its data is there, and none queues
    critical_path: dict[int, float]  # the floor's milliseconds by span id, in order; 0 is the run's own time
    plain_ms: float  # every call starts when the real run asks for it, and waits for no slot
    on_ms: float | None  # only for a run that was observed
    speculate_ms: float | None  # the same, with every guess right


def timing(tree: SpanTree) -> Timing:
    trace, total = tree.trace, tree.root.got
    observed = trace.mode == "observe"
    unheld = {span.id: -held_ms(span) for span in trace.spans if span.served}
    floor_ms, critical_path = _floor(tree, unheld)
    on_ms = min(replay(build(tree, "needs")).total_ms, total) if observed else None
    helped = any(span.how in ("early", "merged") for span in trace.spans)
    # Nothing says how long a pooled or discounted call would have taken alone, so no saving is claimed.
    helped &= not any(span.served and (span.served.pooled is not None or span.served.tier) for span in trace.spans)
    plain_ms = _plain_ms(tree, unheld) if helped else total
    if trace.measured_saving_ms is not None:  # no replay sees what made the plain run itself quicker or slower
        plain_ms = min(plain_ms, total + trace.measured_saving_ms)
    return Timing(
        floor_ms=min(floor_ms, total),  # rounding aside, it already is
        critical_path=critical_path,
        plain_ms=max(plain_ms, total),
        on_ms=on_ms,
        speculate_ms=None if on_ms is None else min(replay(build(tree, "guessing")).total_ms, on_ms),
    )


def _floor(tree: SpanTree, unheld: dict[int, float]) -> tuple[float, dict[int, float]]:
    """The floor and its path.

    The real run collects early answers one after another. On a busy machine that can outlast the calls, and the path
    would then follow the graph's edges. So it is chosen without the brief stretches of code between calls.
    """
    dag = build(tree, "data")
    floor = replay(dag, unheld, queues=False)
    if not any(span.how == "early" for span in tree.trace.spans):
        return floor.total_ms, floor.path
    between = {node.span.id for node in tree.root.walk() if node.children}
    brief_ms = BRIEF * floor.total_ms
    edges = [
        edge._replace(ms=0.0, queued_ms=0.0)
        if 0 < edge.ms <= brief_ms and (edge.span in between or edge.part == WAIT)
        else edge
        for edge in dag.edges
    ]
    return floor.total_ms, replay(replace(dag, edges=edges), unheld, queues=False).path


def _plain_ms(tree: SpanTree, unheld: dict[int, float]) -> float:
    """The run with its calls back in line, less the time that calling ahead itself added."""
    shorter = unheld | {span_id: unheld.get(span_id, 0.0) - ms for span_id, ms in crowding_ms(tree).items()}
    return replay(build(tree, "asked"), shorter).total_ms - max(tree.trace.scout_ms, 0.0)
