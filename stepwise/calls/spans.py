"""Fills in the span of a call or a step."""

from __future__ import annotations

import asyncio
from contextvars import Token
from typing import Any

from stepwise.calls.context import PARKED, Abandon, CallContext, current
from stepwise.calls.spec import NO_ADAPTER, CallSpec
from stepwise.calls.table import Entry
from stepwise.trace.model import Span, Status


def outcome(error: BaseException | None) -> tuple[Status, str | None]:
    """A span's status, and the class of its error. LangGraph pauses and redirects a run by raising."""
    if error is None:
        return "ok", None
    names = {cls.__name__ for cls in type(error).__mro__}
    if "GraphBubbleUp" in names or error.args[:1] == (PARKED,):
        return "ok" if "ParentCommand" in names else "paused", None
    if isinstance(error, asyncio.CancelledError | GeneratorExit | KeyboardInterrupt | Abandon):
        return "cancelled", None
    return "error", type(error).__name__


def begin(here: CallContext, request: CallSpec) -> Span:
    span = here.step.open(request, here.span)
    span.host, span.provider = request.host, request.provider
    return span


def end(here: CallContext, request: CallSpec, span: Span, value: Any, error: BaseException | None) -> None:
    run = here.step.run
    span.got_ms = run.recorder.now()
    if span.how == "merged":
        span.start_ms = span.end_ms = span.got_ms
    elif span.how == "direct" or span.end_ms <= span.start_ms:
        span.end_ms = span.got_ms
    if error is None:
        request.adapter.follow(span, value, run.recorder.now)
    else:
        span.status, span.error = outcome(error)
        span.retries -= bool(span.retries)  # failed attempts were counted, and none followed the last
    try:
        here.step.note(request, span, value)
        if here.step.settings.store_content:
            span.content = request.adapter.content(value)
    except Exception as fault:
        run.fault(fault)
    run.recorder.close(span)


def copy_work(entry: Entry, span: Span) -> None:
    """Give a span what was measured while its entry's call was sent."""
    work = entry.work
    span.start_ms, span.end_ms, span.first_token_ms = work.start_ms, work.end_ms, work.first_token_ms
    span.network_ms, span.connect_ms, span.served = work.network_ms, work.connect_ms, work.served
    span.retries, span.retry_ms, span.server_ms = work.retries, work.retry_ms, work.server_ms
    span.input_tokens, span.output_tokens = work.input_tokens, work.output_tokens
    span.cached_tokens, span.billing = work.cached_tokens, work.billing
    span.guessed, span.sql_ms = entry.guessed, max(span.sql_ms, work.sql_ms)


def mark(request: CallSpec, span: Span | None, value: Any) -> None:
    """Say on an answer that it is degraded, if it is."""
    if span and span.served and span.served.degraded:
        request.adapter.mark_degraded(value, span.served.degraded)


def measure(here: CallContext, request: CallSpec, span: Span, value: Any) -> None:
    if not request.streamed:
        mark(request, span, value)
    try:
        request.adapter.measure(span, value)
        if span.served and span.served.reused_tokens is not None and span.cached_tokens is not None:
            span.cached_tokens = span.served.reused_tokens  # without the tokens that warming evaluated for this call
    except Exception as fault:
        here.step.run.fault(fault)


class traced:
    """Times a call that the table has no part in. The block appends the call's result to the list that it is given.

    With an `entry`, the code inside is part of that call, as it is under `Execution`. It is a class, as `contextlib`
    costs several times as much.
    """

    _tokens: tuple[object, Token[CallContext | None]]
    __slots__ = ("_entry", "_here", "_inside", "_request", "_results", "_span", "_tokens")

    def __init__(self, here: CallContext, request: CallSpec, entry: Entry | None = None, **inside: Any) -> None:
        self._here, self._request, self._entry, self._inside = here, request, entry, inside
        self._results: list[Any] = []

    def __enter__(self) -> list[Any]:
        here, entry = self._here, self._entry
        span = self._span = begin(here, self._request)
        if entry:
            entry.work = span
            self._tokens = None, current.set(here._replace(span=span, meter=span, within=entry, repeatable=True))
        else:
            meter = span if self._request.kind in ("model", "embedding") else None
            inside = here._replace(span=span, meter=meter, **self._inside)
            self._tokens = here.step.run.recorder.enter(span), current.set(inside)
        return self._results

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        here, value = self._here, self._results[0] if self._results else None
        current.reset(self._tokens[1])
        if error is None and self._request.adapter is not NO_ADAPTER:
            measure(here, self._request, self._span, value)
        here.step.run.recorder.leave(self._tokens[0])
        end(here, self._request, self._span, value, error)
