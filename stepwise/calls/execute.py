"""Sends the call of a table entry, for the real run or early, and records its outcome in the entry."""

from __future__ import annotations

import asyncio
import traceback
from collections.abc import Callable
from contextvars import Context
from dis import opmap
from functools import partial
from typing import Any

from stepwise.calls import hosts, spans
from stepwise.calls.cache import through_cache
from stepwise.calls.context import Abandon, CallContext, at, current
from stepwise.calls.table import Entry
from stepwise.runtime.sync_async import ASYNC, END, SYNC, BlockingIO, finish, in_thread
from stepwise.runtime.threads import NoThread

AT_ONCE_MS = 1000  # an error this soon may come of running on another thread


class Execution:
    """One sending of a call. Only the thread or task that sends it uses this, and it writes the entry's outcome."""

    def __init__(self, io: BlockingIO, here: CallContext, entry: Entry) -> None:
        self.io, self.entry, self.request, self.run = io, entry, entry.request, here.step.run
        if self.request.transparent and not entry.early:
            self.here = here._replace(ignore_effects=True, declared=entry, read_only=True)
        else:
            self.here = here._replace(within=entry, meter=entry.work, repeatable=True)
        # A host's pace matters only to early calls, so a run with no predictor does not measure it.
        self.host = None if self.request.key_omitted else hosts.host(self.request.host, pooled=self.request.pooled)
        self.departure = self.host and self.host.depart()
        self.source: Any = None  # the library's iterator, if the call streams
        self.items: list[Any] = []  # of the stream so far: copies, if a predictor will look at them
        self.copying = self.run.wants_answers or entry.early
        self.preview = self.request.adapter.preview() if self.copying else None
        entry.work.start_ms = self.run.recorder.now()

    async def call(self, send: Callable[[], Any]) -> Any:
        """Send a call that does not stream, and return its answer."""
        cached = self.request.cached_as
        try:
            with at(self.here):
                value = await (through_cache(self.io, self.here, self.entry, send) if cached else self.io.call(send))
        except BaseException as error:
            await self.end(None, error)
            raise
        await self.end(value, None)
        return value

    async def next(self, send: Callable[[], Any]) -> Any:
        """The next item of a stream, or END."""
        entry, work = self.entry, self.entry.work
        token = current.set(self.here)  # `at` would cost each token three more calls
        try:
            try:
                self.source = self.source or send()
                item = await self.io.next(self.source)
            finally:
                current.reset(token)
            if entry.cancelled:
                raise Abandon
        except BaseException as error:
            await self.end(None, error)
            raise
        if item is END:
            await self.end(self.items, None)
            return END
        if work.first_token_ms is None:
            work.first_token_ms = self.run.recorder.now() - work.start_ms
            spans.mark(self.request, work, item)
        self.items.append(self.request.adapter.copy(item) if self.copying else item)
        if entry.stream:
            entry.stream.push(item)
        if self.preview and (preview := self.preview.feed(item)) is not None:
            entry.preview = preview
            await self._notify_predictors()
        return item

    async def end(self, value: Any, error: BaseException | None) -> None:
        """Record the outcome and wake those who wait for it. Only the first call counts."""
        entry, request = self.entry, self.request
        if entry.ended:
            return
        entry.work.end_ms, entry.abort = self.run.recorder.now(), None
        if error is not None:
            entry.work.status, entry.work.error = spans.outcome(error)
        entry.value, entry.error = value, error
        if self._is_a_read_for_later():
            self.run.table.send_order.wait(entry, entry.superstep)
        try:
            if error is None:
                spans.measure(self.here, request, entry.work, value)
                if entry.shareable or self.run.wants_answers:
                    self._copy_answer(value)
        finally:
            self._record_end(error)
        try:
            if self.source is not None:
                await self.io.close(self.source)
            if entry.usable or not entry.early:
                await self._notify_predictors()
        finally:
            self.run.table.send_order.give_way(entry)
            entry.release()

    def _is_a_read_for_later(self) -> bool:
        """Whether it is an early read on a thread of its own, which the real run has not asked for yet."""
        entry, is_read = self.entry, bool(self.request.invalidated_by)
        return entry.early and is_read and not (entry.takers or entry.cancelled or self.io.is_async)

    def _record_end(self, error: BaseException | None) -> None:
        entry, request, table = self.entry, self.request, self.run.table
        with table.lock:
            entry.shareable &= error is None
            entry.usable &= error is None or (entry.early and _is_the_calls_own(error, entry))
            entry.ended = True
            table.in_flight.discard(entry)
            if entry.early and not entry.usable and request.key:
                table.failed.add(request.key)
        if not (self.host and self.departure):
            return
        if entry.early:
            self.host.early.discard(entry)
        served = entry.work.served  # the time of a call that we held or sent elsewhere says nothing of its host
        held = request.pooled or entry.answered_early or (served and (served.tier or served.held_ms or served.endpoint))
        # Overlapped turns end one tool's time apart, which would look like a queue.
        timed = request.kind == "model" and error is None and not (held or request.adapter.made_up_ids)
        self.host.arrive(self.departure, request.name if timed else None, entry.work.output_tokens)

    def _copy_answer(self, value: Any) -> None:
        entry, request = self.entry, self.request
        try:
            entry.shareable &= request.adapter.can_share(value)
            if entry.shareable and request.key:
                entry.shared_value = request.adapter.copy(value)
            if self.run.wants_answers and (self.copying or not request.streamed) and (entry.usable or not entry.early):
                seen = value if request.streamed else request.adapter.copy(value)
                entry.view = (request.adapter.view(seen),)
        except Exception:  # an answer that cannot be copied goes only to its first taker
            entry.shareable = False

    async def _notify_predictors(self) -> None:
        """Predictors see an answer before the real step does, so that they evaluate it before it changes anything."""
        if pause := self.run.answered(self.entry):
            self.run.table.send_order.give_way(self.entry)
            await self.io.pause(pause)


