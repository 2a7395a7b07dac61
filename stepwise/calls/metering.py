"""Holds a run to its `max_cost`: each model call is priced, waits for room in `RunCost`, and is charged when it ends.

It wraps the function that sends a call, so it is the same for real and early calls, in every mode and through any
client. A call that another call or a cache answers never reaches it. Nothing imports it until a run has a cap.
"""

from __future__ import annotations

import sys
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

from stepwise.calls import spans
from stepwise.calls.context import Abandon, StepView, carried, current
from stepwise.calls.quotes import Quote, quote
from stepwise.calls.run_cost import Reservation, RunCost, reader_of
from stepwise.calls.spec import CallSpec
from stepwise.calls.table import Entry
from stepwise.runtime import clock
from stepwise.runtime.errors import StepwiseError
from stepwise.runtime.sync_async import ASYNC, END, SYNC, BlockingIO, finish, in_thread
from stepwise.settings.scopes import Scope
from stepwise.trace.model import Span
from stepwise.trace.outline import CHARS_PER_TOKEN
from stepwise.trace.usage import Usage, record_usage

UNSEEN_STREAM_TOKENS = 1000  # taken as the length of a plugin's stream, until that reports its usage
enclosing: ContextVar[MeteredCall | None] = ContextVar("stepwise_metered_call", default=None)
carried.append(enclosing)


