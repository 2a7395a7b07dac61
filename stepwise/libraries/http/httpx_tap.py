"""httpx, and httpx2, which the provider SDKs use. Both are tapped at their transports."""

from __future__ import annotations

import importlib
import sys
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator
from functools import cache, partial
from operator import attrgetter, itemgetter
from types import FrameType
from typing import Any, cast

from stepwise.calls.context import Abandon, CallContext, active
from stepwise.calls.keys import Unkeyable
from stepwise.libraries import clients, mocks, patching
from stepwise.libraries.http import only_timed, replies, sending, timing, wire
from stepwise.libraries.http.client import HttpLibrary, Reply, WireRequest, headers_for, seconds
from stepwise.libraries.http.gateway_bridge import HttpxRequestContext
from stepwise.runtime.patches import Purpose
from stepwise.runtime.sync_async import BlockingIO
from stepwise.runtime.urls import is_loopback
from stepwise.scout import rules
from stepwise.scout.evaluator import Evaluator
from stepwise.scout.values import Awaitable, NotUnderstood, Pending, Unknown
from stepwise.trace.decisions import scout as reasons

# httpx keeps each header's name as written, then in lower case, then its value.
_AS_WRITTEN, _NAME, _NAME_AND_VALUE = itemgetter(0, 2), itemgetter(1), itemgetter(1, 2)
MAX_FRAMES = 40  # between a client and its transport
_REQUEST_OPTIONS = {"params", "headers", "timeout", "json", "content", "data"}


class _Httpx(HttpLibrary):
    def __init__(self, library: Any, request: Any, *, is_async: bool, transport: Any = None) -> None:
        self.library, self.request, self.is_async, self.pool = library, request, is_async, transport

    def status(self, response: Any) -> int:
        return int(response.status_code)

    def header(self, response: Any, name: str) -> str | None:
        """Look in httpx's own list, since its `get` raises and catches an error for a missing header."""
        value = dict(map(_NAME_AND_VALUE, response.headers._list)).get(name.encode())
        return None if value is None else str(value, "latin-1")

    def has_any_header(self, response: Any, names: frozenset[bytes]) -> bool:
        return not names.isdisjoint(map(_NAME, response.headers._list))

    def discard(self, response: Any) -> Any:
        return response.aclose() if self.is_async else response.close()

    async def buffer(self, io: BlockingIO, response: Any) -> Any:
        try:
            parts = [part async for part in response.stream] if self.is_async else list(response.stream)
        finally:
            await io.call(self.discard, response)
        return Reply(response.status_code, "", tuple(response.headers.raw), b"".join(parts), extra=response.extensions)

    def rebuild(self, reply: Reply) -> Any:
        stream = self.library.ByteStream(reply.body)
        return self.library.Response(reply.status, headers=reply.headers, stream=stream, extensions=dict(reply.extra))

    def whole(self, reply: Reply) -> Any:
        response = self.rebuild(reply)
        response.request = self.request
        if self.header(response, "content-encoding"):
            response.read()
        else:
            response._content = reply.body
        return response

    def variant(self, url: str, body: bytes) -> tuple[HttpLibrary, Callable[[], Any]]:
        real, transport = self.request, cast(Any, self.pool)
        headers, extensions = headers_for(real.headers.raw, body), {"timeout": real.extensions.get("timeout", {})}
        stream = self.library.ByteStream(body)
        parsed = real.url if url == str(real.url) else url
        request = self.library.Request(real.method, parsed, headers=headers, stream=stream, extensions=extensions)
        send = transport.handle_async_request if self.is_async else transport.handle_request
        return _Httpx(self.library, request, is_async=self.is_async, transport=transport), partial(send, request)

    def wire(self) -> WireRequest:
        return _wire(self.library, self.pool, self.request, streamed=None)

    def has_hooks(self) -> bool:
        sender = _client_frame(self.library, "_send_handling_redirects")
        return bool(sender and sender.f_locals["self"].event_hooks["request"])

    def content(self, reply: Reply) -> bytes:
        return bytes(self.whole(reply).content)

    def observe(self, response: Any, see: Callable[[bytes], None], closed: Callable[[], None] = lambda: None) -> bool:
        response.stream = _observed_stream_class(self.library)(response.stream, see, closed)
        return True


def _client_frame(library: Any, method: str) -> FrameType | None:
    """The frame of a method of the client that is sending a request now. Its transport is not told of the client."""
    frame: FrameType | None = sys._getframe(2)
    for _ in range(MAX_FRAMES):
        if frame is None or (frame.f_code.co_name == method and frame.f_globals is vars(library._client)):
            return frame
        frame = frame.f_back
    return None


