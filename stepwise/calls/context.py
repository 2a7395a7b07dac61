"""How a tap finds its run."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import Any, NamedTuple, Protocol

from stepwise.calls.relay import Relay
from stepwise.calls.request import Effect, Request
from stepwise.calls.table import Entry, Table
from stepwise.calls.task import Task
from stepwise.calls.waiting import Sync, blocks_a_loop
from stepwise.scopes import Scope
from stepwise.settings import Settings
from stepwise.trace.model import Span
from stepwise.trace.recorder import Recorder


class Run(Protocol):
    table: Table
    task: Task
    recorder: Recorder
    loop: asyncio.AbstractEventLoop | None

    @property
    def reading(self) -> bool:
        """Whether the scout wants copies of answers."""

    def answered(self, entry: Entry) -> Callable[[], None] | None:
        """A call has ended or grown. Gives the reading that must come before its answer is delivered, if any."""

    def fault(self, error: Exception) -> None:
        """Something went wrong in stepwise itself. It raises only in strict mode."""


class Step(Protocol):
    """What the taps need of a running step. For an early call it is the step that started the reading."""

    name: str
    settings: Settings
    scope: Scope
    max_concurrency: int | None

    @property
    def heard(self) -> bool:
        """Whether there are callback handlers."""

    @property
    def wants_frames(self) -> bool: ...

    @property
    def run(self) -> Run: ...

    @property
    def relay(self) -> Relay: ...

    def scope_now(self) -> Scope:
        """The step's scope, or one that its code has entered."""

    def expects_http(self) -> bool:
        """Whether the scout found that this step uses the body of an HTTP read."""

    def queued(self, ms: float) -> None:
        """The step waited for a rate limiter. The next call that it makes reports that."""

    def open(self, request: Request, parent: Span | None) -> Span: ...

    def note(self, request: Request, span: Span, value: Any) -> None:
        """A call of the real run has ended."""

    def arrive(self, request: Request, span: Span, here: Here) -> Arrival:
        """Count the effects that came before this call, and take its entry."""


class Arrival(Protocol):
    entry: Entry
    own: bool
    reading: Callable[[], None] | None  # the scout reads on from the real values, before the call goes


class Here(NamedTuple):
    step: Step
    span: Span | None  # the parent of what is called here
    within: Entry | None = None  # the call that this code is part of. Further taps only measure.
    meter: Span | None = None  # where network time and retries go
    sent_ms: float | None = None  # when the HTTP request that this code is part of began
    declared: Entry | None = None  # the read-only call that this code is inside
    aside: bool = False  # inside `harmless` code, or a declared read: nothing here counts as a write
    retrieving: bool = False
    owner: object = None  # the model, tool or store being called, whose inner layers are the same call
    frames: tuple[FrameType, ...] = ()  # of the tasks and threads that led here

    @property
    def scope(self) -> Scope:
        return self.step.scope_now()

    @property
    def early(self) -> Entry | None:
        return self.within if self.within and self.within.early else None


current: ContextVar[Here | None] = ContextVar("stepwise", default=None)


PARKED = "stepwise parked this job"  # the text of whatever unwinds a durable job, which a trace shows as a pause


class Abandon(BaseException):
    """Ends an early call. It is no `Exception`, so that no SDK retries it and no `except` swallows it."""


class Trespass(BaseException):
    """Code that the scout took to be pure, and really called, has reached a tap."""


class _Scout(threading.local):
    executing = False


scout = _Scout()


def active() -> Here | None:
    """Where a tap is, unless it is outside any wrapped run or in a task that outlived one."""
    if scout.executing:
        raise Trespass
    here = current.get()
    return None if here is None or (here.step.run.table.left and not here.early) else here


def spare_the_loop(here: Here, io: Sync) -> None:
    """While a sync call in an async step waited for a pool, no other run on its loop would move."""
    if here.step.run.loop and blocks_a_loop(io):
        reason, fix = "its step is async and makes a sync call", "Await the call's async form, such as ainvoke."
        here.step.run.task.hurry(here.step.name, reason, fix)


@contextmanager
def writing(here: Here) -> Iterator[None]:
    """Count a write at both ends, since a read that began at any time during it may have missed it."""
    effect = Effect.NONE if here.aside or here.within else Effect.WORLD
    here.step.run.table.count(effect)
    try:
        yield
    finally:
        here.step.run.table.count(effect)


@contextmanager
def at(here: Here | None) -> Iterator[None]:
    token = current.set(here)
    try:
        yield
    finally:
        current.reset(token)