class MeteredCall:
    """One sending of a model or embedding call. Only the thread or task that sends it, or reads it, uses this."""

    _quote: Quote

    def __init__(self, io: BlockingIO, step: StepView, scope: Scope, request: CallSpec, *, early: bool) -> None:
        assert scope.max_cost is not None
        self._io, self._step, self._request, self._early, self._cap = io, step, request, early, scope.max_cost
        self._adapter = request.adapter  # the request may lose it before a stream has been read to its end
        self._price = partial(quote, request, step.settings, step.gateway, scope)
        self._cost = step.run.task.cost(RunCost)
        self._reservation: Reservation | None = None
        self._used = Span(0, None, request.kind, request.name, 0, 0, None, None)  # takes the reply's usage
        self._used.host, self._used.provider = request.host, request.provider
        self._meter: Span | None = None  # on which the gateway says who answered
        self._items = 0  # of its stream so far
        self._outer: MeteredCall | None = None  # a model class that hands its request on to this call
        self._inner_usd = 0.0  # charged for the calls inside this one, which its own usage would count again
        self._charged = self._priced = False
        if early:  # now, since the launcher reserves under the table's lock
            with suppress(StepwiseError):  # the real run is refused in its turn
                self._quote, self._priced = self._price(), True

    def reserve_early(self) -> bool:
        """Whether an early call has a price, and room under the cap, which it then holds."""
        if self._priced:
            self._reservation = self._cost.reserve_early(self._quote.ceiling, self._cap)
        return self._reservation is not None

    def release(self, usd: float = 0.0) -> None:
        """End the call at this cost. Only the first time counts."""
        if self._reservation and not self._charged:
            self._charged = True
            self._cost.settle(self._reservation, max(0.0, usd - self._inner_usd))
            if self._outer:
                self._outer._inner_usd += max(usd, self._inner_usd)

    def early_sender(self, send: Callable[[], Any], entry: Entry) -> Callable[[], Any]:
        """The same as `sender`, for a call that holds its room already and may be cancelled before it is sent."""
        entry.done.add_done_callback(lambda _: self.release() if entry.error else None)
        return self.sender(send)

    def sender(self, send: Callable[[], Any]) -> Callable[[], Any]:
        """`send`, under the cap."""
        if self._request.streamed:
            return partial(self._async_stream if self._io.is_async else self._stream, send)
        return lambda: self._io.run(self.answer(send))

    async def answer(self, send: Callable[[], Any]) -> Any:
        await self._admit()
        with self._sending():
            answer = await self._io.call(send)
        if self._adapter.intercept(answer, self._following):  # an open stream, charged when it ends
            self._wait_for_reader()
        elif isinstance(answer, Iterator | AsyncIterator):  # a plugin's, which keeps the usage up to date
            self._items = UNSEEN_STREAM_TOKENS
            self._adapter.measure(self._used, answer)
            self._wait_for_reader()
        else:
            self._charge(answer)
        return answer

    async def _admit(self) -> None:
        outer = self._outer = enclosing.get()
        if outer and outer._reservation:  # or this call would wait for the one that is waiting for it
            outer._cost.settle(outer._reservation, 0.0)
        if self._early and not (self._reservation or self.reserve_early()):
            raise Abandon
        if not self._reservation:
            if self._io.is_async and "genai_prices" not in sys.modules:  # loading them would stall the event loop
                await self._io.wait(in_thread(self._price))
            self._quote = self._price()
            self._reservation = await self._cost.reserve(self._io, self._quote.ceiling, self._cap, self._request.name)
        self._meter = here.meter if (here := current.get()) else None

    @contextmanager
    def _sending(self) -> Iterator[None]:
        """Around each wait for the provider. A request that is refused is free, and one that is cut off is not."""
        reservation, token = self._reservation, enclosing.set(self)
        assert reservation
        reservation.reader, reservation.unread_since = reader_of(self._io), None
        try:
            yield
        except BaseException as error:
            cut_off = spans.outcome(error)[0] == "cancelled" and not self._step.run.table.parked
            self._used.served = self._meter.served if self._meter else None
            if completion := getattr(error, "completion", None):  # OpenAI's SDK refused to parse a truncated answer
                record_usage(self._used, completion)
            billed = cut_off or self._items or completion or _may_be_billed(error)
            self.release(self._quote.charge(self._used, self._items) if billed else 0.0)
            raise
        finally:
            enclosing.reset(token)

    def _wait_for_reader(self) -> None:
        assert self._reservation
        self._reservation.so_far, self._reservation.unread_since = self._so_far, clock.monotonic()

    def _so_far(self) -> float:
        used, quoted = self._used, self._quote
        reported = used.input_tokens is not None
        usage = Usage.of(used)._replace(output=used.output_tokens or self._items)
        return (quoted.rates.cost(usage) or 0.0) if reported else quoted.estimate(self._items)

    def _charge(self, answer: Any) -> None:
        """Charge for the usage that the answer reports, or else for its length, or else for the most that it may be."""
        usd, adapter = self._quote.ceiling, self._adapter
        try:
            if answer is not None:
                adapter.measure(self._used, answer)
            self._used.served = self._meter.served if self._meter else None
            guessed = self._used.input_tokens is None and self._request.kind == "model"
            usd = self._quote.charge(self._used, self._answer_tokens(answer) if guessed else 0)
        except Exception as fault:
            self._step.run.fault(fault)
        self.release(usd)

    def _answer_tokens(self, answer: Any) -> int:
        if answer is None:
            return self._items
        said = self._adapter.content(answer) or {}
        parts = [part for name in ("output", "tool_arguments") if (part := said.get(name))]
        if not (parts or self._request.streamed):
            return self._quote.answer_limit
        return max(self._items, len(str(parts)) // CHARS_PER_TOKEN)

    # Streams. `items` collects a chat model's chunks. An SDK's events are measured one at a time instead.

    async def _next(self, source: Any, items: list[Any] | None) -> Any:
        with self._sending():
            item = await self._io.next(source)
        if item is not END:
            self._items += 1
            items.append(item) if items is not None else self._adapter.measure(self._used, item)
            self._wait_for_reader()
        return item

    def _following(self, events: Any) -> Any:
        return self._async_items(events, None) if hasattr(events, "__aiter__") else self._sync_items(events, None)

    def _sync_items(self, source: Any, items: list[Any] | None) -> Iterator[Any]:
        try:
            while (item := finish(self._next(source, items))) is not END:
                yield item
        finally:
            self._charge(items)
            finish(SYNC.close(source))

    async def _async_items(self, source: Any, items: list[Any] | None) -> AsyncIterator[Any]:
        try:
            while (item := await self._next(source, items)) is not END:
                yield item
        finally:
            self._charge(items)
            await ASYNC.close(source)

    def _stream(self, send: Callable[[], Any]) -> Iterator[Any]:
        finish(self._admit())
        with self._sending():
            source = send()
        yield from self._sync_items(source, [])

    async def _async_stream(self, send: Callable[[], Any]) -> AsyncIterator[Any]:
        await self._admit()
        with self._sending():
            items = self._async_items(send(), [])
        try:
            async for item in items:
                yield item
        finally:
            await ASYNC.close(items)


def _may_be_billed(error: BaseException) -> bool:
    """Whether the provider may have done the work: the client timed out, or could not parse the answer."""
    name = type(error).__name__
    return ("Timeout" in name and name not in ("ConnectTimeout", "PoolTimeout")) or name == "ValidationError"
