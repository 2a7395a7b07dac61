"""What stepwise knows of the real run, and the protocol through which that run sees its predictors.

    Run ── root ──▶ Invocation ── steps ──▶ Step ── calls ──▶ ActualCall
                        ▲                     │
                        └───── children ──────┘    a subgraph that the step calls

Only the real run's threads write these records. Predictors read them from their own threads, and keep what they find
in records of their own. `CallTable.lock` guards the fields that are marked as shared.
"""

from __future__ import annotations

import asyncio
import contextvars
import sys
import traceback
import zlib
from collections import Counter
from collections.abc import Callable, Container, Hashable
from functools import cached_property
from typing import Any, NamedTuple, Protocol, cast

from stepwise.calls.context import Arrival, CallContext, WireWatcher
from stepwise.calls.destinations import Destination, routed
from stepwise.calls.gateway import Gateway
from stepwise.calls.handle import RunHandle
from stepwise.calls.spec import CallSpec, Effect
from stepwise.calls.table import CallTable, Entry
from stepwise.libraries.threads import users_frames
from stepwise.run.compat import CONF, CONFIG_KEY_RESUMING
from stepwise.run.detached import Detached
from stepwise.run.snapshots import LoopState
from stepwise.runtime.errors import warn_once
from stepwise.runtime.sync_async import Pause
from stepwise.settings import scopes
from stepwise.settings.options import Settings
from stepwise.settings.scopes import Scope
from stepwise.trace.model import Span
from stepwise.trace.recorder import Recorder


class Expectation(NamedTuple):
    """What the predictors knew of a call when the real run asked for it. The defaults assume the worst."""

    effects: Effect = Effect.WORLD  # what the step may have done since its previous call
    predicted: bool = False
    entry: Entry | None = None  # the early call that was started for it
    reserved: Container[Entry] = ()  # equal early calls that were started for later calls of the step
    may_wait: bool = True  # false if waiting for an early call could deadlock, as when the step holds a lock
    reads_whole: bool | None = None  # whether the code reads an HTTP reply whole
    varies: bool = False  # its prompt holds a time or a random value
    site: str | None = None


class Lookahead(Protocol):
    """One run's predictors. The real run reports what it does, and asks what they know. No method may block."""

    @property
    def active(self) -> bool:
        """Whether the scout is awake, which wants keys, copies of answers, and the frames that lead to a call."""

    @property
    def absent(self) -> bool:
        """Whether there is none at all. One may come, but only between two supersteps."""

    @property
    def short_of_cpu(self) -> bool:
        """Whether the process was short of CPU, so that the run has no predictor and will get none."""

    @property
    def busy(self) -> bool:
        """Whether more calls are about to come, from them or from a running step's other threads and tasks."""

    def superstep_began(self, invocation: Invocation) -> Pause | None: ...

    def runnable_for(self, step: Step) -> Any:
        """What to run in place of a step's own runnable if the step may have run early, or else None."""

    def expect(self, call: ActualCall) -> Expectation:
        """Match a real call with a predicted one. The table's lock is held from here until `took` returns."""

    def took(self, call: ActualCall) -> None:
        """The call has its entry."""

    def call_began(self, call: ActualCall, context: CallContext) -> Pause | None: ...

    def call_answered(self, entry: Entry) -> Pause | None:
        """A call, real or early, has ended, or its stream has named a tool call."""

    def step_ended(self, step: Step, effect: Effect) -> None: ...

    def effects(self, of: Step | Invocation, *, in_all: bool = False) -> Effect:
        """What a step may do after its last call, or `in_all`. For an invocation: what its reducers may have done."""

    def stop(self) -> None:
        """Start nothing more."""

    def close(self, *, finished: bool) -> None:
        """The run has ended. Add what was found to its trace."""


