"""Times an HTTP request for the call that it is part of: retries, a new connection, and time on the network."""

from __future__ import annotations

import re
from contextvars import Token
from typing import Any

from stepwise.calls.context import CallContext, current
from stepwise.libraries.http.client import HttpLibrary

_NUMBER = re.compile(r"\d+(\.\d+)?")
_SERVER_TIMES = ("openai-processing-ms", "x-envoy-upstream-service-time", "server-timing")
_ANY_SERVER_TIME = frozenset(map(str.encode, _SERVER_TIMES))
_SERVER_TIMING = re.compile(r"(?:x-originResponse|total);\s*dur=([\d.]+)")


class Sending:
    """A block in which a request is sent once. It is no coroutine, whose frame would be resumed at each wait."""

    __slots__ = ("_began", "_client", "_here", "_token")
    _token: Token[CallContext | None]

    def __init__(self, here: CallContext, client: HttpLibrary) -> None:
        self._here, self._client = here, client

    def __enter__(self) -> Sending:
        here, meter = self._here, self._here.meter
        self._began = began = here.step.run.recorder.now()
        if meter and meter.retries:
            meter.retry_ms = began - meter.start_ms
        self._token = current.set(here._replace(owner=HttpLibrary, sent_ms=began))
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        current.reset(self._token)
        if self._here.meter and isinstance(error, Exception):
            self._here.meter.retries += 1

    def answered(self, response: Any) -> Any:
        """Note how long the server says that it took, and return the response."""
        step, meter = self._here.step, self._here.meter
        if meter and not step.traces_briefly and (served := _server_ms(self._client, response)) is not None:
            # A call in the gateway may have queued first.
            took = (meter.served and meter.served.headers_ms) or step.run.recorder.now() - self._began
            meter.network_ms, meter.server_ms = (meter.network_ms or 0) + max(0.0, took - served), served
        return response


def note_failure(here: CallContext, client: HttpLibrary, response: Any) -> None:
    """Count an error's status as a retry. The last is taken off when the call ends."""
    if here.meter and client.status(response) >= 400:
        here.meter.retries += 1


def note_connection(here: CallContext) -> None:
    """The request has had to open a connection, which is now ready."""
    if here.meter and here.sent_ms is not None:
        here.meter.connect_ms = (here.meter.connect_ms or 0) + here.step.run.recorder.now() - here.sent_ms


def number_in(text: str | None) -> float | None:
    return float(text) if text and _NUMBER.fullmatch(text) else None


def _server_ms(client: HttpLibrary, response: Any) -> float | None:
    """How long the server says it took until it sent the headers."""
    if not client.has_any_header(response, _ANY_SERVER_TIME):
        return None
    processing, upstream, timing = (client.header(response, name) for name in _SERVER_TIMES)
    said = processing or upstream or (timing and (total := _SERVER_TIMING.search(timing)) and total[1])
    return number_in(said) if said else None
