"""What routes, caches and a local server's own counts say of a run."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

from stepwise.report.text import counted, duration
from stepwise.trace.model import Trace


@dataclass(frozen=True)
class Serving:
    """The times and counts are sums over the calls whose server gave them, and None if none did."""

    prefill_ms: float | None
    decode_ms: float | None
    held_ms: float
    evaluated_tokens: int | None
    reused_tokens: int | None
    hit_rate: float | None
    overlapped: bool  # some of those calls ran at once
    warmed_tokens: int  # read ahead of the calls that then reused them
    routed_calls: dict[str, int]
    cached_calls: int


def serving(trace: Trace) -> Serving:
    told = [span.served for span in trace.spans if span.served and span.how != "merged"]
    timed = [served for served in told if served.evaluated_tokens is not None]
    busy = sorted((s.start_ms, s.end_ms) for s in trace.spans if s.served and s.served.prefill_ms)
    evaluated = sum(served.evaluated_tokens or 0 for served in timed)
    reused = sum(served.reused_tokens or 0 for served in timed)
    return Serving(
        prefill_ms=sum(served.prefill_ms or 0 for served in timed) if timed else None,
        decode_ms=sum(served.decode_ms or 0 for served in timed) if timed else None,
        held_ms=sum(served.held_ms or 0.0 for served in told),
        evaluated_tokens=evaluated if timed else None,
        reused_tokens=reused if timed else None,
        hit_rate=reused / (evaluated + reused) if evaluated + reused else None,
        overlapped=any(later[0] < earlier[1] for earlier, later in pairwise(busy)),
        warmed_tokens=trace.warmed_tokens,
        routed_calls=dict(Counter(served.endpoint for served in told if served.endpoint)),
        cached_calls=sum(served.cached for served in told),
    )


def lines(found: Serving) -> list[str]:
    said = []
    if found.hit_rate is not None:
        said.append(
            f"Local model: {duration(found.prefill_ms or 0)} prefill, "
            f"{duration(found.decode_ms or 0)} decode. "
            f"Prefix hit rate {found.hit_rate:.0%} by its own counts: {found.reused_tokens:,} prompt tokens "
            f"reused, {found.evaluated_tokens:,} evaluated."
        )
    if found.overlapped:
        said.append("Calls shared that model and slowed each other, so the saving above is an overestimate.")
    if found.warmed_tokens:
        said.append(f"Warmed: {counted(found.warmed_tokens, 'more token')} evaluated ahead of their steps.")
    if found.held_ms >= 1:
        said.append(f"Calls waited {duration(found.held_ms)} in all for a slot or a shared prefix.")
    if found.routed_calls:
        routes = (f"{counted(count, 'call')} to {name}" for name, count in found.routed_calls.items())
        said.append(f"Routed: {', '.join(routes)}.")
    if found.cached_calls:
        said.append(f"Answered from the cache across runs: {counted(found.cached_calls, 'call')}.")
    return said
