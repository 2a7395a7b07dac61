"""How much longer a run's parts took because they ran side by side. A plain run would not pay that, so it is no saving.

Calls that overlap compete with each other, the scout and the real run for the client's CPU, and sometimes for their
server. Where it is in doubt whether a plain run would have paid some time, the saving is made smaller.
"""

from __future__ import annotations

from collections.abc import Hashable
from itertools import pairwise

from stepwise.analysis.intervals import Cover
from stepwise.analysis.phases import phases
from stepwise.analysis.tree import SpanNode, SpanTree

ALONE = 0.9  # of its time
STALL_MS = 50  # up to this much of a stretch of code beside a call may have been a wait for the CPU
TOGETHER_MS = 10  # calls that end this close to each other may have been waiting for the process to go on


def crowding_ms(tree: SpanTree) -> dict[int, float]:
    """By span id, the part of its own time that is put down to the work beside it."""
    nodes = list(tree.root.walk())
    calls = [node for node in nodes if node.span.kind != "step" and not node.children and node.work > 0]
    shares = _shares(calls + [node for node in tree.wasted if node.work > 0])
    groups: dict[Hashable, list[SpanNode]] = {}
    for node in calls:
        groups.setdefault((node.span.kind, node.span.name, node.span.host), []).append(node)
    found: dict[int, float] = {}
    for group in groups.values():
        least_ms = min(min(_overhead_ms(node), phases(node).network_ms) for node in group)  # the true round trip
        # The yardstick for the server's pace is a call that ran alone, or else the median call.
        by_pace = sorted([node for node in group if shares[node] >= ALONE] or group, key=_server_ms)
        usual = by_pace[(len(by_pace) - 1) // 2]
        held_up = _held_up_ms(group, shares, by_pace[0], tree.trace.scout_ms)
        for node in group:
            slowed_ms = max(_slowed_ms(node, shares[node], usual), held_up.get(node, 0.0))
            found[node.span.id] = _overhead_ms(node) - least_ms + slowed_ms
    stall_ms = max([STALL_MS, *found.values()])  # a machine that held up a call so long may have held up code too
    early = Cover((node.start, node.end, 0) for node in calls if node.span.how == "early")
    return found | {node.span.id: _stalled_ms(node, early, stall_ms) for node in nodes if node.children}


def _server_ms(node: SpanNode) -> float:
    """A streaming server reports only the time to its headers, so then this is all but the network's time."""
    span, rest_ms = node.span, phases(node).server_ms
    return rest_ms if span.server_ms is None or span.first_token_ms is not None else min(span.server_ms, rest_ms)


def _overhead_ms(node: SpanNode) -> float:
    """The time of a call's last attempt that was spent in the client or on the network, if the server told its own."""
    parts = phases(node)
    return 0.0 if node.span.server_ms is None else parts.server_ms + parts.network_ms - _server_ms(node)


def _slowed_ms(node: SpanNode, share: float, usual: SpanNode) -> float:
    """How much of the server's time the other calls may have caused."""
    span, most_ms = node.span, _server_ms(node) * (1 - share)  # as if they had shared one processor
    if span.served and span.served.prefill_ms is not None:  # a local model, where they did
        return most_ms
    if share >= ALONE or (span.kind == "model" and not (span.output_tokens and usual.span.output_tokens)):
        return 0.0
    sizes = (span.output_tokens, usual.span.output_tokens), (span.input_tokens, usual.span.input_tokens)
    longer = max(1.0, *((own or 0) / max(other or 1, 1) for own, other in sizes))
    return min(most_ms, max(0.0, _server_ms(node) - _server_ms(usual) * longer))


def _held_up_ms(
    group: list[SpanNode], shares: dict[SpanNode, float], quickest: SpanNode, scout_ms: float
) -> dict[SpanNode, float]:
    """How long the client may have held up each call whose server told no time of its own.

    One stall of the process lengthens every call in flight, the median one too, so the yardstick is the quickest. A
    server's pace also varies, so a call counts as held up only for as long as there is evidence of a stall.
    """
    delays = {node: _slowed_ms(node, shares[node], quickest) for node in group if node.span.server_ms is None}
    by_end = pairwise(sorted(delays, key=lambda node: node.end))
    stalls = (delays[node] for one, other in by_end if other.end - one.end < TOGETHER_MS for node in (one, other))
    most_ms = max(STALL_MS, scout_ms, *stalls)
    return {node: min(ms, most_ms) for node, ms in delays.items()}


def _stalled_ms(node: SpanNode, early: Cover, stall_ms: float) -> float:
    """The short stretches between a span's children during which an early call was in flight."""
    total, reached = 0.0, node.start
    for asked, got in [*((child.asked, child.got) for child in node.children), (node.end, node.end)]:
        if asked > reached:
            total += min(stall_ms, sum(ms for _, ms in early.within(reached, asked)))
        reached = max(reached, got)
    return total


def _shares(calls: list[SpanNode]) -> dict[SpanNode, float]:
    """Each call's mean share of those in flight: 1 if it was alone, and a half if one other was always beside it."""
    events = sorted((at, step) for node in calls for at, step in ((node.start, 1), (node.end, -1)))
    sums: dict[float, float] = {}
    total, in_flight, last = 0.0, 0, 0.0
    for at, step in events:
        total += (at - last) / in_flight if in_flight else 0.0
        sums[at], in_flight, last = total, in_flight + step, at
    return {node: (sums[node.end] - sums[node.start]) / node.work for node in calls}