class NoLookahead:
    """A `Lookahead` that predicts nothing, as for a run that has ended."""

    active = absent = short_of_cpu = busy = False

    def _ignore(self, *events: Any, **details: Any) -> None:
        """Nothing is listening."""

    superstep_began = runnable_for = took = call_began = call_answered = step_ended = stop = close = _ignore

    def expect(self, call: ActualCall) -> Expectation:
        return Expectation()

    def effects(self, of: Step | Invocation, *, in_all: bool = False) -> Effect:
        return Effect.WORLD


class CallNotes(Protocol):
    def invocation(self, invocation: Invocation) -> None: ...

    def call(self, step: Step, request: CallSpec, span: Span, value: Any) -> None: ...

    def step(self, step: Step, span: Span) -> None: ...


class Run:
    """One execution of a wrapped graph, with its subgraphs. All of it is dropped when it returns, pauses or fails."""

    root: Invocation
    lookahead: Lookahead
    watcher: WireWatcher | None = None

    def __init__(
        self,
        name: str,
        settings: Settings,
        loop: asyncio.AbstractEventLoop | None,
        gateway_for: Callable[[Settings], Gateway],
        notes: CallNotes,
    ) -> None:
        self.settings, self.loop, self.gateway_for, self.notes = settings, loop, gateway_for, notes
        untraced = settings.model_copy(update={"store_traces": False}) if settings.mode == "off" else None
        self.recorder = Recorder(name, untraced or settings)
        self.table, self.task = CallTable(), RunHandle()
        self.outer_scope = scopes.current.get(None)  # as the caller set it, if it did
        self.asked: Any = None  # the scope in its config
        self.resumable = False  # it is a durable job's, which may stop it in a step and start that step again
        self.progress = 0  # shared: grows as supersteps begin and steps end, which outdates a prediction under way
        self.steps: list[Step] = []  # those that have made a call or run a subgraph
        self.faults: list[Exception] = []
        self.cancelled: list[Entry] = []  # the early calls that were in flight when it stopped

    @property
    def lookahead_is_optional(self) -> bool:
        """Whether it only buys speed. In a job or a run that can wait, calling ahead is what fills the pools."""
        return self.task.attended and not self.resumable

    @property
    def wants_answers(self) -> bool:
        return self.lookahead.active

    def answered(self, entry: Entry) -> Pause | None:
        return self.lookahead.call_answered(entry)

    def fault(self, error: Exception) -> None:
        """Record a fault of ours, which costs this run its speed. In strict mode it is raised when the run ends."""
        self.faults.append(error)
        self.lookahead.stop()
        where = traceback.extract_tb(error.__traceback__)[-1]
        warn_once(
            "fault",
            f"An internal fault ({type(error).__name__} in {where.name}) cost a run its speed-up. "
            "strict=True shows it.",
        )

    def guarded(self, work: Callable[..., None], *arguments: Any) -> None:
        """Do work of ours that must not fail the run."""
        try:
            work(*arguments)
        except Exception as fault:
            self.fault(fault)


class Invocation:
    """One live loop of a run: the graph that was invoked, or a subgraph inside one of its steps."""

    def __init__(self, run: Run, loop: Any, settings: Settings, scope: Scope, context: CallContext | None) -> None:
        parent = context.step.owner if context and isinstance(context.step, Step) else None
        self.run, self.settings, self.scope, self.parent = run, settings, scope, parent
        self.loop, self.gateway = LoopState.of(loop), run.gateway_for(settings)
        self.is_async = False
        self.has_timeout = False  # its graph has a `step_timeout`
        self.span = context.span if context else None
        self.ignore_effects, self.read_only = (context.ignore_effects, context.read_only) if context else (False, False)
        self.path: tuple[Hashable, ...] = (parent.uid, len(parent.children)) if parent else ()
        self.variables, self.entered_scope = contextvars.copy_context(), scopes.current.get()
        self.resuming = bool(loop.config.get(CONF, {}).get(CONFIG_KEY_RESUMING))
        self.handlers: list[Any] = loop.manager.inheritable_handlers if loop.manager else []
        self.max_concurrency: int | None = None
        self.nodes, self.input, self.outputs = loop.nodes, loop.input, loop.output_keys
        self.steps: dict[str, Step] = {}  # shared: those of the current superstep, by task id
        self.iterations: Counter[str] = Counter()  # shared: how many supersteps each node has run in
        self.supersteps = 0  # shared
        self.running = 0  # shared: its unfinished steps. At 0 LangGraph may be changing the channels
        self.superstep_began_ms = 0.0
        self.last_effect = Effect.NONE  # shared: the worst of the current superstep's finished steps
        self.effects = Effect.NONE  # shared: the worst of all its finished steps
        self.pause: asyncio.Future[None] | None = None  # its async steps begin once this is done
        self.outcome: tuple[Any, BaseException | None] | None = None

    @property
    def deferrable(self) -> bool:
        return any(step.deferrable for step in list(self.steps.values()))

    @cached_property
    def signature(self) -> str:
        return signature_of(self.nodes)


