"""`urllib.request`, and the connections of `http.client`, which requests uses too."""

from __future__ import annotations

import http.client
import io
import urllib.error
import urllib.request
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

from stepwise.calls.context import Here
from stepwise.calls.waiting import Sync
from stepwise.libraries import patching
from stepwise.libraries.http import replies, wire
from stepwise.scout import knowledge
from stepwise.scout.concrete import Walk
from stepwise.scout.kinds import DATA_CLASSES
from stepwise.scout.reader import Reader
from stepwise.scout.values import NotUnderstood, Pending

_STATELESS = {
    "ProxyHandler", "UnknownHandler", "HTTPHandler", "HTTPSHandler", "HTTPDefaultErrorHandler",
    "HTTPRedirectHandler", "FTPHandler", "FileHandler", "HTTPErrorProcessor", "DataHandler",
}  # fmt: skip


def raw_response(reply: wire.Reply) -> http.client.HTTPResponse:
    body = io.BufferedReader(io.BytesIO(reply.body))
    response = http.client.HTTPResponse(SimpleNamespace(makefile=lambda mode: body))  # type: ignore[arg-type]
    headers = http.client.HTTPMessage()
    for name, value in reply.headers:
        headers[name] = value
    vars(response).update(headers=headers, msg=headers, status=reply.status, code=reply.status, reason=reply.reason)
    vars(response).update(version=11, chunked=False, length=len(reply.body), will_close=True, url=reply.url)
    return response


class _Urllib(wire.Client):
    def status(self, response: Any) -> int:
        return int(response.status or 200)

    async def buffer(self, io: Sync, response: Any) -> Any:
        if type(response) is not http.client.HTTPResponse or not self.bounded(response):
            return response
        with response:
            return wire.Reply(
                response.status, response.reason, tuple(response.getheaders()), response.read(), response.url
            )

    def rebuild(self, reply: wire.Reply) -> Any:
        response = raw_response(reply)
        vars(response)["msg"] = reply.reason
        return response


CLIENT = _Urllib()


def _wire(opener: Any, target: Any, data: Any) -> wire.Wire:
    request = urllib.request.Request(target) if isinstance(target, str) else target
    data = request.data if data is None else data
    method = getattr(request, "method", None) or ("GET" if data is None else "POST")
    plain = opener is None or all(
        type(h).__name__ in _STATELESS and h.__module__ == "urllib.request" for h in opener.handlers
    )
    usual = opener is None or opener is getattr(urllib.request, "_opener", None) or request.type == "http"
    added = [pair for pair in (opener.addheaders if opener else ()) if not pair[1].startswith("Python-urllib/")]
    headers = [*request.headers.items(), *added]
    repeatable = data is None or isinstance(data, bytes)
    return wire.Wire(
        "urllib",
        method,
        request.full_url,
        headers,
        None,
        data is not None or not (plain and usual),
        repeatable,
    )


def _as_response(send: Callable[[], Any]) -> Any:
    try:
        return send()
    except urllib.error.HTTPError as error:
        return error


async def _open(io: Sync, here: Here, send: Callable[[], Any], opener: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    given = dict(zip(("fullurl", "data"), args, strict=False)) | kwargs
    target = given.get("fullurl")
    url = target if isinstance(target, str) else getattr(target, "full_url", "")
    if not url.startswith(("http://", "https://")):
        return send()
    response = await wire.exchange(
        io, here, CLIENT, _wire(opener, target, given.get("data")), partial(_as_response, send)
    )
    if isinstance(response, urllib.error.HTTPError):
        raise response
    return response


async def _await_response(
    io: Sync, here: Here, send: Callable[[], Any], connection: Any, args: Any, kwargs: Any
) -> Any:
    if here.early and here.early.request.kind == "http":
        wire.connected(here, connection.sock, new=False)
    return send()


def install() -> None:
    patching.tap_with(urllib.request.OpenerDirector, "open", _open)
    patching.tap_with(http.client.HTTPConnection, "getresponse", _await_response)


DATA_CLASSES.append("urllib.request.Request$")
knowledge.pure("urllib.request.Request", kind=urllib.request.Request)


@knowledge.knows("urllib.request.urlopen")
def _urlopen(r: Reader, url: Any, data: Any = None, timeout: Any = None) -> Any:
    if data is not None:
        return replies.write(r, "POST")
    try:
        target, timeout = Walk(r.heap).whole((url, timeout))
    except Pending as pending:
        if getattr(url, "kind", None) is urllib.request.Request:
            return replies.write(r, None)
        return replies.foresee(r, CLIENT, pending.needs, None)
    sent = r.attempt(_wire, getattr(urllib.request, "_opener", None), target, None)
    if sent.method != "GET":
        return replies.write(r, sent.method)
    if sent.has_body or not sent.url.startswith(("http://", "https://")):
        raise NotUnderstood("this opener or address")
    own = urllib.request.Request(sent.url, headers=dict(getattr(target, "headers", {})))
    send = partial(urllib.request.urlopen, own, **({} if timeout is None else {"timeout": timeout}))
    return replies.foresee(r, CLIENT, sent, partial(_as_response, send))
