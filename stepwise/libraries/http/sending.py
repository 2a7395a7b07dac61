"""Sending one HTTP request for a call, and repeating it once if our early calls may have got it refused.

Every other reply and error reaches the caller as it came (safety rule 6).
"""

from __future__ import annotations

import socket
from collections.abc import Callable, Hashable
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple

from stepwise.calls import hosts
from stepwise.calls.context import Abandon, CallContext, active
from stepwise.calls.destinations import identifying
from stepwise.libraries.http.client import HttpLibrary, Reply, WireRequest
from stepwise.libraries.http.timing import Sending, note_failure, number_in
from stepwise.runtime import clock
from stepwise.runtime.sync_async import BlockingIO, blocks_a_loop
from stepwise.runtime.urls import host_of
from stepwise.trace.decisions.calls import REFUSED

REFUSALS = (429, 503)
LONGEST_WAIT_S = 60.0  # for a call with no timeout, or a very long one
OTHER_RUNS_S = 1.0  # how long a call waits for the early calls of other runs, and for any on its own event loop


class Refusal(NamedTuple):
    """A 429 or 503 that our early calls may have caused."""

    allowed_at: float  # when its `Retry-After` ends, on the monotonic clock
    response: Any  # a `Reply`, or the library's own


async def attempt(
    io: BlockingIO,
    client: HttpLibrary,
    wire: WireRequest,
    send: Callable[[], Any],
    here: CallContext | None = None,
    *,
    watched: bool = False,
    refused: Any = None,
) -> Any:
    """Send a request, and return the library's response. It is `watched` once the run's watcher has seen it.

    `refused` is the response to a first try that was sent elsewhere, beside early calls.
    """
    if (here := here or active()) is None:
        return await io.call(send)
    if (watcher := here.step.run.watcher) and not watched:
        return await watcher.send(io, here, client, wire, lambda: attempt(io, client, wire, send, watched=True))
    host = hosts.host((here.within and here.within.request.host) or host_of(wire.url))
    table, began = here.step.run.table, clock.monotonic()
    # Where an early call was refused, the real run's own request is the one repeat.
    response = refusal = table.refusals.pop(_identity(wire), None) if table.refusals and not here.early else None
    if refused is not None:
        response, refusal = refused, await _as_refusal(io, here, host, client, wire, refused)
    elif refusal is None:
        crowded, started = _crowded(here, host), host.early_started
        with (_EarlySending if here.early else Sending)(here, client) as sending:
            response = sending.answered(await io.call(send))
        if crowded or host.early_started != started:
            refusal = await _as_refusal(io, here, host, client, wire, response)
    if refusal:
        patience_s = min(LONGEST_WAIT_S, wire.timeout_s or LONGEST_WAIT_S) - (clock.monotonic() - began)
        response = client.rebuild(refusal.response) if type(refusal.response) is Reply else refusal.response
        table.repeated.add(_call_of(here))
        if refusal.allowed_at - clock.monotonic() <= patience_s:
            await io.call(client.discard, response)
            await _wait_to_repeat(io, here, host, refusal.allowed_at, patience_s)
            with Sending(here, client) as sending:  # an early call has left the repeat to the real run
                response = sending.answered(await io.call(send))
    note_failure(here, client, response)
    return response


def _identity(wire: WireRequest) -> Hashable:
    """What matches a real request with the early one that was refused."""
    return wire.client, wire.method, wire.url, wire.body, tuple(identifying(wire.headers))


def _call_of(here: CallContext) -> Hashable:
    """The call that a request is part of. Its client may send several, of which only one is repeated."""
    span = here.meter or here.span
    return here.within or (span and span.id)


def _crowded(here: CallContext, host: hosts.Host) -> bool:
    """Whether the host has a call now that the plain run would not have sent yet. That may be this one."""
    early = here.early
    return len(host.early) > 1 or not early.takers if early else bool(host.early)


async def _as_refusal(
    io: BlockingIO, here: CallContext, host: hosts.Host, client: HttpLibrary, wire: WireRequest, response: Any
) -> Refusal | None:
    """The refusal, if this is one that may be repeated. An early call ends here, and leaves that to the real run."""
    if client.status(response) not in REFUSALS or client.header(response, "x-should-retry") == "false":
        return None
    run = here.step.run
    host.refused()
    run.recorder.decide(REFUSED.at(here.step.name))
    if not (here.repeatable and wire.repeatable) or _call_of(here) in run.table.repeated:
        return None
    refusal = Refusal(clock.monotonic() + _retry_after_s(client, response), await client.buffer(io, response))
    if here.early:
        run.table.refusals[_identity(wire)] = refusal
        raise Abandon
    return refusal


async def _wait_to_repeat(
    io: BlockingIO, here: CallContext, host: hosts.Host, allowed_at: float, patience_s: float
) -> None:
    host.repeating += 1
    try:
        await _let_early_calls_end(io, here, host, patience_s)
        await io.sleep(allowed_at - clock.monotonic())
    finally:
        host.repeating -= 1


async def _let_early_calls_end(io: BlockingIO, here: CallContext, host: hosts.Host, patience_s: float) -> None:
    """Wait for the host's early calls. A host that takes one call at a time would refuse the repeat too."""
    now, own = clock.monotonic(), set(here.step.run.table.unjoined())
    for entry in list(host.early):
        limit_s = patience_s if entry in own and not blocks_a_loop(io) else min(patience_s, OTHER_RUNS_S)
        await io.wait(entry.done, now + limit_s - clock.monotonic())


def _retry_after_s(client: HttpLibrary, response: Any) -> float:
    if (ms := number_in(client.header(response, "retry-after-ms"))) is not None:
        return ms / 1000
    if (seconds := number_in(said := client.header(response, "retry-after") or "0")) is not None:
        return seconds
    try:
        return (parsedate_to_datetime(said) - datetime.now(UTC)).total_seconds()
    except (TypeError, ValueError):
        return 0.0


class _EarlySending(Sending):
    """An early call ends, and leaves the request to the real run, if it was cancelled or found no free connection."""

    def __enter__(self) -> Sending:
        self._check(None)
        return super().__enter__()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        super().__exit__(kind, error, traceback)
        if isinstance(error, Exception):
            self._check(error)

    def _check(self, error: Exception | None) -> None:
        if (early := self._here.early) and (early.cancelled or type(error).__name__ == "PoolTimeout"):
            raise Abandon from error


def connected(here: CallContext, sock: Any, *, busy: Callable[[], bool] = lambda: True) -> None:
    """A request is about to use a connection. Let cancelling an early call close it."""
    if here.early and sock is not None and not here.early.request.is_async:

        def abort() -> None:
            if busy():
                with suppress(OSError):
                    socket.socket.shutdown(sock, socket.SHUT_RDWR)

        here.early.abort = abort
        if here.early.cancelled:
            raise Abandon
