"""How a tap finds its run: a context variable holds the running step, and what the current code is inside.

`RunView` and `StepView` are all that the taps know of the real run, which lies in a higher layer.
"""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import Any, NamedTuple, Protocol

from stepwise.calls import writes
from stepwise.calls.gateway import Gateway
from stepwise.calls.handle import RunHandle
from stepwise.calls.spec import CallSpec, Effect
from stepwise.calls.table import CallTable, Entry
from stepwise.runtime import forks
from stepwise.runtime.sync_async import BlockingIO, Pause, blocks_a_loop
from stepwise.settings.options import Settings
from stepwise.settings.scopes import Scope
from stepwise.trace.decisions.calls import BLOCKS_A_LOOP
from stepwise.trace.model import Span
from stepwise.trace.recorder import Recorder


class WireWatcher(Protocol):
    """Sees each HTTP request of a run as it is sent, and may have its response already. The learner is one."""

    async def send(self, io: BlockingIO, here: CallContext, client: Any, wire: Any, send: Callable[[], Any]) -> Any:
        """The response to a request. Awaiting `send()` gets it in the usual way."""

    def wrote(self, here: CallContext) -> None:
        """A tapped call that is a side effect is about to begin."""

    def call_began(self, call: Any, context: CallContext) -> None:
        """As for a `Lookahead`. It is for steps that have none."""


class RunView(Protocol):
    """What the taps need of a run."""

    table: CallTable
    task: RunHandle
    recorder: Recorder
    loop: asyncio.AbstractEventLoop | None
    watcher: WireWatcher | None

    @property
    def wants_answers(self) -> bool:
        """Whether a predictor wants copies of answers."""

    def answered(self, entry: Entry) -> Pause | None:
        """Report that a call ended, or that its stream settled more. Returns any pause to make before delivery."""

    def fault(self, error: Exception) -> None:
        """Record a fault in stepwise itself. In strict mode the run raises it at its end."""


class StepView(Protocol):
    """What the taps need of a running step. For an early call it stands for a step that has not begun."""

    name: str
    settings: Settings
    scope: Scope
    max_concurrency: int | None
    only_timed: bool  # its run has no predictor, so its calls get no keys and pass by the table
    traces_briefly: bool  # also, the process is short of CPU, so calls are not compared for an audit

    @property
    def has_handlers(self) -> bool:
        """Whether there are callback handlers."""

    @property
    def wants_keys(self) -> bool:
        """Whether anything could use a call's key or destination now. Working them out is most of a tap's cost."""

    @property
    def wants_frames(self) -> bool:
        """Whether a predictor wants the user's frames that lead to a call."""

    @property
    def run(self) -> RunView: ...

    @property
    def gateway(self) -> Gateway: ...

    def scope_now(self) -> Scope:
        """The step's scope, or one that its code has entered."""

    def detached(self) -> StepView:
        """A stand-in with this step's restrictions and no run, for a thread or a forked child that outlives it."""

    def queued(self, ms: float) -> None:
        """The step waited for a rate limiter. The next call that it makes reports that."""

    def open(self, request: CallSpec, parent: Span | None) -> Span:
        """Begin the span of a call, and note that the run has used its destinations."""

    def note(self, request: CallSpec, span: Span, value: Any) -> None:
        """Annotate the span of a call that has ended."""

    def arrive(self, request: CallSpec, span: Span, here: CallContext, earlier: Arrival | None) -> Arrival:
        """Count the effects that came before this call, and take its entry. `earlier` is its last try, if any."""


class Arrival(Protocol):
    """What the table gave the real run when it asked for a call."""

    entry: Entry
    own: bool  # the call is the real run's to make
    first: bool  # nobody has taken this entry before
    pause: Pause | None  # lets the scout evaluate the step on its real values, before the call is sent


