"""The trace that a run would have left under other conditions: its DAG, replayed with calls of other lengths."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from stepwise.analysis.dag import GONE, build, replay
from stepwise.analysis.phases import phases
from stepwise.analysis.tree import SpanNode, build_tree
from stepwise.runtime.errors import StepwiseError
from stepwise.trace.model import Needs, Span, Trace
from stepwise.trace.served import Served


@dataclass(frozen=True, kw_only=True)
class Conditions:
    model_rtt_ms: float = 0.0  # added to each request
    tool_rtt_ms: float = 0.0
    utilisation: float | None = None  # of the model's server, from 0 up to 1
    prompt_size: float = 1.0
    model_speed: float = 1.0
    without: tuple[str, ...] = ()


def queue_wait(utilisation: float) -> float:
    """The mean wait in service times, at one server with random arrivals and service times (M/M/1)."""
    return utilisation / (1 - utilisation)


def predict(trace: Trace, conditions: Conditions) -> Trace:
    tree = build_tree(trace)
    spans = {node.span.id: replace(node.span) for node in tree.root.walk()}
    changes: dict[int, float] = {}
    for node in _requests(tree.root):
        span = spans[node.span.id]
        if span.kind == "model":
            changes[span.id] = _model(node, span, conditions)
        else:
            changes[span.id] = _travel(node, span, conditions.tool_rtt_ms)
    gone = _steps_named(tree.root, conditions.without)
    inherited: dict[int, Needs | None] = {}
    for span_id in sorted(gone):
        inherited[span_id] = _kept(spans[span_id].needs, gone, inherited)
    dag = build(tree, "ran")
    result = replay(dag, changes | dict.fromkeys(gone, GONE))
    for span_id, moments in dag.moments.items():
        span = spans[span_id]
        span.asked_ms, span.start_ms, span.end_ms, span.got_ms = (result.reached[moment] for moment in moments)
        if span.how == "direct" and span.start_ms < span.asked_ms - 1e-6:
            span.how = "early"
        span.needs, span.needs_guessing = (_kept(each, gone, inherited) for each in (span.needs, span.needs_guessing))
        span.uses = _kept(span.uses, gone, inherited)
    kept = [spans.get(span.id, span) for span in trace.spans if span.id not in gone]
    # The caller's first token and the checkpointer's work were timed on the recorded run's clock.
    return replace(
        trace, total_ms=result.total_ms, spans=kept, first_token_ms=None, checkpointing=[], measured_saving_ms=None
    )


def _requests(node: SpanNode) -> Iterator[SpanNode]:
    """The calls that themselves cross a network: the innermost model calls, and all other calls that hold none."""
    for child in node.children:
        span = child.span
        wraps = any(inner.span.kind in ("model", "step") for inner in child.children)
        if span.kind == "step" or (wraps if span.kind == "model" else child.children):
            yield from _requests(child)
        elif span.was_sent:
            yield child


def _travel(node: SpanNode, span: Span, rtt_ms: float) -> float:
    """Add a round trip to each attempt, and return the time added. It saves at most the measured network time."""
    trip_ms = max(rtt_ms, -(node.work if span.network_ms is None else phases(node).network_ms))
    again_ms = trip_ms * max(span.retries, 0)
    span.retry_ms += again_ms
    if span.network_ms is not None:
        span.network_ms += trip_ms + again_ms
    return trip_ms + again_ms


def _model(node: SpanNode, span: Span, conditions: Conditions) -> float:
    was, size, served = phases(node), conditions.prompt_size, replace(span.served or Served())
    prefill_ms, decode_ms, held_ms = was.prefill_ms, was.decode_ms, was.held_ms
    if served.tier != "batch":  # a batch's time is up to the provider
        prefill_ms, decode_ms = prefill_ms * size / conditions.model_speed, decode_ms / conditions.model_speed
        if conditions.utilisation is not None:
            pool_ms = 0.0 if served.pooled is None else held_ms
            held_ms = pool_ms + queue_wait(conditions.utilisation) * (prefill_ms + decode_ms)
    span.served, served.held_ms = served, held_ms or None
    if served.prefill_ms is not None:
        served.prefill_ms, served.decode_ms = prefill_ms, decode_ms
    span.input_tokens, span.cached_tokens, served.evaluated_tokens, served.reused_tokens = (
        count and round(count * size)
        for count in (span.input_tokens, span.cached_tokens, served.evaluated_tokens, served.reused_tokens)
    )
    if billing := span.billing:
        scaled = {
            name: round(getattr(billing, name) * size) for name in ("cache_write", "cache_write_1h", "input_audio")
        }
        span.billing = replace(billing, **scaled)
    sooner = _travel(node, span, conditions.model_rtt_ms) + prefill_ms - was.prefill_ms + held_ms - was.held_ms
    if span.first_token_ms is not None:
        span.first_token_ms = max(0.0, span.first_token_ms + sooner)
    return sooner + decode_ms - was.decode_ms


def _steps_named(root: SpanNode, names: tuple[str, ...]) -> set[int]:
    """The spans in those steps or calls. A subgraph's step is also named as "outer/inner"."""
    found: dict[str, list[SpanNode]] = {}
    stack = [(child, "") for child in root.children] if names else []
    while stack:
        node, path = stack.pop()
        for name in {node.span.name, path + node.span.name}:
            found.setdefault(name, []).append(node)
        stack += ((child, f"{path}{node.span.name}/" if node.span.kind == "step" else path) for child in node.children)
    for name in names:
        if name not in found:
            steps = dict.fromkeys(node.span.name for node in root.walk() if node.span.kind == "step" and node.span.id)
            raise StepwiseError(f"This run has no step named {name!r}. Its steps include: {', '.join([*steps][:20])}.")
    return {inner.span.id for name in names for node in found[name] for inner in node.walk()}


def _kept(needs: Needs | None, gone: set[int], inherited: dict[int, Needs | None]) -> Needs | None:
    """A call's needs once some calls are left out. It inherits the needs of each of those that it needed."""
    if needs is None or needs.since in gone:
        return None
    after, since = set(needs.after) - gone, needs.since
    for need in gone.intersection(needs.after):
        if (theirs := inherited.get(need)) is None:
            return None
        after.update(theirs.after)
        since = max(since or 0, theirs.since or 0) or None
    return Needs(sorted(after), since)