def _is_streamed(library: Any) -> bool:
    """Whether the code may take the reply in parts. That is not known if a transport has moved to another task."""
    sender = _client_frame(library, "send")
    return sender is None or bool(sender.f_locals["stream"])


class _ObservedStream:
    """A response's stream, which reports what passes. The response's reader owns it."""

    def __init__(self, stream: Any, see: Callable[[bytes], None], closed: Callable[[], None]) -> None:
        self._stream, self._see, self._closed = stream, see, closed

    def __iter__(self) -> Iterator[bytes]:
        for part in self._stream:
            self._see(part)
            yield part

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for part in self._stream:
            self._see(part)
            yield part

    def close(self) -> None:
        self._stream.close()
        self._closed()

    async def aclose(self) -> None:
        await self._stream.aclose()
        self._closed()


@cache
def _observed_stream_class(library: Any) -> type[_ObservedStream]:
    """A client checks that a stream is of its own library's class."""
    return type("ObservedStream", (_ObservedStream, library.SyncByteStream, library.AsyncByteStream), {})


class _RawHeaders:
    """A request's headers as they are now. Their pairs are made on demand, since nobody looks at most requests'."""

    __slots__ = ("_entries",)

    def __init__(self, entries: list[tuple[bytes, bytes, bytes]]) -> None:
        self._entries = tuple(entries)

    def __iter__(self) -> Iterator[tuple[bytes, bytes]]:
        return map(_AS_WRITTEN, self._entries)


def _wire(library: Any, transport: Any, request: Any, *, streamed: bool | None) -> WireRequest:
    pool = transport._pool
    # A context may hold a client certificate, which cannot be read back from it.
    url = str(request.url)
    tls = vars(transport).get("stepwise_tls", id(transport)) if url.startswith("https:") else None
    setup = tls, str(getattr(pool, "_proxy_url", "")), getattr(pool, "_uds", None)
    body = request.stream._stream if isinstance(request.stream, library.ByteStream) else None
    headers: Iterable[tuple[bytes, bytes]] = _RawHeaders(request.headers._list)
    timeout_s = seconds(request.extensions.get("timeout", {}).get("read"))
    if logins := getattr(pool, "_proxy_headers", None):
        headers = [*headers, *logins]
    return WireRequest(library.__name__, request.method, url, headers, setup, body, timeout_s, streamed=streamed)


def _timer(library: Any, here: CallContext, transport: Any, request: Any) -> patching.Timer | None:
    client = _Httpx(library, request, is_async=isinstance(transport, library.AsyncHTTPTransport), transport=transport)
    return only_timed.timed_request(here, client, request.method, str(request.url))


def _handle(
    library: Any, io: BlockingIO, here: CallContext, send: Callable[[], Any], transport: Any, args: Any, kwargs: Any
) -> Coroutine[Any, Any, Any]:
    request = args[0] if args else kwargs["request"]
    client = _Httpx(library, request, is_async=io.is_async, transport=transport)
    sent = _wire(library, transport, request, streamed=None if here.within else _is_streamed(library))
    if request.method != "POST" or here.owner is HttpLibrary:
        return wire.exchange(io, here, client, sent, send)
    model = here.within.request.name if here.within and here.step.only_timed else None
    if not (layers := here.step.gateway.transport_for(sent.url, here.step.scope_now(), model)):
        return _past_the_gateway(io, here, client, sent, send)
    onward = partial(send.func, transport)  # type: ignore[attr-defined]

    def via_gateway() -> Any:
        caller = HttpxRequestContext(library, onward, blocking=not io.is_async)
        caller.setup = sent.setup
        return io.run(caller.through(layers, request))

    return wire.exchange(io, here, client, sent._replace(via_gateway=True), via_gateway)


async def _past_the_gateway(
    io: BlockingIO, here: CallContext, client: _Httpx, sent: WireRequest, send: Callable[[], Any]
) -> Any:
    response = await wire.exchange(io, here, client, sent, send)
    here.step.gateway.note_server(sent.url, client.header(response, "server"))
    return response


def _written(transport: Any, request: Any) -> Any:
    return wire.written_outside_a_run(request.method, str(request.url))


def _use_connection(
    io: BlockingIO, here: CallContext, send: Callable[[], Any], connection: Any, args: Any, kwargs: Any
) -> Coroutine[Any, Any, Any]:
    """Let a sync early call be cancelled. For an async one, cancelling its task is enough."""
    count = connection._request_count

    def busy() -> bool:
        return bool(connection._request_count == count + 1 and not connection.is_idle())

    try:
        sending.connected(here, connection._network_stream.get_extra_info("socket"), busy=busy)
    except Abandon:
        if not count:  # the pool would keep it for ever: it neither offers nor expires one that was never used
            connection.close()
        raise
    return io.call(send)


