"""httpcore's network backend on plain asyncio streams, for the gateway's own client.

The default backend goes through anyio, whose cancel scopes and checkpoints cost a routed call more CPU than choosing
its endpoint does. The gateway loop is always asyncio's, so it needs neither.
"""

from __future__ import annotations

import asyncio
import ssl
from collections.abc import Awaitable
from typing import Any, TypeVar

import httpcore2

T = TypeVar("T")
NEXT_ADDRESS_S = 0.25  # a host's next address is tried if the first has not connected by then


async def _within(work: Awaitable[T], timeout_s: float | None, late: type[Exception], failed: type[Exception]) -> T:
    """Await socket work, and raise httpcore's own errors for its faults."""
    try:
        async with asyncio.timeout(timeout_s):
            return await work
    except TimeoutError as error:
        raise late from error
    except OSError as error:
        raise failed(error) from error


class _SocketReader(asyncio.StreamReader):
    hung_up = False  # unlike `at_eof`, it is true even if the server sent a last message first

    def feed_eof(self) -> None:
        self.hung_up = True
        super().feed_eof()


class _Socket(httpcore2.AsyncNetworkStream):
    def __init__(self, reader: _SocketReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    async def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        return await _within(self._reader.read(max_bytes), timeout, httpcore2.ReadTimeout, httpcore2.ReadError)

    async def write(self, buffer: bytes, timeout: float | None = None) -> None:
        if self._writer.is_closing():
            raise httpcore2.WriteError
        self._writer.write(buffer)
        if self._writer.transport.get_write_buffer_size():
            await _within(self._writer.drain(), timeout, httpcore2.WriteTimeout, httpcore2.WriteError)

    async def aclose(self) -> None:
        self._writer.transport.abort()

    async def start_tls(
        self, ssl_context: ssl.SSLContext, server_hostname: str | None = None, timeout: float | None = None
    ) -> _Socket:
        handshake = self._writer.start_tls(ssl_context, server_hostname=server_hostname)
        await _within(handshake, timeout, httpcore2.ConnectTimeout, httpcore2.ConnectError)
        return self

    def get_extra_info(self, info: str) -> Any:
        if info == "is_readable":  # asked of an idle connection, to learn whether the server has closed it
            return self._reader.hung_up or self._writer.is_closing()
        return self._writer.get_extra_info(info)


class AsyncioBackend(httpcore2.AsyncNetworkBackend):
    async def connect_tcp(
        self,
        host: str,
        port: int,
        timeout: float | None = None,
        local_address: str | None = None,
        socket_options: Any = None,
    ) -> _Socket:
        """The gateway's pools set neither a local address nor socket options."""
        loop, reader = asyncio.get_running_loop(), _SocketReader()
        connecting = loop.create_connection(
            lambda: asyncio.StreamReaderProtocol(reader), host, port, happy_eyeballs_delay=NEXT_ADDRESS_S
        )
        # asyncio leaves the socket open if it is cancelled between connecting and returning, so it is left to finish.
        task = loop.create_task(_within(connecting, timeout, httpcore2.ConnectTimeout, httpcore2.ConnectError))
        try:
            transport, protocol = await asyncio.shield(task)
        except asyncio.CancelledError:
            task.add_done_callback(_close_unwanted)
            raise
        return _Socket(reader, asyncio.StreamWriter(transport, protocol, reader, loop))


def _close_unwanted(connecting: asyncio.Task[tuple[asyncio.Transport, Any]]) -> None:
    if not (connecting.cancelled() or connecting.exception()):
        connecting.result()[0].abort()