def _is_the_calls_own(error: BaseException, entry: Entry) -> bool:
    """Whether the real run would have met this error too, so that it is handed over and the call is not made again.

    The user's code may instead fail because it ran on another thread, as with an SQLite connection. Such an error
    comes at once, from a library, before anything is sent.
    """
    if not isinstance(error, Exception):
        return False
    if not entry.request.transparent or entry.sent or isinstance(error, OSError):
        return True
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    code = frame.f_code
    deliberate = code.co_code[frame.f_lasti] == opmap["RAISE_VARARGS"] and "-packages" not in code.co_filename
    return deliberate or entry.work.end_ms - entry.work.start_ms > AT_ONCE_MS


def start_early(here: CallContext, entry: Entry, send: Callable[[], Any], variables: Context) -> None:
    """Start a call that the real run has not reached."""
    host = hosts.host(entry.request.host, pooled=entry.request.pooled)
    host.early.add(entry)
    host.early_started += 1
    io = ASYNC if entry.request.is_async else SYNC
    execution = Execution(io, here, entry)

    async def make() -> None:
        try:
            if entry.request.sent_in_order:
                here.step.run.table.send_order.wait(entry, entry.superstep)
            if entry.cancelled:
                await execution.end(None, Abandon())
            elif entry.request.streamed:
                while await execution.next(send) is not END:
                    pass
            else:
                await execution.call(send)
        except BaseException as error:
            if error is not entry.error and isinstance(error, Exception):
                here.step.run.fault(error)

    if not io.is_async:
        try:
            in_thread(lambda: variables.run(finish, make()))
        except NoThread:
            host.narrow(len(host.early) // 2)  # the app needs threads too
            finish(execution.end(None, Abandon()))
        return
    loop = here.step.run.loop
    assert loop

    async def cancellable() -> None:
        task = asyncio.current_task()
        assert task
        entry.abort = partial(loop.call_soon_threadsafe, task.cancel)  # type: ignore[assignment]
        await make()

    schedule = loop.call_soon if asyncio._get_running_loop() is loop else loop.call_soon_threadsafe
    schedule(lambda: loop.create_task(cancellable(), context=variables))
