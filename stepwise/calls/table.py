"""The calls of one invocation, by key and occurrence, and the count of effects that can make a read stale.

Whoever comes first makes a call. An answer that is not `shared` is taken once, so asking three times
gives three samples. An error is an answer too, and is never shared. A read is taken only if, since it began, the run
counted no effect and nothing in the process wrote to a host or store that it read.
"""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable, Container, Hashable, Iterable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any

from stepwise.calls import writes
from stepwise.calls.destinations import Destination
from stepwise.calls.send_order import SendOrder
from stepwise.calls.spec import CallSpec, Effect
from stepwise.runtime import forks
from stepwise.runtime.streams import StreamBuffer
from stepwise.trace.model import Span


class Entry:
    """One call that is in flight or has ended. Most fields keep their defaults, so those are set on the class.

    The thread or task that sends the call writes its outcome, sets `ended` under `CallTable.lock`, and then calls
    `release`. Others read the outcome only after `ended`. The real run's threads write the fields about takers.
    """

    # Of an early call, set by the launcher before it starts
    guessed = False
    step = ""
    site: str | None = None
    superstep = 0  # as its predictor counts them

    # Its takers. The table's lock guards the first three
    takers = 0
    taker: Any = None  # the step that last asked for it
    asker: Any = None  # that step, or the `@task` in it
    waiters = 0  # how many takers are waiting for it to end
    span: Span | None = None  # of the first taker

    # Its outcome
    ended = False
    usable = True  # its first taker may have its outcome
    answered_early = False  # an early request answered its own, so its time says nothing of its host
    sent = False  # an HTTP request was made for it
    value: Any = None
    error: BaseException | None = None
    shared_value: Any = None  # a copy of `value` that nobody's code has touched, for later takers
    view: tuple[Any] | None = None  # what the user's code gets from `value`, for predictors
    preview: Any = None  # what its stream has settled so far, for predictors
    stream: StreamBuffer[Any] | None = None  # the items so far, if it is early and streams

    # Any thread may cancel it
    cancelled = False
    abort: Callable[[], None] | None = None  # interrupts the sending
    released = False  # those who wait for it may go on

    def __init__(self, request: CallSpec, count: int, now: float, *, early: bool) -> None:
        self.request, self.early = request, early
        self.count, self.began = count, writes.now()  # the run's effects and the process's writes, when it began
        self.resources, self.position = request.resources, request.position
        self.shareable = request.shared  # later takers may have its outcome too
        self.work = Span(0, None, request.kind, request.name, now, now, None, None)  # what was measured of it
        self.on_taken: list[Callable[[], object]] = []
        if early and request.streamed:
            self.stream = StreamBuffer()

    @property
    def done(self) -> Future[None]:
        """Done once the outcome may be delivered. It is made on demand, since nobody waits for most calls."""
        done: Future[None] = vars(self).get("_done") or vars(self).setdefault("_done", Future())
        if self.released:
            _finish(done)
        return done

    def reads_from(self, resource: Hashable) -> None:
        """The call has reached a host or a store."""
        self.sent = True
        if resource not in self.resources:
            self.resources = (*self.resources, resource)

    def release(self) -> None:
        """Wake those who wait for it."""
        self.released = True
        if done := vars(self).get("_done"):
            _finish(done)
        if self.stream:
            self.stream.close()

    def cancel(self) -> None:
        self.cancelled, self.usable = True, False
        if abort := self.abort:
            abort()


class TimedEntry(Entry):
    """A call that is only timed, as the taps inside it see it. It is in no table, and its own span is its `work`."""

    early = shareable = False
    count = began = 0
    takers = 1

    def __init__(self, request: CallSpec) -> None:
        self.request, self.resources, self.position = request, request.resources, request.position
        self.on_taken = []


def _finish(done: Future[None]) -> None:
    if not done.done():
        with suppress(InvalidStateError):  # another thread did it at this moment
            done.set_result(None)


