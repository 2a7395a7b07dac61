"""The dependency DAG of a finished run, to replay it with its calls started at other moments.

Nodes are moments and edges are milliseconds. The real run is a chain of moments, joined by its own time. A
call's work hangs beside that chain, from whatever it must wait for:

    ──▶ asked ────────────────────────▶ got ──▶ next asked ──▶
          ╰┄┄┄┄▶ start ──work──▶ done ──╯
    needs ┄┄┄┄┄┄┄╯

Siblings follow the siblings that had ended when they began. That is the order observed: two that ran side
by side but took no time, because their answers were ready, read as one after the other.

No `needs` edge is longer than the real time between its ends, or points back in time. So the graph has no
cycle, and a replay with early starts is never longer than the run.
"""

from __future__ import annotations

import heapq
from dataclasses import dataclass
from typing import Literal

import networkx as nx

from stepwise.plan.tree import Node, Tree
from stepwise.trace.model import Needs

Starts = Literal["asked", "needs", "guessing"]
BEGIN = 0


@dataclass(frozen=True)
class Replay:
    total_ms: float
    path: dict[int, float]  # the longest path, in order: milliseconds by span id, 0 being the run's own


def build(tree: Tree, starts: Starts, *, queues: bool = True) -> nx.DiGraph[int]:
    """Edges carry `ms` and the `span` whose time it is. The run ends at `graph.graph["end"]`."""
    builder = _Builder(tree, starts, queues)
    end = builder.work(tree.root, builder.moment(0.0))
    builder.join_needs()
    builder.graph.graph["end"] = end
    return builder.graph


def replay(graph: nx.DiGraph[int]) -> Replay:
    reached = {BEGIN: 0.0}
    via: dict[int, int] = {}
    for moment in nx.topological_sort(graph):
        at = reached[moment]
        for later, edge in graph.succ[moment].items():
            if at + edge["ms"] > reached.get(later, -1.0):
                reached[later], via[later] = at + edge["ms"], moment
    edges, moment = [], graph.graph["end"]
    while moment != BEGIN:
        edges.append(graph.edges[via[moment], moment])
        moment = via[moment]
    path: dict[int, float] = {}
    for edge in reversed(edges):
        if edge["ms"] > 0:
            path[edge["span"]] = path.get(edge["span"], 0.0) + edge["ms"]
    return Replay(reached[graph.graph["end"]], path)


class _Builder:
    def __init__(self, tree: Tree, starts: Starts, queues: bool) -> None:
        self.graph: nx.DiGraph[int] = nx.DiGraph()
        self._starts, self._queues = starts, queues
        self._nodes = {node.span.id: node for node in tree.root.walk()}
        self._real: list[float] = []  # when each moment really came
        self._asked: dict[int, int] = {}
        self._done: dict[int, int] = {}
        self._waiting: list[tuple[Node, Needs, int]] = []

    def moment(self, real_ms: float) -> int:
        self._real.append(real_ms)
        return len(self._real) - 1

    def _link(self, earlier: int, later: int, ms: float, span_id: int) -> None:
        self.graph.add_edge(earlier, later, ms=max(ms, 0.0), span=span_id)

    def _then(self, earlier: int, real_ms: float, span_id: int) -> int:
        """A new moment, as long after `earlier` as it really was."""
        later = self.moment(real_ms)
        self._link(earlier, later, real_ms - self._real[earlier], span_id)
        return later

    def work(self, node: Node, start: int) -> int:
        """Lay out a span's work and its children from `start`. Returns the moment it is done."""
        own = node.span.id
        reached = start  # by now, every child that has left `running` has ended
        running: list[tuple[float, int, int]] = []
        for child in node.children:
            reached = self._gather(running, reached, child.asked, own)
            asked = self._then(reached, child.asked, own)
            heapq.heappush(running, (child.got, self._span(child, asked), reached))
        return self._then(self._gather(running, reached, node.end, own), node.end, own)

    def _gather(self, running: list[tuple[float, int, int]], reached: int, until: float, own: int) -> int:
        """A chain of joins stands for all pairs of siblings, which keeps the graph linear in size."""
        while running and running[0][0] <= until:
            real_ms, got, began_after = heapq.heappop(running)
            if began_after == reached:
                reached = got
                continue
            join = self.moment(real_ms)
            self._link(reached, join, 0.0, own)
            self._link(got, join, 0.0, own)
            reached = join
        return reached

    def _span(self, node: Node, asked: int) -> int:
        """Lay out a span from the moment it was asked for. Returns the moment that the real run has it."""
        own = node.span.id
        self._asked[own] = asked
        needs = self._needs(node)
        if needs is None and (node.asked, node.got) == (node.start, node.end) and node.span.how == "direct":
            self._done[own] = self.work(node, asked)
            return self._done[own]
        start = self.moment(node.start)
        if needs is not None:
            self._waiting.append((node, needs, start))
        elif self._starts == "asked" or node.start >= node.asked:
            self._link(asked, start, self._lead_in(node), own)
        else:
            self._link(BEGIN, start, node.start, 0)  # it went early, and the trace does not say why it could
        self._done[own] = self.work(node, start)
        ready = self.moment(max(node.asked, node.end))
        self._link(self._done[own], ready, 0.0, own)
        self._link(asked, ready, 0.0, own)
        return self._then(ready, node.got, own)

    def _needs(self, node: Node) -> Needs | None:
        if self._starts == "asked":
            return None
        if self._starts == "guessing":
            return node.span.needs_guessing or node.span.needs
        return node.span.needs

    def _lead_in(self, node: Node) -> float:
        """From the asking to the work, for a call that starts when it is asked for."""
        span = node.span
        if self._starts == "asked" and span.how == "merged":
            shared = self._nodes.get(span.needs.after[0]) if span.needs and span.needs.after else None
            return shared.work if shared else node.start - node.asked
        if self._starts == "asked" and span.how == "early":
            return 0.0
        return node.start - node.asked - (0.0 if self._queues else max(span.queue_ms, 0.0))

    def join_needs(self) -> None:
        """Done last, because a call may need one that the real run came to later."""
        for node, needs, start in self._waiting:
            since = BEGIN if needs.since is None else self._asked.get(needs.since)
            queue_ms = node.span.queue_ms if self._queues else 0.0
            unexplained = False
            for earlier in (since, *map(self._done.get, needs.after)):
                if earlier is not None and (self._real[earlier], earlier) < (node.start, start):
                    self._link(earlier, start, min(queue_ms, node.start - self._real[earlier]), node.span.id)
                else:
                    unexplained = True
            if unexplained:  # it began before what it needs, as a tool does in a model's stream
                self._link(BEGIN, start, node.start, 0)
