"""Hands a request of httpx or httpx2 to the run's gateway, and gives back that library's kind of response."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future
from functools import cache
from types import ModuleType
from typing import Any, TypeVar

from stepwise.calls.context import Abandon, avoid_blocking_loop, current
from stepwise.calls.http_request import HttpRequest
from stepwise.calls.transport import Body, HttpResponse, RequestContext, Transport
from stepwise.runtime.sync_async import SYNC, finish
from stepwise.trace.decisions.codes import Message

T = TypeVar("T")


class HttpxRequestContext(RequestContext):
    """Made inside a run. `onward` is the transport's own method, a coroutine function unless `blocking`."""

    def __init__(self, library: ModuleType, onward: Callable[[Any], Any], *, blocking: bool) -> None:
        here = current.get()
        assert here
        super().__init__(here.scope, here.step.run.task, blocking=blocking)
        self._library, self._onward, self._here = library, onward, here
        self.graph, self.step = here.step.run.recorder.trace.graph, (here.early and here.early.step) or here.step.name
        self.early, self.entry = bool(here.early), here.within
        if blocking:
            avoid_blocking_loop(here, SYNC)
        if span := here.meter or here.span:
            span.served = self.served

    @property
    def ahead(self) -> bool:
        return bool((early := self._here.early) and not early.takers)

    def when_asked(self, action: Callable[[], object]) -> None:
        if early := self._here.early:
            early.on_taken.append(action)
        if not self.ahead:
            action()

    def withdraw(self, *, even_if_asked: bool = False) -> bool:
        with self._here.step.run.table.lock:
            if self.entry and (self.ahead or (even_if_asked and self.early)):
                self.entry.cancel()
                return True
        return False

    async def wait(self, future: Future[T]) -> T:
        early = self._here.early
        self._here.step.run.table.send_order.give_way(self.entry)
        if not (early and self.blocking):
            return await super().wait(future)
        early.abort = future.cancel  # type: ignore[assignment]
        try:
            if not early.cancelled:
                return await super().wait(future)
        except Exception:
            if not early.cancelled:
                raise
        future.cancel()
        raise Abandon

    async def through(self, transport: Transport, native: Any) -> Any:
        self._native = native
        self._content = native.read() if self.blocking else await native.aread()
        timeout_s = native.extensions.get("timeout", {}).get("read")
        response = await transport.send(
            HttpRequest(str(native.url), dict(native.headers.items()), self._content, timeout_s), self
        )
        if self.early and self.entry and self.entry.cancelled:
            await response.body.close()
            raise Abandon
        if isinstance(response.body, _Incoming):  # nothing came between, so the reply is the transport's own
            return response.body.reply
        headers = dict(response.headers.items())
        if headers.pop("content-encoding", None) or response.status != 200:
            headers.pop("content-length", None)
        stream = _outgoing(self._library, self.blocking)(response.body)
        return self._library.Response(response.status, headers=headers, stream=stream)

    async def send(self, request: HttpRequest) -> HttpResponse:
        native = self._native
        if request.body is not self._content:
            framing = ("content-length", "transfer-encoding")
            headers = [(name, value) for name, value in native.headers.raw if name.decode().lower() not in framing]
            native = self._library.Request(
                "POST", native.url, headers=headers, content=request.body, extensions=native.extensions
            )
        reply = self._onward(native) if self.blocking else await self._onward(native)
        return HttpResponse(reply.status_code, reply.headers, _Incoming(reply, self.blocking))

    def decide(self, message: Message) -> None:
        early = self._here.early
        self._here.step.run.recorder.decide(message.at(self.step, early.site if early else None))


class _Incoming:
    def __init__(self, reply: Any, blocking: bool) -> None:
        self.reply, self._blocking = reply, blocking
        self._chunks: Any = None

    async def read(self) -> bytes:
        self._chunks = self._chunks or (self.reply.iter_bytes() if self._blocking else self.reply.aiter_bytes())
        data: bytes = next(self._chunks, b"") if self._blocking else await anext(self._chunks, b"")
        return data

    async def close(self) -> None:
        if self._blocking:
            self.reply.close()
        else:
            await self.reply.aclose()


class _Outgoing:
    def __init__(self, body: Body) -> None:
        self._body = body

    def __iter__(self) -> Iterator[bytes]:
        return iter(lambda: finish(self._body.read()), b"")

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while data := await self._body.read():
            yield data

    def close(self) -> None:
        finish(self._body.close())

    async def aclose(self) -> None:
        await self._body.close()


@cache
def _outgoing(library: ModuleType, blocking: bool) -> type[_Outgoing]:
    """A client checks that a stream is of its own library's class."""
    return type("GatewayStream", (_Outgoing, library.SyncByteStream if blocking else library.AsyncByteStream), {})
