"""DSPy's own transport, lm15, which writes to sockets and so passes every other tap."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import AsyncIterator, Callable, Hashable
from functools import partial
from typing import Any

from stepwise.calls.context import CallContext
from stepwise.libraries import patching
from stepwise.libraries.http import model_spans, wire
from stepwise.libraries.http.client import HttpLibrary, Reply, WireRequest, as_bytes, seconds
from stepwise.runtime.sync_async import BlockingIO

MODULE = "dspy._vendor.lm15.transports"


class _Lm15(HttpLibrary):
    def __init__(self, transport: Any, request: Any, *, is_async: bool) -> None:
        self.pool, self.request, self.is_async = transport, request, is_async

    def variant(self, url: str, body: bytes) -> tuple[HttpLibrary, Callable[[], Any]]:
        """The transport works out the length of the body."""
        transport: Any = self.pool
        request = dataclasses.replace(self.request, url=url, body=body, headers=list(self.request.headers))
        send = transport._do_stream if self.is_async else transport.stream
        return _Lm15(transport, request, is_async=self.is_async), partial(send, request)

    def status(self, response: Any) -> int:
        return int(response.status)

    def header(self, response: Any, name: str) -> str | None:
        found: str | None = response.header(name)
        return found

    def discard(self, response: Any) -> Any:
        return response.aclose() if self.is_async else response.close()

    async def buffer(self, io: BlockingIO, response: Any) -> Any:
        try:
            body = await io.call(response.read)
        finally:
            await io.call(self.discard, response)
        return Reply(response.status, response.reason, tuple(response.headers), body, extra=response.http_version)

    def rebuild(self, reply: Reply) -> Any:
        head = {
            "status": reply.status,
            "reason": reply.reason,
            "headers": [*reply.headers],
            "http_version": reply.extra,
        }
        library = sys.modules[MODULE]
        if self.is_async:
            return library.AsyncTransportResponse(**head, chunks=_only(reply.body), release=_release_nothing)
        return library.TransportResponse(**head, chunks=iter([reply.body]), release=lambda consumed: None)

    def observe(self, response: Any, see: Callable[[bytes], None], closed: Callable[[], None] = lambda: None) -> bool:
        chunks, release = response._chunks, response._release

        def seen(chunk: bytes) -> bytes:
            see(chunk)
            return chunk

        def releasing(consumed: bool) -> Any:
            try:
                return release(consumed)
            finally:
                closed()

        response._chunks = (seen(chunk) async for chunk in chunks) if self.is_async else map(seen, chunks)
        response._release = releasing
        return True


async def _only(body: bytes) -> AsyncIterator[bytes]:
    yield body


async def _release_nothing(consumed: bool) -> None:
    """A response that was rebuilt has no connection."""


async def _stream(
    io: BlockingIO, here: CallContext, send: Callable[[], Any], transport: Any, args: Any, kwargs: Any
) -> Any:
    request = args[0] if args else kwargs["request"]
    setup = repr([getattr(transport, name) for name in ("_proxy", "_trust_env", "_verify", "_ca_bundle")])
    timeout_s = seconds(request.read_timeout or transport._read_timeout)
    sent = WireRequest("dspy", request.method, request.url, request.headers, setup, as_bytes(request.body), timeout_s)
    return await model_spans.exchange(io, here, _Lm15(transport, request, is_async=io.is_async), sent, send)


def _written(transport: Any, request: Any) -> Hashable | None:
    return wire.written_outside_a_run(request.method, request.url)


def install() -> None:
    library = sys.modules[MODULE]
    tap = partial(patching.tap_with, policy=_stream, outside=_written)
    tap(library.StdlibTransport, "stream")
    tap(library.StdlibAsyncTransport, "_do_stream")
