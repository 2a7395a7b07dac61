"""The gateway's own HTTP client, used on the gateway loop.

It avoids the caller's transport, whose proxy or client certificate is meant for another server.
"""

from __future__ import annotations

import urllib.request
from collections.abc import Mapping
from functools import lru_cache
from typing import Literal

import httpcore2
import httpx2

from stepwise.calls.transport import HttpResponse
from stepwise.gateway.singletons import shared
from stepwise.gateway.sockets import AsyncioBackend
from stepwise.runtime import forks
from stepwise.runtime.urls import KEEP_WARM_S, is_loopback

CONNECT_S = 10.0
BRIEF_S = 4.0
NOT_SENT = (httpcore2.ConnectError, httpcore2.ConnectTimeout, httpcore2.ProxyError)
NETWORK_FAULTS = (httpcore2.NetworkError, httpcore2.TimeoutException, httpcore2.ProtocolError, httpcore2.ProxyError)
# These describe the connection or the encoding, or set state in a client that talks to another host.
_DROPPED = frozenset(
    {"host", "accept-encoding", "content-encoding", "content-length", "transfer-encoding", "connection", "set-cookie"}
)


async def fetch(
    url: str,
    headers: Mapping[str, str],
    body: bytes | None,
    timeout_s: float | None,
    *,
    local: bool,
    connection: Literal["once", "brief", "lasting"] = "brief",
) -> HttpResponse:
    """POST the body, or GET without one. A local server is never reached through a proxy.

    A `lasting` connection is kept through the gaps between steps. llama-server closes one after 5 idle seconds,
    so its are `brief`. It also closes one after a stream without saying so, so a completion there uses it `once`.
    """
    address, host, pool = _connection(url, local, KEEP_WARM_S if connection == "lasting" else BRIEF_S)
    sent = {"host": host, "accept-encoding": "identity", "content-type": "application/json"}
    sent |= {name: value for name, value in headers.items() if name not in _DROPPED}
    if body is not None:
        sent["content-length"] = str(len(body))
    if connection == "once":
        sent["connection"] = "close"
    connect_s = min(timeout_s or CONNECT_S, CONNECT_S)
    request = httpcore2.Request(
        b"GET" if body is None else b"POST",
        address,
        headers=[(name.encode(), value.encode()) for name, value in sent.items()],
        content=body,
        extensions={"timeout": {"connect": connect_s, "read": timeout_s, "write": timeout_s}},
    )
    reply = await pool.handle_async_request(request)
    received = ((name.decode("latin-1").lower(), value.decode("latin-1")) for name, value in reply.headers)
    kept = {name: value for name, value in received if name not in _DROPPED and value.isascii()}
    return HttpResponse(reply.status, kept, _ReplyBody(reply))


@lru_cache(maxsize=256)
def _connection(url: str, local: bool, idle_s: float) -> tuple[httpcore2.URL, str, httpcore2.AsyncConnectionPool]:
    """The parsed URL, its `Host` header, and the connection pool to reach it by."""
    parsed = httpx2.URL(url)
    host = parsed.netloc.decode()
    direct = local or is_loopback(host) or urllib.request.proxy_bypass(parsed.host)
    proxy = None if direct else urllib.request.getproxies().get(parsed.scheme)
    return _for_httpcore(parsed), host, shared(_pool, proxy, idle_s)


forks.in_child(_connection.cache_clear)


def _pool(proxy_url: str | None, idle_s: float) -> httpcore2.AsyncConnectionPool:
    proxy = httpx2.Proxy(proxy_url) if proxy_url else None
    return httpcore2.AsyncConnectionPool(
        ssl_context=shared(httpx2.create_ssl_context),
        proxy=httpcore2.Proxy(_for_httpcore(proxy.url), proxy.raw_auth) if proxy else None,
        max_connections=None,
        max_keepalive_connections=64,
        keepalive_expiry=idle_s,
        network_backend=AsyncioBackend(),
    )


def _for_httpcore(url: httpx2.URL) -> httpcore2.URL:
    return httpcore2.URL(scheme=url.raw_scheme, host=url.raw_host, port=url.port, target=url.raw_path)


class _ReplyBody:
    def __init__(self, reply: httpcore2.Response) -> None:
        self._reply = reply
        self._chunks = reply.aiter_stream()

    async def read(self) -> bytes:
        return await anext(self._chunks, b"")

    async def close(self) -> None:
        await self._reply.aclose()
