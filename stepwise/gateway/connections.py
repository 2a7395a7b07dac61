"""HTTP/1.1 connections to one server, on asyncio's transports and llhttp's parser. They are used on the gateway loop.

httpcore parses in Python, which costs a routed call more CPU than all the rest of routing. Faults are still raised as
httpcore's errors, since it carries the requests that go through a proxy.

A reply is buffered as fast as the server writes it, as every reader in the gateway would do.
"""

from __future__ import annotations

import asyncio
import re
import ssl
import time
from collections import deque
from collections.abc import Mapping
from typing import cast

import httpcore2
from httptools import HttpParserError, HttpParserUpgrade, HttpResponseParser

CONNECT_S = 10.0
NEXT_ADDRESS_S = 0.25  # a host's next address is tried if the first has not connected by then
MAX_IDLE = 64
MAX_HEAD_BYTES = 100_000
_HEADER_LINES = re.compile(r"(?:[\w!#$%&'*+.^`|~-]+: [^\0\r\n]*\r\n)*", re.ASCII)


def connect_timeout_s(timeout_s: float | None) -> float:
    return min(timeout_s or CONNECT_S, CONNECT_S)


class ServerReply:
    """A reply as it arrives, and its `Body`. Its connection fills in the fields.

    `status` is 0 until all the headers have come. `connection` is None once no more will come, and then `fault` is set
    if the reply is not whole.
    """

    def __init__(self, connection: Connection, timeout_s: float | None) -> None:
        self.connection: Connection | None = connection
        self.status = 0
        self.headers: list[tuple[bytes, bytes]] = []
        self.unread: list[bytes] = []
        self.fault: Exception | None = None
        self._timeout_s = timeout_s
        self._arrival: asyncio.Future[None] | None = None

    async def read(self) -> bytes:
        while not self.unread and (self.connection or self.fault):
            await self.more()
        data = b"".join(self.unread)
        self.unread.clear()
        return data

    async def close(self) -> None:
        if self.connection:
            self.connection.abort(httpcore2.ReadError("The reply was closed."))

    async def more(self) -> None:
        """Wait for the server's next bytes, or raise the fault. A wait that is given up closes the connection."""
        if not self.connection:
            assert self.fault
            raise self.fault
        loop = asyncio.get_running_loop()
        self._arrival = loop.create_future()
        timer = None if self._timeout_s is None else loop.call_later(self._timeout_s, self._time_out)
        try:
            await self._arrival
        except BaseException:
            await self.close()
            raise
        finally:
            if timer:
                timer.cancel()

    def wake(self) -> None:
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(None)

    def _time_out(self) -> None:
        if self.connection and self._arrival and not self._arrival.done():
            self.connection.abort(httpcore2.ReadTimeout())