class Retrieval:
    """One call of a retriever. A read inside it merges only with the read at the same position in an equal call."""

    def __init__(self, identity: Hashable) -> None:
        self.identity = identity
        self._sent: dict[int, int] = {}

    def count(self, likeness: int) -> int:
        """Note a request, and return how many equal ones came before it. A retriever that pages may repeat one."""
        before = self._sent.get(likeness, 0)
        self._sent[likeness] = before + 1
        return before


class CallContext(NamedTuple):
    """Where the current code stands in a run. The taps call it `here`, and make a changed copy for each inner call."""

    step: StepView
    span: Span | None  # the parent of what is called here
    within: Entry | None = None  # the call that this code is part of. Further taps only measure.
    meter: Span | None = None  # the span that network time and retries are added to
    sent_ms: float | None = None  # when the HTTP request that this code is part of began
    declared: Entry | None = None  # the read-only call that this code is inside
    ignore_effects: bool = False  # inside `harmless` code, or a declared read: nothing here counts as a write
    read_only: bool = False  # inside `read_only` code, where every request is a known read
    repeatable: bool = False  # inside a model call or a known read, which may be sent again after a refusal
    retrieval: Retrieval | None = None  # the call of a retriever that this code is inside
    owner: object = None  # the model, tool or store being called, whose inner layers are the same call
    frames: tuple[FrameType, ...] = ()  # of the tasks and threads that led here

    @property
    def scope(self) -> Scope:
        return self.step.scope_now()

    @property
    def wants_keys(self) -> bool:
        """Whether a call here needs its key. Inside declared code, reads can merge even with no predictor."""
        return self.ignore_effects or self.step.wants_keys

    @property
    def traces_briefly(self) -> bool:
        """Whether a call here is only to be timed and priced."""
        return self.step.traces_briefly and not self.ignore_effects

    @property
    def early(self) -> Entry | None:
        """The early call that this code is part of."""
        return self.within if self.within and self.within.early else None


current: ContextVar[CallContext | None] = ContextVar("stepwise", default=None)


carried: list[ContextVar[Any]] = []  # what else a step's threads must have, such as the journal of its job

PARKED = "stepwise parked this job"  # the text of whatever unwinds a durable job, which a trace shows as a pause


class Abandon(BaseException):
    """Ends an early call. It is no `Exception`, so that no SDK retries it and no `except` swallows it."""


class ScoutReachedTap(BaseException):
    """Code that the scout took to be pure, and really called, has reached a tap."""


class _Scout(threading.local):
    executing = False  # the scout is really calling code on this thread


scout = _Scout()


def active() -> CallContext | None:
    """The current context, or None outside any wrapped run. Code that outlives its run keeps only its restrictions."""
    if scout.executing:
        raise ScoutReachedTap
    here = current.get()
    if here is None or not ((table := here.step.run.table).ended or table.forks != forks.count):  # the usual case
        return here
    if not table.bypassed or (here.early and not table.inherited):
        return here
    return CallContext(here.step.detached(), None) if here.scope.restricted else None


def avoid_blocking_loop(here: CallContext, io: BlockingIO) -> None:
    """Keep a sync call in an async step out of pools. While it waited, no other run on its loop would move."""
    if here.step.run.loop and blocks_a_loop(io):
        here.step.run.task.release_early(here.step.name, BLOCKS_A_LOOP)


@contextmanager
def writing(here: CallContext, resource: Hashable | None = None) -> Iterator[None]:
    """Count a write at both ends, since a read that began at any time during it may have missed it."""
    effect = Effect.NONE if here.ignore_effects or here.within else Effect.WORLD
    here.step.run.table.count(effect)
    try:
        with writes.to(resource):
            yield
    finally:
        here.step.run.table.count(effect)


class at:
    """Makes a context current for a block. It is a class, as `contextlib` costs several times as much."""

    __slots__ = ("_here", "_token")

    def __init__(self, here: CallContext | None) -> None:
        self._here = here

    def __enter__(self) -> None:
        self._token = current.set(self._here)

    def __exit__(self, *error: object) -> None:
        current.reset(self._token)