def _give_way_before(cls: Any, name: str, *, on_loopback: bool) -> None:
    """Let the run's next call be sent when a call enters this method, in which it waits for the network."""
    original = getattr(cls, name)

    def giving_way(*args: Any, **kwargs: Any) -> Any:
        if (here := active()) and here.within and (on_loopback or not is_loopback(here.within.request.host)):
            here.step.run.table.send_order.give_way(here.within)
        return original(*args, **kwargs)

    patching.replace(cls, name, giving_way, Purpose.SPEED)


def _note_connections(cls: Any) -> None:
    original = cls.__init__

    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if (here := active()) and here.meter:
            timing.note_connection(here)
            if here.step.settings.keep_warm and here.step.settings.mode == "on":
                clients.keep_warm(self)

    patching.replace(cls, "__init__", init)


def _note_tls(cls: Any) -> None:
    original = cls.__init__

    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if not args and isinstance(kwargs.get("verify", True), bool | str):
            self.stepwise_tls = repr([kwargs.get(name) for name in ("verify", "cert", "trust_env")])

    patching.replace(cls, "__init__", init)


def install(name: str) -> None:
    library = sys.modules[name]
    core = importlib.import_module(name.replace("httpx", "httpcore"))
    for prefix, method in (("", "handle_request"), ("Async", "handle_async_request")):
        transport = getattr(library, f"{prefix}HTTPTransport")
        connection = getattr(core, f"{prefix}HTTP11Connection")
        patching.tap_with(transport, method, partial(_handle, library), _written, timer=partial(_timer, library))
        mocks.watch(getattr(library, f"{prefix}Client"), "send")
        _note_connections(connection)
        _note_tls(transport)
    mocks.watch(core.AsyncHTTP11Connection, "handle_async_request")
    patching.tap_with(core.HTTP11Connection, "handle_request", _use_connection, only_if=attrgetter("early"))
    _give_way_before(core.HTTPConnection, "_connect", on_loopback=False)  # there it connects at once
    _give_way_before(core.HTTP11Connection, "_receive_response_headers", on_loopback=True)


def _request(name: str, r: Evaluator, client: Any, method: Any, url: Any, *, once: bool = False, **options: Any) -> Any:
    library = sys.modules[name]
    is_async = issubclass(client.kind or object if type(client) is Unknown else type(client), library.AsyncClient)

    def evaluate() -> Any:
        given = {k: v for k, v in options.items() if v is not None and type(v).__name__ != "UseClientDefault"}
        given.pop("follow_redirects", None)
        if type(client) is Unknown or set(given) - _REQUEST_OPTIONS or client.auth or clients.changed(r, client):
            return r.effect(reasons.HTTP_OPTIONS)
        try:
            clients.check_no_hooks(client)
            timeout = r.real(given.pop("timeout", client.timeout), carry=True)
            verb, address, given = r.real((method, url, given))
        except Unkeyable as problem:
            return r.effect(reasons.MUST_NOT_RUN_EARLY.filled(what=problem))
        except Pending as pending:
            whole = str(client._merge_url(url)) if type(url) is str else url
            handler = _Httpx(library, None, is_async=is_async)
            return replies.pending(r, handler, method, whole, pending.needs, is_async=is_async)
        request = r.attempt(client.build_request, verb, address, timeout=timeout, **given)
        transport = client._transport_for_url(request.url)
        send = partial(transport.handle_async_request if is_async else transport.handle_request, request)
        handler, sent = _Httpx(library, request, is_async=is_async), _wire(library, transport, request, streamed=False)
        return replies.predict(r, handler, sent, send, session=None if once else client, is_async=is_async)

    return Awaitable(evaluate) if is_async else evaluate()


def _once(
    name: str, r: Evaluator, method: Any, url: Any, *, verify: Any = True, trust_env: Any = True, **options: Any
) -> Any:
    if type(verify) is Unknown:
        raise NotUnderstood("these options")
    client = clients.build(r, sys.modules[name].Client, [], {"verify": verify, "trust_env": trust_env})
    return _request(name, r, client, method, url, once=True, **options)


for _name in ("httpx", "httpx2"):
    clients.builds(*rules.under(_name, "Client AsyncClient Timeout Limits"))
    clients.opens_and_closes(*rules.under(f"{_name}._client", "Client AsyncClient"))
    rules.knows(*rules.under(f"{_name}._client", "Client.request AsyncClient.request"))(partial(_request, _name))
    rules.knows(f"{_name}.request")(partial(_once, _name))
