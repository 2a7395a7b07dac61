"""What a trace holds. Times are milliseconds since the run began.

A call has two intervals, which are the same unless it went early or was merged:

    start_ms ├────────── the work ──────────┤ end_ms
                          asked_ms ├─ wait ─┤ got_ms      the real run
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from stepwise.trace.outline import Outline
from stepwise.trace.served import Served

Kind = Literal["step", "model", "embedding", "retrieval", "tool", "http", "function"]
How = Literal["direct", "early", "merged", "wasted"]
Status = Literal["ok", "paused", "error", "cancelled"]


@dataclass(slots=True)
class Needs:
    """What a call must wait for, as the scout found. A call without this waits for the real run."""

    after: list[int] = field(default_factory=list)  # the calls whose work must have ended
    since: int | None = None  # the step or call that the real run must have reached (its `asked_ms`)


@dataclass(frozen=True, slots=True)
class Billing:
    """What decides a model call's price, besides its span's three counts of tokens. See `usage`."""

    cache_write: int = 0  # input tokens written to the provider's prompt cache
    cache_write_1h: int = 0  # of those, the ones that Anthropic keeps for an hour
    input_audio: int = 0  # of the input tokens
    reasoning: int = 0  # of the output tokens
    output_audio: int = 0
    web_searches: int = 0  # run by the provider, for a fee
    file_searches: int = 0
    tier: str | None = None  # the service tier that the reply named, unless that is the standard one
    model: str | None = None  # as the reply named it


@dataclass(slots=True)
class Span:
    """A step or a call. A subgraph's steps, and the calls inside a tool or retriever, are its children."""

    id: int
    parent: int | None
    kind: Kind
    name: str
    start_ms: float
    end_ms: float
    asked_ms: float | None  # None for a call that the real run never asked for
    got_ms: float | None
    how: How = "direct"
    guessed: bool = False  # sent on a guess, under `speculate`
    status: Status = "ok"
    error: str | None = None  # the exception's class name; its text may hold a credential
    site: str | None = None  # the user's file:line
    needs: Needs | None = None
    needs_guessing: Needs | None = None  # the same under `speculate`
    network_ms: float | None = None
    connect_ms: float | None = None
    queue_ms: float = 0.0  # waited just before `start_ms`, for a worker or a rate limiter
    first_token_ms: float | None = None  # since `start_ms`; None unless streamed
    retries: int = 0
    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    provider: str | None = None
    host: str | None = None
    content: dict[str, Any] | None = None  # "input" and "output", only under `store_content`
    served: Served | None = None
    outline: Outline | None = None  # of a model call's prompt and answer
    needs_unheld: Needs | None = None  # what it would need if the obstacle at `held_at` were gone
    held_at: str | None = None
    retry_ms: float = 0.0  # from `start_ms` to the start of the last attempt
    repeats: int | None = None  # an earlier read that asked the same and, as far as is known, got the same
    items: int | None = None  # the texts in an embedding call
    latency: str | None = None  # of a model call whose class is not the run's
    regions: list[str] | None = None  # where a model call was allowed to go; none of them for `local_only`
    # Of a step that asked a model and wrote none of the output. "unread" is state that no step or router uses.
    gave: Literal["nothing", "state", "unread"] | None = None
    guard: bool = False  # such a step that is a gate, or that writes nothing and can raise or pause
    billing: Billing | None = None
    pattern: str | None = None  # of an HTTP request that is no known read: the request pattern that would declare it
    server_ms: float | None = None  # of its last attempt, as the server reported it
    sql_ms: float = 0.0  # of its own time, what a database took under SQLAlchemy
    uses: Needs | None = None  # its data dependencies, if they are not `needs`. A step with no call may have them
    unsure: bool = False  # some of its dependencies are only assumed, from the order of the run
    concurrent: bool = False  # it went early, and the code makes it side by side with others

    @property
    def was_sent(self) -> bool:
        """False for a call that was answered by another call, a cache or a rule."""
        served = self.served
        return self.how != "merged" and not (served and (served.cached or served.rule or served.degraded == "cache"))


@dataclass(frozen=True, slots=True)
class Decision:
    """One optimisation, applied or declined."""

    code: str
    applied: bool
    step: str
    reason: str
    site: str | None = None
    fix: str | None = None  # a line to paste


@dataclass(slots=True)
class Trace:
    """One invocation of a graph, until it returns, pauses or fails."""

    id: str
    graph: str
    started_at: float  # seconds since the epoch
    mode: str
    total_ms: float = 0.0
    status: Status = "ok"
    error: str | None = None
    source: str | None = None  # the other tool's format, for a run whose dependencies are inferred
    speculate: bool = False
    latency: str = "interactive"
    tenant: str | None = None  # stored as a keyed digest, unless under `store_content`
    thread: str | None = None  # a checksum of the thread id, stored as a keyed digest; links a pause to its resumption
    metadata: list[str] = field(default_factory=list)  # the same for each key and value of the config's metadata
    resumed: bool = False
    scout_ms: float = 0.0  # CPU time
    dropped_spans: int = 0
    warmed_tokens: int = 0  # prompt tokens that a local model evaluated ahead of the calls
    within_ms: float | None = None  # the deadline, if anyone set one
    first_token_ms: float | None = None  # when the first of an assistant's text entered the caller's stream
    measured_saving_ms: float | None = None  # only for a run of `stepwise compare`: the plain run's time less its own
    checkpointing: list[tuple[float, float]] = field(default_factory=list)  # when the checkpointer was at work
    drawn: dict[str, str | None] = field(default_factory=dict)  # each step, as "outer/inner", with its file:line
    spans: list[Span] = field(default_factory=list)
    decisions: list[Decision] = field(default_factory=list)