class CallTable:
    """One run's. Every thread of the run and its predictors uses it.

    `lock` guards `entries`, `early`, `in_flight`, `failed`, `counts` and `closed`. The other collections are only
    added to or popped, one item at a time, and need no lock.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.entries: dict[bytes, list[Entry]] = {}  # those that someone could take, by key
        self.early: list[Entry] = []  # all that were started early
        self.in_flight: set[Entry] = set()
        self.failed: set[bytes] = set()  # keys whose early call was of no use, and is not tried again
        self.counts = {Effect.NONE: 0, Effect.MEMORY: 0, Effect.WORLD: 0}  # effects of at least each level
        self.cache_lookups: set[bytes] = set()  # the reads looked up in the cache across runs
        self.used: set[Destination] = set()  # where the real run has sent requests
        self.refusals: dict[Hashable, Any] = {}  # of early requests, until the real run repeats them
        self.repeated: set[Hashable] = set()  # the calls that have had their one repeat
        self.send_order = SendOrder()
        self.forks = forks.count  # when it was made
        self.closed = False
        self.ended = False  # it is closed, and the steps that were still running have ended too
        self.parked = False  # its durable job is unwinding, and a call that went by the taps would be sent

    @property
    def bypassed(self) -> bool:
        """Whether the taps let calls through untouched, as the run is over or is another process's."""
        return (self.ended and not self.parked) or self.forks != forks.count

    @property
    def inherited(self) -> bool:
        """Whether this is a forked child's copy, whose locks and calls belong to threads that are not here."""
        return self.forks != forks.count

    def note_used(self, destinations: Iterable[Destination]) -> None:
        for destination in destinations:
            self.used.update((destination, destination.without_model_at_a_provider()))

    def count(self, effect: Effect) -> None:
        """Count an effect, which makes the reads that began before it stale."""
        if effect:
            with self.lock:
                self.counts[Effect.MEMORY] += 1
                self.counts[Effect.WORLD] += effect == Effect.WORLD

    def fresh(self, entry: Entry) -> bool:
        """Whether an entry is usable, and nothing has happened since it began that could change its answer."""
        invalidated_by = entry.request.invalidated_by
        overtaken = invalidated_by and writes.since(entry.began, entry.resources)
        return entry.usable and entry.count == self.counts[invalidated_by] and not overtaken

    def changes(self) -> tuple[int, int]:
        """A value that stays the same for as long as no fresh entry can have become stale."""
        return self.counts[Effect.MEMORY], writes.latest

    def find(self, request: CallSpec, claimed: Container[Entry] = (), wanted: Entry | None = None) -> Entry | None:
        """The entry that a call with this request would take now."""
        if not (entries := self.entries.get(request.key or b"")):
            return None
        for entry in (wanted, *entries) if wanted in entries else entries:
            assert entry
            shared = request.shared and entry.shareable and request.position == entry.position
            routed_alike = entry.request.step_patterns == request.step_patterns
            if routed_alike and self.fresh(entry) and (shared or not (entry.takers or entry in claimed)):
                return entry
        return None

    def add(self, request: CallSpec, now: float, *, early: bool) -> Entry:
        """A new entry in flight. The caller holds `lock`."""
        entry = Entry(request, self.counts[request.invalidated_by], now, early=early)
        if request.key and (early or request.shared):
            kept = [other for other in self.entries.get(request.key, ()) if self.fresh(other)]
            self.entries[request.key] = [*kept, entry]
        if early:
            self.early.append(entry)
        self.in_flight.add(entry)
        return entry

    def take(
        self,
        request: CallSpec,
        now: float,
        wanted: Entry | None,
        *,
        claimed: Container[Entry] = (),
        locked: bool = False,
    ) -> tuple[Entry, bool]:
        """An entry for the real run, and whether the taker must send the call itself.

        `wanted` is preferred, and `claimed` entries are kept for later calls. A `locked` caller holds a lock, so it
        does not wait for an early call.
        """
        with self.lock:
            found = self.find(request, claimed, wanted)
            if found and not found.ended:
                on_loop = found.request.is_async and not request.is_async and asyncio._get_running_loop()
                found = None if on_loop or (locked and found.early) else found
            entry = found or self.add(request, now, early=False)
            entry.takers += 1
            if entry.takers == 1:
                entry.position = request.position
            while entry.on_taken:
                entry.on_taken.pop()()
            return entry, found is None

    def move(self, entry: Entry, old_key: bytes, key: bytes) -> None:
        """Let an early call answer another request, which has been shown to be the same to its server."""
        with self.lock:
            if entry in (kept := self.entries.get(old_key, [])):
                self.entries[old_key] = [other for other in kept if other is not entry]
                self.entries[key] = [*self.entries.get(key, ()), entry]

    def fresh_reads(self) -> list[Entry]:
        """The reads that someone could still take, and that an unanalysed step would make stale."""
        with self.lock:
            entries = [entry for entries in self.entries.values() for entry in entries]
        return [e for e in entries if e.request.invalidated_by and self.fresh(e) and (e.shareable or not e.takers)]

    def has_untaken_reads(self) -> bool:
        return any(not entry.takers for entry in self.fresh_reads())

    def unjoined(self) -> list[Entry]:
        """The early calls in flight that the real run has not asked for yet."""
        with self.lock:
            return [entry for entry in self.in_flight if entry.early and not entry.takers]

    def close(self) -> list[Entry]:
        """Drop everything, and return the early calls that were still in flight."""
        with self.lock:
            self.closed = True
            self.entries.clear()
            in_flight = [entry for entry in self.in_flight if entry.early or entry.abort]
        for entry in in_flight:
            entry.cancel()
        return in_flight
