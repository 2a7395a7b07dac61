"""What happens to an HTTP request inside a wrapped run, whichever client sends it.

part of a model call or an early call ──▶ measured as part of that call
a known read ──▶ the table, where it may find an early or an earlier answer
any other ──▶ a side effect: traced, counted as a write, and sent once

In a run with no predictor, `only_timed` lets the usual requests of the first two kinds pass by all this.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Coroutine, Hashable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from stepwise.calls import spans
from stepwise.calls.context import CallContext, Retrieval, writing
from stepwise.calls.destinations import SECRET_NAME, Destination, identifying, is_trace_header, text
from stepwise.calls.keys import key_of
from stepwise.calls.lookup import Lookup, timer_for
from stepwise.calls.spec import CallAdapter, CallSpec, Effect
from stepwise.libraries import clients
from stepwise.libraries.http import reads
from stepwise.libraries.http.client import MAX_BODY_BYTES, HttpLibrary, Reply, WireRequest
from stepwise.libraries.http.sending import attempt
from stepwise.runtime.sync_async import ASYNC, SYNC, BlockingIO
from stepwise.runtime.urls import host_of, server_of
from stepwise.trace.literals import request_name, request_pattern
from stepwise.trace.model import Span
from stepwise.trace.recorder import Recorder

MAX_SEARCHED_BYTES = 100_000  # of a body that is searched for credentials
_ECHO_RISK = re.compile(r"key|token|secret|auth|passw|sig|cookie", re.IGNORECASE)
_MODEL_API = re.compile(
    r"/(chat/completions|v1/(completions|responses|messages)|embeddings|api/(chat|generate|embed))$|[:/]\w*[gG]enerateContent$"
)


class HttpRead(CallAdapter):
    """A known read. Its answer is a `Reply`, or the library's open response if the code streams it."""

    def __init__(self, client: HttpLibrary, wire: WireRequest, send: Callable[[], Any]) -> None:
        self.client, self.wire, self.send = client, wire, send
        self.keyable = not (wire.hooked or wire.body is None or asks_a_model(wire))
        self.headers = [(name.lower(), value) for name, value in wire.headers if not is_trace_header(name)]

    def key(self, tenant: str | None) -> bytes | None:
        wire = self.wire
        if not self.keyable:
            return None
        sent = wire.url if wire.method == "GET" and not wire.body else (wire.method, wire.url, wire.body)
        return key_of(wire.client, sent, sorted(self.headers), wire.setup, tenant)

    def destinations(self) -> tuple[Destination]:
        return (destination_of(self.wire),)

    def spec(
        self,
        read: reads.KnownRead,
        key: bytes | None,
        retrieval: Retrieval | None,
        *,
        key_omitted: bool = False,
        **known: Any,
    ) -> CallSpec:
        """With `retrieval`, it may share the answer of the same read in an equal call of that retriever."""
        wire = self.wire
        likeness = hash((wire.method, wire.url, wire.body, frozenset(self.headers))) if key or key_omitted else None
        position = (retrieval.identity, retrieval.count(likeness)) if likeness is not None and retrieval else None
        return CallSpec(
            "http",
            request_name(wire.method, wire.url),
            self,
            key=key,
            likeness=likeness,
            declared=read is reads.KnownRead.DECLARED,
            host=host_of(wire.url),
            destinations=None if key_omitted else self.destinations(),
            invalidated_by=Effect.WORLD,
            resources=(server_of(wire.url),),
            position=position,
            cached_as="retrieval" if key and position and not position[1] else None,
            key_omitted=key_omitted,
            shared=position is not None and not key_omitted,
            **known,
        )

    def sender(self, spec: CallSpec) -> Callable[[], Any] | None:
        if self.client.closes_early and not spec.whole:
            return None
        return partial(self.fetch, ASYNC if spec.is_async else SYNC, spec)

    def fetch(self, io: BlockingIO, spec: CallSpec) -> Any:
        """Send the read. Its reply is buffered, for the scout and for other callers, unless the code streams it."""
        return io.run(self._fetch(io, spec))

    async def _fetch(self, io: BlockingIO, spec: CallSpec) -> Any:
        response = await attempt(io, self.client, self.wire, self.send)
        length = self.client.length(response)
        # If it is not known how the code reads it, buffer only a reply of a stated length, which cannot be endless.
        whole = length is not None and spec.shared if spec.whole is None else spec.whole
        return await self.client.buffer(io, response) if whole and (length or 0) <= MAX_BODY_BYTES else response

    def can_share(self, answer: Any) -> bool:
        return type(answer) is Reply and answer.status < 400

    def copy(self, answer: Any) -> Any:
        return answer

    def discard(self, answer: Any) -> Any:
        return None if type(answer) is Reply else self.client.discard(answer)

    def to_cache(self, answer: Any) -> Any:
        """The reply without its cookies and its URL, which may hold a credential. None if it echoes one."""
        url = self.wire.url
        kept = tuple(pair for pair in answer.headers if text(pair[0]).lower() != "set-cookie")
        sent = [*parse_qsl(urlsplit(url).query), *((text(name), text(value)) for name, value in self.wire.headers)]
        secrets = [value.rpartition(" ")[2] for name, value in sent if _ECHO_RISK.search(name)]
        echoed = any(len(secret) >= 8 and secret in repr((kept, answer.body)) for secret in secrets)
        extra = answer.extra
        if type(extra) is dict:  # httpx's, which holds its connection too
            extra = {name: value for name, value in extra.items() if type(value) is bytes}
        return None if echoed or answer.url not in ("", url) else replace(answer, headers=kept, extra=extra)

    def from_cache(self, stored: Any) -> Any:
        return replace(stored, url=self.wire.url)


