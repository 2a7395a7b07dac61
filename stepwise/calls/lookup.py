"""The real run asks for a call: it takes an answer from the table, joins one in flight, or makes the call."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from stepwise.calls import spans
from stepwise.calls.context import Arrival, CallContext, avoid_blocking_loop
from stepwise.calls.execute import Execution
from stepwise.calls.spec import CallSpec
from stepwise.calls.step_threads import lending_slot
from stepwise.calls.table import Entry, TimedEntry
from stepwise.runtime.sync_async import ASYNC, END, SYNC, BlockingIO, blocks_a_loop, finish


class Lookup:
    """One call of the real run. Only the thread or task that makes it uses this.

    Use `answer` for a call that returns a value, and `next` and then `leave` for a stream.
    """

    def __init__(self, io: BlockingIO, here: CallContext, request: CallSpec, send: Callable[[], Any]) -> None:
        self.io, self.request, self.send, self.run = io, request, send, here.step.run
        request.is_async = io.is_async
        if request.kind in ("model", "embedding", "retrieval"):
            avoid_blocking_loop(here, io)
        self.span = spans.begin(here, request)
        self.here = here._replace(span=self.span)
        self.arrival: Arrival | None = None  # None until it has an entry, and again if that was of no use
        self._earlier: Arrival | None = None
        self.execution: Execution | None = None  # set if no other call answers it
        self.position = 0  # how many items of another call's stream it has delivered

    async def _arrive(self) -> Arrival:
        arrival = self.here.step.arrive(self.request, self.span, self.here, self._earlier)
        self.arrival = self._earlier = arrival
        try:
            if pause := arrival.pause:
                arrival.pause = None
                await self.io.pause(pause)
            if arrival.own and self.here.step.max_concurrency:
                await self._make_room()
        except BaseException as error:
            if arrival.own:
                await Execution(self.io, self.here, arrival.entry).end(None, error)
            raise
        self.execution = Execution(self.io, self.here, arrival.entry) if arrival.own else None
        return arrival

    async def _make_room(self) -> None:
        """Wait while early calls fill `max_concurrency`. The launcher leaves room, but it can misjudge."""
        limit, table = self.here.step.max_concurrency, self.run.table
        while limit and not blocks_a_loop(self.io) and len(table.in_flight) > limit and (ahead := table.unjoined()):
            began = self.run.recorder.now()
            await self.io.wait(ahead[0].done)
            self.span.queue_ms += self.run.recorder.now() - began

    async def answer(self) -> Any:
        value, error = None, None
        try:
            while True:
                arrival = await self._arrive()
                entry = arrival.entry
                if self.execution and self.io.is_async and self.request.shared:
                    return (value := await self._share(self.execution, entry))
                if self.execution:
                    return (value := await self.execution.call(self.send))
                await self._join(entry)
                if entry.usable and arrival.first and entry.error:
                    raise entry.error
                if entry.usable and (arrival.first or entry.shareable):
                    adapter = self.request.adapter
                    taken = entry.value if arrival.first else adapter.copy(entry.shared_value)
                    return (value := await adapter.replay(self.io, taken))
        except BaseException as raised:
            error = raised
            raise
        finally:
            self._close(value, error)

    async def _join(self, entry: Entry) -> None:
        if entry.released:
            return
        entry.waiters += 1
        try:
            with lending_slot(entry.request.pooled):
                await self.io.wait(entry.done)
        finally:
            entry.waiters -= 1

    async def _share(self, execution: Execution, entry: Entry) -> Any:
        """Send the call in a task of its own, so that cancelling its first caller does not end it for others."""
        task = asyncio.ensure_future(execution.call(self.send))
        task.add_done_callback(lambda task: task.cancelled() or task.exception())
        entry.abort = partial(task.get_loop().call_soon_threadsafe, task.cancel)  # type: ignore[assignment]
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError as error:
            if not entry.waiters and not task.done():
                task.cancel()
                await asyncio.wait([task])
                await execution.end(None, error)
            raise

    def next(self) -> Coroutine[Any, Any, Any]:
        """The next item of a stream."""
        return self.execution.next(self.send) if self.execution else self._next_by_table()

    async def _next_by_table(self) -> Any:
        """A stream that we abandoned before its first item was delivered is made again."""
        while True:
            entry = (self.arrival or await self._arrive()).entry
            if self.execution:
                return await self.execution.next(self.send)
            assert entry.stream  # nothing but an early call answers another stream
            if not entry.usable and not self.position:
                self.arrival = None
            elif self.position < len(entry.stream.items):
                self.position += 1
                return await self.request.adapter.replay(self.io, entry.stream.items[self.position - 1])
            elif not entry.done.done():
                with lending_slot(entry.request.pooled):
                    await self.io.wait(entry.stream.changed(self.position))
            elif self.position == len(entry.stream.items):
                if entry.error:
                    raise entry.error
                return END

    async def leave(self, error: BaseException | None) -> None:
        """End a stream that its caller has finished with or given up."""
        entry = self.arrival.entry if self.arrival else None
        try:
            if self.execution:
                await self.execution.end(None, error or GeneratorExit())
            elif entry and not entry.ended:
                entry.cancel()
        finally:
            self._close(entry.value if entry else None, error)
            if entry and entry.stream and entry.released:
                entry.stream.items.clear()

    def _close(self, value: Any, error: BaseException | None) -> None:
        span = self.span
        if self.arrival:
            entry = self.arrival.entry
            if not self.arrival.own and (entry.span or not entry.early):
                span.how = "merged"
            else:
                spans.copy_work(entry, span)
                span.how = "early" if entry.early else "direct"
                entry.span = span
            if self.arrival.own:  # any timer or connection made in the call keeps its context, and so its entry
                entry.value = None
        spans.end(self.here, self.request, span, value, error)


def timer_for(here: CallContext, request: CallSpec) -> spans.traced | None:
    """What times a call that the table has no part in, or None if the call needs a `Lookup`."""
    if request.key_omitted:
        return spans.traced(here, request, TimedEntry(request)) if here.step.only_timed else None
    return spans.traced(here, request) if request.key is None else None


def ask(here: CallContext, request: CallSpec, send: Callable[[], Any]) -> Any:
    return finish(Lookup(SYNC, here, request, send).answer())


def ask_async(here: CallContext, request: CallSpec, send: Callable[[], Any]) -> Coroutine[Any, Any, Any]:
    return Lookup(ASYNC, here, request, send).answer()
