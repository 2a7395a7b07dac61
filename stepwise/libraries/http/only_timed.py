"""The short way for an HTTP request in a run with no predictor, where it needs nothing but timing.

Most runs of a busy server are such runs, and most of their requests are part of a model call or are a retriever's GET.
Any other request goes by `wire.exchange`, as does one that an option, a restriction or an early call bears on.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

from stepwise.calls import hosts, spans
from stepwise.calls.context import CallContext, current
from stepwise.calls.spec import CallSpec
from stepwise.calls.table import TimedEntry
from stepwise.libraries.http.client import HttpLibrary
from stepwise.libraries.http.sending import REFUSALS, attempt
from stepwise.libraries.http.timing import Sending, note_failure
from stepwise.runtime.sync_async import BlockingIO
from stepwise.runtime.urls import host_of
from stepwise.trace.literals import request_name


def timed_request(here: CallContext, client: HttpLibrary, method: str, url: str) -> _TimedRequest | None:
    """The block in which to send a request of an `only_timed` step, or None if it needs more."""
    step, scope, call = here.step, here.step.scope_now(), here.within and here.within.request
    name = (call and call.host) or host_of(url)
    if scope.restricted or here.owner is HttpLibrary or (host := hosts.host(name)).early:
        return None
    if call:
        direct = call.kind == "model" and method == "POST" and not step.gateway.transport_for(url, scope, call.name)
        return _ModelRequest(here, client, host, url) if direct else None
    if method != "GET" or not here.retrieval or here.meter or here.ignore_effects or step.settings.read_only:
        return None
    if step.traces_briefly:  # the retriever's span has its time
        return _TimedRequest(here._replace(repeatable=True), client, host, url)
    return _TracedRead(here, client, host, url)


class _TimedRequest(Sending):
    """A `patching.Timer`, for the one thread or task that sends the request."""

    def __init__(self, here: CallContext, client: HttpLibrary, host: hosts.Host, url: str) -> None:
        self._here, self._client, self._host, self._url = here, client, host, url
        self._early_started = host.early_started

    def is_final(self, response: Any) -> bool:
        """Not if it is a refusal, and another run's early calls began meanwhile (safety rule 6)."""
        self.answered(response)
        if self._host.early_started != self._early_started and self._client.status(response) in REFUSALS:
            return False
        note_failure(self._here, self._client, response)
        return True

    async def go_on(self, io: BlockingIO, response: Any, send: Callable[[], Any]) -> Any:
        here, self._here = self._here, self._here._replace(meter=None)  # `attempt` counts its own failures
        return await attempt(io, self._client, self._client.wire(), send, here, refused=response)


class _ModelRequest(_TimedRequest):
    def answered(self, response: Any) -> Any:
        self._here.step.gateway.note_server(self._url, self._client.header(response, "server"))
        return super().answered(response)


class _TracedRead(_TimedRequest):
    """A retriever's GET, with a span of its own."""

    def __enter__(self) -> Sending:
        request = CallSpec("http", request_name("GET", self._url), host=host_of(self._url))
        self._traced = spans.traced(self._here, request, TimedEntry(request))
        self._traced.__enter__()
        self._here = cast("CallContext", current.get())
        return super().__enter__()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        super().__exit__(kind, error, traceback)
        self._traced.__exit__(kind, error, traceback)