class Connection(asyncio.Protocol):
    """One socket. It carries one request at a time, and joins `idle` after a reply that leaves it fit for another.

    The parser calls the `on_` methods. `_reply` is None between requests, and `_reusable` is decided at a reply's end.
    """

    def __init__(self, idle: deque[Connection]) -> None:
        self.idle_since = 0.0
        self._idle = idle
        self._reply: ServerReply | None = None
        self._reusable = self._keep_alive = False
        self._head_bytes = 0
        self._parser = HttpResponseParser(self)
        # What httpcore forgives a server too. These are a danger only to a proxy, whose peer may read them otherwise.
        self._parser.set_dangerous_leniencies(
            lenient_chunked_length=True, lenient_optional_cr_before_lf=True, lenient_spaces_after_chunk_size=True
        )

    def send(self, request: bytes, timeout_s: float | None, *, keep_alive: bool) -> ServerReply:
        reply = self._reply = ServerReply(self, timeout_s)
        self._keep_alive, self._head_bytes = keep_alive, 0
        if self.transport.is_closing():
            self.abort(httpcore2.WriteError("The server closed the connection."))
        else:
            self.transport.write(request)
        return reply

    def abort(self, fault: Exception | None = None) -> None:
        """Close the socket. A reply that is still arriving ends here, with `fault`."""
        self._end_reply(fault)
        self._reusable = False
        if self in self._idle:
            self._idle.remove(self)
        self.transport.abort()

    def _end_reply(self, fault: Exception | None) -> None:
        if reply := self._reply:
            self._reply, reply.connection, reply.fault = None, None, fault
            reply.wake()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast("asyncio.Transport", transport)

    def data_received(self, data: bytes) -> None:
        if not (reply := self._reply):  # nothing was asked, so the server is saying goodbye
            return self.abort()
        try:
            self._parser.feed_data(data)
        except (HttpParserError, HttpParserUpgrade) as error:
            return self.abort(httpcore2.RemoteProtocolError(f"The reply is not valid HTTP: {error}"))
        if not reply.status:
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEAD_BYTES:
                self.abort(httpcore2.RemoteProtocolError("The reply's headers are too long."))
        elif reply.connection:
            reply.wake()
        elif self._reusable and len(self._idle) < MAX_IDLE:
            self.idle_since = time.monotonic()
            self._idle.append(self)
        else:
            self.abort()
        return None

    def connection_lost(self, exc: Exception | None) -> None:
        if exc:
            self.abort(httpcore2.ReadError(exc))
        elif self._reply and self._reply.status and _ends_at_close(self._reply):
            self.abort()
        else:
            self.abort(httpcore2.RemoteProtocolError("The server closed the connection before the reply's end."))

    def on_message_begin(self) -> None:
        if not self._reply:
            raise HttpParserError("a second reply to one request")
        self._reply.headers.clear()  # those of an interim reply, such as 100 Continue

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._reply and not self._reply.status:  # trailers are dropped
            self._reply.headers.append((name, value.rstrip()))

    def on_headers_complete(self) -> None:
        if self._reply and (status := self._parser.get_status_code()) >= 200:
            self._reply.status = status

    def on_body(self, body: bytes) -> None:
        if self._reply and body:
            self._reply.unread.append(body)

    def on_message_complete(self) -> None:
        if self._reply and self._reply.status:
            all_sent = not self.transport.get_write_buffer_size()  # a server may refuse a request halfway through it
            self._reusable = self._keep_alive and all_sent and self._parser.should_keep_alive()
            self._end_reply(None)


def _ends_at_close(reply: ServerReply) -> bool:
    return not any(name.lower() in (b"content-length", b"transfer-encoding") for name, _ in reply.headers)


class ServerPool:
    """The connections to one server. `idle` has those that wait for a request, the longest idle first."""

    def __init__(self, host: str, port: int, tls: ssl.SSLContext | None, idle_s: float) -> None:
        self._host, self._port, self._tls, self._idle_s = host, port, tls, idle_s
        self.idle: deque[Connection] = deque()

    async def request(
        self, url: httpcore2.URL, headers: Mapping[str, str], body: bytes | None, timeout_s: float | None
    ) -> ServerReply:
        """POST the body, or GET without one, and wait for the reply's headers."""
        lines = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
        if lines.count("\n") != len(headers) or not _HEADER_LINES.fullmatch(lines):
            raise httpcore2.LocalProtocolError("A header of the request is not valid HTTP.")  # it may be a credential
        method = b"GET" if body is None else b"POST"
        request = b"%s %s HTTP/1.1\r\n%s\r\n%s" % (method, url.target, lines.encode(), body or b"")
        connection = self._take_idle() or await self._connect(connect_timeout_s(timeout_s))
        reply = connection.send(request, timeout_s, keep_alive=headers.get("connection") != "close")
        while not reply.status:
            await reply.more()
        return reply

    def _take_idle(self) -> Connection | None:
        idle, since = self.idle, time.monotonic() - self._idle_s
        while idle and idle[0].idle_since < since:
            idle[0].abort()
        while idle and idle[-1].transport.is_closing():  # asyncio tells the connection a moment later
            idle.pop()
        return idle.pop() if idle else None

    async def _connect(self, timeout_s: float) -> Connection:
        # asyncio leaves the socket open if it is cancelled between connecting and returning, so it is left to finish.
        opening = asyncio.create_task(self._open(timeout_s))
        try:
            return await asyncio.shield(opening)
        except asyncio.CancelledError:
            opening.add_done_callback(_close_unwanted)
            raise

    async def _open(self, timeout_s: float) -> Connection:
        connection = Connection(self.idle)
        try:
            async with asyncio.timeout(timeout_s):
                await asyncio.get_running_loop().create_connection(
                    lambda: connection, self._host, self._port, ssl=self._tls, happy_eyeballs_delay=NEXT_ADDRESS_S
                )
        except TimeoutError as error:
            raise httpcore2.ConnectTimeout from error
        except OSError as error:
            raise httpcore2.ConnectError(error) from error
        return connection


def _close_unwanted(opening: asyncio.Task[Connection]) -> None:
    if not (opening.cancelled() or opening.exception()):
        opening.result().abort()
