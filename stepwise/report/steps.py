"""Divides a run's time and tokens among its steps, so that nothing is counted twice.

Time belongs to the outermost call in a step: a model call inside a tool is tool time. A subgraph's steps
have rows of their own, and their time is taken out of whatever encloses them.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from stepwise.plan.tree import Node, waited
from stepwise.trace.served import Served

OUTSIDE = "(outside any step)"


@dataclass(frozen=True)
class Tokens:
    """All are None where models were called and none reported its usage."""

    input: int | None = 0
    output: int | None = 0
    cached: int | None = 0


@dataclass(frozen=True)
class Call:
    id: int
    kind: str
    name: str
    how: str
    status: str
    site: str | None
    start_ms: float
    end_ms: float
    waited_ms: float
    served: Served | None


@dataclass
class Step:
    id: int
    parent: int | None  # the enclosing step
    depth: int
    name: str
    status: str
    error: str | None
    start_ms: float
    end_ms: float
    model_ms: float
    network_ms: float | None
    tool_ms: float
    queue_ms: float
    self_ms: float
    retries: int
    first_token_ms: float | None
    tokens: Tokens
    critical: bool = False
    calls: list[Call] = field(default_factory=list)  # nested ones too

    @property
    def work_ms(self) -> float:
        return self.model_ms + (self.network_ms or 0.0) + self.tool_ms + self.self_ms


def rows(root: Node, critical_path: dict[int, float], spent: dict[int, list[int]]) -> list[Step]:
    """One row for each step that ran, each followed by its subgraph's."""
    found = [_row(node, parent, depth, spent) for node, parent, depth in _steps(root, None, 0)]
    if any(child.span.kind != "step" for child in root.children):
        found.append(replace(_row(root, None, 0, spent), name=OUTSIDE))
    for step in found:
        # The path also runs through the bookkeeping of steps whose answers were long ready.
        own_ms = critical_path.get(step.id, 0.0) if step.id else 0.0
        on_path_ms = own_ms + sum(critical_path.get(call.id, 0.0) for call in step.calls)
        step.critical = on_path_ms > 0.1 * step.work_ms
    return found


def count_tokens(node: Node, spent: dict[int, list[int]]) -> list[int]:
    """Input, output and cached tokens in and below a span. `spent` gets each span's share.

    A span that repeats what its children report adds nothing, and neither does a merged call.
    """
    below = [0, 0, 0]
    for child in node.children:
        below = [a + b for a, b in zip(below, count_tokens(child, spent), strict=True)]
    span = node.span
    said = (span.input_tokens, span.output_tokens, span.cached_tokens)
    if span.how == "merged" or said == (None, None, None):
        return below
    spent[span.id] = [max(0, (count or 0) - inner) for count, inner in zip(said, below, strict=True)]
    return [a + b for a, b in zip(below, spent[span.id], strict=True)]


def tokens(nodes: list[Node], spent: dict[int, list[int]]) -> Tokens:
    if shares := [spent[node.span.id] for node in nodes if node.span.id in spent]:
        return Tokens(*map(sum, zip(*shares, strict=True)))
    return Tokens(None, None, None) if any(node.span.kind == "model" for node in nodes) else Tokens()


def _steps(node: Node, parent: int | None, depth: int) -> Iterator[tuple[Node, int | None, int]]:
    for child in node.children:
        if child.span.kind == "step":
            yield child, parent, depth
            yield from _steps(child, child.span.id, depth + 1)
        else:
            yield from _steps(child, parent, depth)


def _calls(node: Node) -> Iterator[Node]:
    for child in node.children:
        if child.span.kind != "step":
            yield child
            yield from _calls(child)


def _row(node: Node, parent: int | None, depth: int, spent: dict[int, list[int]]) -> Step:
    span, calls = node.span, list(_calls(node))
    outer = [child for child in node.children if child.span.kind != "step"]
    models = [call for call in outer if call.span.kind == "model"]
    network_ms = _network(models)
    firsts = (call.span.first_token_ms for call in calls if call.span.first_token_ms is not None)
    return Step(
        id=span.id,
        parent=parent,
        depth=depth,
        name=span.name,
        status=span.status,
        error=span.error,
        start_ms=node.asked,
        end_ms=node.got,
        model_ms=max(0.0, sum(map(_whole, models)) - (network_ms or 0.0)),
        network_ms=network_ms,
        tool_ms=sum((_whole(call) for call in outer if call.span.kind != "model"), 0.0),
        queue_ms=span.queue_ms + sum(call.span.queue_ms for call in outer),
        self_ms=max(0.0, node.work - waited(node.children)),
        retries=span.retries + sum(call.span.retries for call in calls),
        first_token_ms=next(firsts, None),
        tokens=tokens([node, *calls], spent),
        calls=[_call(call) for call in calls],
    )


def _call(node: Node) -> Call:
    span = node.span
    times = (node.start, node.end, node.got - node.asked)
    return Call(span.id, span.kind, span.name, span.how, span.status, span.site, *times, span.served)


def _network(models: list[Node]) -> float | None:
    total = 0.0
    for call in models:
        if call.span.network_ms is None:
            return None
        total += min(max(call.span.network_ms, 0.0), call.work)
    return total


def _whole(call: Node) -> float:
    """A call's work, counting an inner call that went early or was merged by its work and not its wait."""
    if not call.children:
        return call.work
    apart = [child for child in call.children if child.span.kind == "step" or child.span.how != "direct"]
    early = sum(_whole(child) for child in apart if child.span.kind != "step")
    inline = (child for child in call.children if child.span.kind != "step" and child.span.how == "direct")
    return max(0.0, call.work - waited(apart) + early + sum(_whole(child) - child.work for child in inline))