def signature_of(nodes: Any) -> str:
    """A name for a graph, by its nodes' names, under which the history of its branches is kept."""
    return f"{zlib.crc32(ascii(sorted(nodes)).encode()):08x}"


class ActualCall:
    """A call that the real run has asked for."""

    entry: Entry

    def __init__(self, step: Step, request: CallSpec, span: Span, *, nested: bool) -> None:
        self.step, self.request, self.span = step, request, span
        self.scope: Scope | None = None  # the one that it was made in, where there are routes
        self.nested = nested  # it is inside declared code, which the scout need not have read
        self.own = False  # no other call answers it, so the real run sends it
        self.first = False  # nobody had taken its entry before
        self.retaken = False  # its first entry was of no use, so it has asked again
        self.pause: Pause | None = None  # for the scout, before it is sent
        self.stack: list[tuple[str, int]] = []  # the user's lines that led to it, in a durable job


class Step:
    """One execution of a node, or of a `@task` that a node calls. It is what the taps know as their `StepView`."""

    def __init__(
        self, invocation: Invocation, task: Any, uid: tuple[Hashable, ...], caller: Step | None = None
    ) -> None:
        self.invocation, self.run, self.task, self.caller = invocation, invocation.run, task, caller
        self.uid: tuple[Hashable, ...] = uid
        self.name: str = task.name
        self.superstep = invocation.loop.step
        self.settings, self.max_concurrency = invocation.settings, invocation.max_concurrency
        self.gateway = invocation.gateway
        scope = caller.scope if caller else invocation.scope
        by_step = self.settings.steps or self.settings.routes
        self.scope: Scope = self.settings.step_scope(scope, self.name) if by_step else scope
        outer = caller or invocation.parent
        timeout = getattr(task, "timeout", None) or invocation.has_timeout or (outer and outer.has_timeout)
        self.has_timeout: bool = bool(timeout)
        self.span: Span | None = None
        self.calls: list[ActualCall] = []  # shared
        self.children: list[Invocation] = []
        self.only_timed = self.traces_briefly = False
        self.finished = bool(task.writes)  # shared
        self.failed = False  # shared
        self.setbacks = 0  # retries, and errors of its tasks and subgraphs. Each voids what was predicted of it
        self.effects = Effect.NONE  # shared: all that it may have done so far, which running it again would repeat
        self.asked_a_model = False
        self.varies = False  # it has sent a prompt with a time or a random value in it
        self._queued_ms = 0.0

    @property
    def lookahead(self) -> Lookahead:
        """The run's, unless a subclass knows its step's effects in another way."""
        return self.run.lookahead

    @property
    def owner(self) -> Step:
        """The node's own step, which a `@task` is part of."""
        return self.caller.owner if self.caller else self

    @property
    def deferrable(self) -> bool:
        """Whether its calls may wait for pools."""
        return self.scope.latency != "interactive" and self.settings.pooling and not self.run.task.attended

    @property
    def bound(self) -> Any:
        return self.invocation.nodes[self.name].bound

    @property
    def has_handlers(self) -> bool:
        return bool(self.invocation.handlers)

    @property
    def wants_keys(self) -> bool:
        return not self.only_timed and (self.run.lookahead.active or self._needs_the_table())

    def _needs_the_table(self) -> bool:
        """Whether its calls may be answered from elsewhere, even with no predictor."""
        run = self.run
        if run.resumable or self.settings.cache_retrievals:
            return True
        early = run.table.early
        return bool(early) and not all(each.takers or each.request.adapter.beneath_taps for each in reversed(early))

    def begin(self) -> None:
        """Settle how its calls are handled. A run that is short of CPU stays so, and starts no more early calls."""
        lookahead = self.lookahead
        self.only_timed = lookahead.absent and not self._needs_the_table()
        self.traces_briefly = self.only_timed and lookahead.short_of_cpu and not self.settings.store_content

    @property
    def wants_frames(self) -> bool:
        return not self.only_timed and (self.run.lookahead.active or self.run.watcher is not None)

    def scope_now(self) -> Scope:
        entered = scopes.current.get()
        return self.scope if entered is self.invocation.entered_scope else entered.inside(self.scope)

    def detached(self) -> Detached:
        return Detached(self.name, self.settings, self.scope_now(), self.run.gateway_for, self.run.task)

    def queued(self, ms: float) -> None:
        self._queued_ms += ms

    def open(self, request: CallSpec, parent: Span | None) -> Span:
        span = self.run.recorder.open(request.kind, request.name, parent)
        span.queue_ms, self._queued_ms = self._queued_ms, 0.0
        if request.destinations:
            self.note_used(request, request.destinations)
        return span

    def note_used(self, request: CallSpec, destinations: tuple[Destination, ...], scope: Scope | None = None) -> None:
        """Count a call's destinations as used. Where a route takes the call, its own host gets nothing."""
        if self.settings.routes and request.kind == "model":
            destinations = routed(destinations, self.gateway.reroutes(request.name, scope or self.scope_now()))
        self.run.table.note_used(destinations)

    def note(self, request: CallSpec, span: Span, value: Any) -> None:
        self.run.notes.call(self, request, span, value)

    def count(self, effect: Effect) -> None:
        """Count something that the step may have done. It makes the reads that began before it stale."""
        self.effects = max(self.effects, effect)
        self.run.table.count(effect)

    def arrive(self, request: CallSpec, span: Span, context: CallContext, earlier: Arrival | None) -> ActualCall:
        """Count the effects that came before a call, and take its entry from the table (safety rule 4)."""
        owner, table = self.owner, self.run.table
        again = cast("ActualCall | None", earlier)
        call = again or ActualCall(owner, request, span, nested=context.ignore_effects)
        call.retaken = again is not None
        if self.settings.routes:
            call.scope = context.scope
            request.made_in(call.scope)
        if self.run.resumable:
            call.stack = [(each.f_code.co_filename, each.f_lineno) for each in users_frames(sys._getframe(), context)]
        request.shared &= self.settings.merge and self.settings.mode == "on"
        with table.lock:
            expected = self.lookahead.expect(call)
            # Read-only code is predicted as one call only where one answer can serve several callers.
            request.shared &= not request.transparent or expected.predicted or call.retaken
            request.whole = expected.reads_whole if request.whole is None else request.whole
            owner.varies |= expected.varies
            if not (call.retaken or call.nested):
                owner.count(expected.effects)
            now = self.run.recorder.now()
            call.entry, call.own = table.take(
                request, now, expected.entry, claimed=expected.reserved, locked=not expected.may_wait
            )
            call.first, span.site = call.entry.takers == 1, expected.site or span.site
            call.entry.taker, call.entry.asker = owner, self
            if not call.retaken:
                owner.calls.append(call)
                self.run.steps += [owner] * (len(owner.calls) == 1)
            self.lookahead.took(call)
        if call.own and request.key and request.sent_in_order:
            table.send_order.go_first(call.entry)
        call.pause = self.lookahead.call_began(call, context)
        return call