class _Undeclared(CallAdapter):
    """A request that may act. Its span says which pattern would declare it a read, for `stepwise suggest`."""

    def __init__(self, url: str) -> None:
        self.url = url

    def annotate(self, span: Span, answer: Any, recorder: Recorder) -> None:
        span.pattern = request_pattern(span.name, self.url)


def _effect_spec(here: CallContext, wire: WireRequest) -> CallSpec:
    name = request_name(wire.method, wire.url)
    return CallSpec(
        "http",
        name,
        _Undeclared(wire.url),
        host=host_of(wire.url),
        destinations=(destination_of(wire),) if here.wants_keys else None,
    )


def has_personal_cookies(wire: WireRequest) -> bool:
    return any(name == "cookie" for name, _ in identifying(wire.headers))


def asks_a_model(wire: WireRequest) -> bool:
    return wire.method == "POST" and bool(_MODEL_API.search(urlsplit(wire.url).path))


def destination_of(wire: WireRequest) -> Destination:
    parts = urlsplit(wire.url)
    fields: list[tuple[str, Any]] = (
        [*parse_qsl(parts.query)] if "%" in parts.query or SECRET_NAME.search(parts.query) else []
    )
    if wire.body and wire.body.startswith(b"{") and len(wire.body) <= MAX_SEARCHED_BYTES:
        with suppress(ValueError, RecursionError):
            fields += json.loads(wire.body).items()
    secrets = [(name, value) for name, value in fields if SECRET_NAME.search(name) and isinstance(value, str)]
    sender = parts.scheme, parts.netloc, identifying(wire.headers), secrets, wire.setup
    return Destination.of(host_of(wire.url), *sender)


def written_outside_a_run(method: str, url: str) -> Hashable | None:
    """The server that a request may write to, where no run's declarations apply."""
    return None if reads.catalogued(method, url) else server_of(url)


def checked_read(here: CallContext, wire: WireRequest) -> reads.KnownRead | None:
    """Which kind of known read a request is, if any. Raises if it is a model call that the scope forbids."""
    known = reads.known_read(
        wire.method,
        wire.url,
        here.step.settings.read_only,
        in_retriever=bool(here.retrieval),
        in_read_only=here.read_only,
    )
    if not wire.via_gateway and ((here.meter and not known) or asks_a_model(wire)):
        clients.check_allowed(here, host_of(wire.url), "a model call")
    return known


def exchange(
    io: BlockingIO, here: CallContext, client: HttpLibrary, wire: WireRequest, send: Callable[[], Any]
) -> Coroutine[Any, Any, Any]:
    """Send a request in the way that the table above gives for it. Await it at once, for the library's response."""
    if here.owner is HttpLibrary:  # a redirect, or a lower layer of the same request
        return io.call(send)
    if call := here.within or here.declared:
        call.reads_from(server_of(wire.url))
    try_once = _metered_attempt if here.step.scope_now().max_cost is not None and asks_a_model(wire) else attempt
    if here.within:
        return try_once(io, client, wire, send)
    known = checked_read(here, wire)
    if here.meter and (not known or here.meter.provider or asks_a_model(wire)):
        return try_once(io, client, wire, send)
    if not (known and try_once is attempt):
        return _act(here, wire, partial(try_once, io, client, wire, send))
    if here.retrieval and here.traces_briefly:  # the retriever's span has its time
        return attempt(io, client, wire, send, here._replace(repeatable=True))
    return _read(io, here._replace(repeatable=True), client, wire, known, send)


async def _act(here: CallContext, wire: WireRequest, send: Callable[[], Coroutine[Any, Any, Any]]) -> Any:
    resource = None if here.ignore_effects else server_of(wire.url)
    with writing(here, resource), spans.traced(here, _effect_spec(here, wire), repeatable=False) as results:
        results.append(await send())
    return results[0]


async def _metered_attempt(io: BlockingIO, client: HttpLibrary, wire: WireRequest, send: Callable[[], Any]) -> Any:
    from stepwise.libraries.http.model_requests import metered_attempt

    return await metered_attempt(io, client, wire, send)


async def _read(
    io: BlockingIO,
    here: CallContext,
    client: HttpLibrary,
    wire: WireRequest,
    known: reads.KnownRead,
    send: Callable[[], Any],
) -> Any:
    call, retrieval = HttpRead(client, wire, send), here.retrieval if here.step.settings.merge else None
    if here.traces_briefly:
        request = CallSpec("http", request_name(wire.method, wire.url), host=host_of(wire.url))
    else:
        key_omitted, whole = call.keyable and not here.wants_keys, None if wire.streamed is None else not wire.streamed
        key = None if key_omitted else call.key(here.scope.tenant)
        request = call.spec(known, key, retrieval, key_omitted=key_omitted, whole=whole)
    compared = request.key_omitted and not retrieval  # an audit compares its reply with others', so that is buffered
    if not compared and (timed := timer_for(here, request)):
        with timed as results:
            results.append(await attempt(io, client, wire, send))
        return results[0]
    reply = await Lookup(io, here, request, partial(call.fetch, io, request)).answer()
    return client.rebuild(reply) if type(reply) is Reply else reply
