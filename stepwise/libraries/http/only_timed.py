"""The short way for an HTTP request in a run with no predictor, where it needs nothing but timing.

Most runs of a busy server are such runs, and most of their requests are part of a model call or are a retriever's GET.
Any other request goes by `wire.exchange`, as does one that an option, a restriction or an early call bears on.
"""

from __future__ import annotations

from typing import Any

from stepwise.calls import hosts, spans
from stepwise.calls.context import CallContext, current
from stepwise.calls.spec import CallSpec
from stepwise.calls.table import TimedEntry
from stepwise.libraries.http.client import HttpLibrary
from stepwise.libraries.http.timing import Sending, note_failure
from stepwise.runtime.urls import host_of
from stepwise.trace.literals import request_name


def block_for(here: CallContext, client: HttpLibrary, method: str, url: str) -> Sending | None:
    """The block in which to send a request of an `only_timed` step, or None if it needs more."""
    step, scope, call = here.step, here.step.scope_now(), here.within and here.within.request
    if scope.restricted or here.owner is HttpLibrary:
        return None
    if call:
        plain = call.kind == "model" and method == "POST" and not hosts.has_early_calls(call.host)
        direct = plain and not step.gateway.transport_for(url, scope, call.name)
        return _OfAModelCall(here, client, url) if direct else None
    if method != "GET" or not here.retrieval or here.meter or here.ignore_effects or step.settings.read_only:
        return None
    if hosts.has_early_calls(host := host_of(url)):
        return None
    if step.traces_briefly:  # the retriever's span has its time
        return Sending(here, client)
    return _OfARetriever(here, client, CallSpec("http", request_name(method, url), host=host))


class _OfAModelCall(Sending):
    def __init__(self, here: CallContext, client: HttpLibrary, url: str) -> None:
        self._here, self._client, self._url = here, client, url

    def answered(self, response: Any) -> Any:
        note_failure(self._here, self._client, response)
        self._here.step.gateway.note_server(self._url, self._client.header(response, "server"))
        return super().answered(response)


class _OfARetriever(Sending):
    """The request has a span of its own."""

    def __init__(self, here: CallContext, client: HttpLibrary, request: CallSpec) -> None:
        self._client, self._timed = client, spans.traced(here, request, TimedEntry(request))

    def __enter__(self) -> Sending:
        self._timed.__enter__()
        self._here = current.get()  # type: ignore[assignment]
        return super().__enter__()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        super().__exit__(kind, error, traceback)
        self._timed.__exit__(kind, error, traceback)

    def answered(self, response: Any) -> Any:
        note_failure(self._here, self._client, response)
        return super().answered(response)
