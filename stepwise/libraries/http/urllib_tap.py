"""The tap on `urllib.request`, and the scout's rules for it."""

from __future__ import annotations

import copy
import http.client
import io
import urllib.error
import urllib.request
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

from stepwise.calls.context import CallContext
from stepwise.libraries import patching
from stepwise.libraries.http import replies, wire
from stepwise.libraries.http.client import HttpLibrary, Reply, WireRequest, as_bytes, headers_for, seconds
from stepwise.runtime.sync_async import BlockingIO
from stepwise.scout import operators, rules
from stepwise.scout.concrete import Walk
from stepwise.scout.evaluator import Evaluator
from stepwise.scout.kinds import DATA_CLASSES
from stepwise.scout.values import NotUnderstood, Pending, Unknown

_STATELESS = {
    "ProxyHandler", "UnknownHandler", "HTTPHandler", "HTTPSHandler", "HTTPDefaultErrorHandler",
    "HTTPRedirectHandler", "FTPHandler", "FileHandler", "HTTPErrorProcessor", "DataHandler",
}  # fmt: skip


def raw_response(reply: Reply) -> http.client.HTTPResponse:
    body = io.BufferedReader(io.BytesIO(reply.body))
    response = http.client.HTTPResponse(SimpleNamespace(makefile=lambda mode: body))  # type: ignore[arg-type]
    headers = http.client.HTTPMessage()
    for name, value in reply.headers:
        headers[name] = value
    vars(response).update(headers=headers, msg=headers, status=reply.status, code=reply.status, reason=reply.reason)
    vars(response).update(version=11, chunked=False, length=len(reply.body), will_close=True, url=reply.url)
    return response


class _Urllib(HttpLibrary):
    def __init__(self, opener: Any = None, sent: WireRequest | None = None) -> None:
        self.opener, self.sent = opener, sent

    def variant(self, url: str, body: bytes) -> tuple[HttpLibrary, Callable[[], Any]] | None:
        if (sent := self.sent) is None or isinstance(sent.setup, str):  # the request itself names a proxy
            return None
        request = urllib.request.Request(url, body or None, dict(headers_for(sent.headers, body)), method=sent.method)
        timeout = {} if sent.timeout_s is None else {"timeout": sent.timeout_s}
        return CLIENT, partial(_as_response, partial(self.opener.open, request, **timeout))

    def status(self, response: Any) -> int:
        return int(response.status or 200)

    async def buffer(self, io: BlockingIO, response: Any) -> Any:
        if type(response) is not http.client.HTTPResponse:
            return response
        with response:
            return Reply(response.status, response.reason, tuple(response.getheaders()), response.read(), response.url)

    def rebuild(self, reply: Reply) -> Any:
        response = raw_response(reply)
        vars(response)["msg"] = reply.reason
        return response


CLIENT = _Urllib()


def _parts(target: Any, data: Any) -> tuple[Any, str, Any]:
    """The request, method and body that the arguments of `open` stand for."""
    request = urllib.request.Request(target) if isinstance(target, str) else target
    data = request.data if data is None else data
    return request, getattr(request, "method", None) or ("GET" if data is None else "POST"), data


def _wire(opener: Any, target: Any, data: Any, timeout: Any) -> WireRequest:
    request, method, data = _parts(target, data)
    handlers = opener.handlers if opener else ()
    plain = all(type(h).__name__ in _STATELESS and h.__module__ == "urllib.request" for h in handlers)
    usual = opener is None or opener is getattr(urllib.request, "_opener", None) or request.type == "http"
    hooked = not (plain and usual) or type(request) is not urllib.request.Request
    added = [*request.unredirected_hdrs.items(), *(opener.addheaders if opener else ())]
    headers = [*request.headers.items(), *(pair for pair in added if not _added_by_urllib(*pair))]
    proxies = [h.proxies for h in handlers if hasattr(h, "proxies")] if opener else [urllib.request.getproxies()]
    proxy = request.host if request.has_proxy() or vars(request)["_tunnel_host"] else None
    setup = [each[request.type] for each in proxies if request.type in each] or proxy
    return WireRequest("urllib", method, request.full_url, headers, setup, as_bytes(data), seconds(timeout), hooked)


def _added_by_urllib(name: str, value: Any) -> bool:
    """Sending a request adds these to it, and it is the same request if it is sent again."""
    return name in ("Host", "Content-length") or str(value).startswith(("Python-urllib/", "application/x-www-form-"))


def _as_response(send: Callable[[], Any]) -> Any:
    try:
        return send()
    except urllib.error.HTTPError as error:
        return error


async def _open(
    io: BlockingIO, here: CallContext, send: Callable[[], Any], opener: Any, args: Any, kwargs: dict[str, Any]
) -> Any:
    given = dict(zip(("fullurl", "data", "timeout"), args, strict=False)) | kwargs
    target = given.get("fullurl")
    url = target if isinstance(target, str) else getattr(target, "full_url", "")
    if not url.startswith(("http://", "https://")):
        return send()
    sent = _wire(opener, target, given.get("data"), given.get("timeout"))
    response = await wire.exchange(io, here, _Urllib(opener, sent), sent, partial(_as_response, send))
    if isinstance(response, urllib.error.HTTPError):
        raise response
    return response


def _written(opener: Any, fullurl: Any, data: Any = None, timeout: Any = None) -> Any:
    request, method, _ = _parts(fullurl, data)
    return wire.written_outside_a_run(method, request.full_url)


def install() -> None:
    patching.tap_with(urllib.request.OpenerDirector, "open", _open, _written)


DATA_CLASSES.append("urllib.request.Request$")


@rules.knows("urllib.request.Request")
def _new_request(r: Evaluator, url: Any, data: Any = None, *args: Any, **options: Any) -> Any:
    """While its URL or headers are pending, its method may still show that it is a read."""
    request = r.native(urllib.request.Request, [url, data, *args], options, urllib.request.Request)
    if type(request) is Unknown and not args[3:] and (data is None or operators.kind_of(r, data) is bytes):
        request.fields = {"method": options.get("method") or ("GET" if data is None else "POST"), "full_url": url}
    return request


@rules.knows("urllib.request.urlopen")
def _urlopen(r: Evaluator, url: Any, data: Any = None, timeout: Any = None) -> Any:
    try:
        target, data, timeout = Walk(r.heap).whole((url, data, timeout))
    except Pending as pending:
        is_request = operators.kind_of(r, url) is urllib.request.Request
        method = "GET" if data is None else "POST" if operators.kind_of(r, data) is bytes else None
        if is_request and data is None:
            method, url = map(url.fields.get, ("method", "full_url")) if type(url) is Unknown else (None, None)
        return replies.pending(r, CLIENT, method, url, pending.needs)
    sent = r.attempt(_wire, getattr(urllib.request, "_opener", None), target, data, timeout)
    if not sent.url.startswith(("http://", "https://")):
        raise NotUnderstood("this address")
    own = copy.deepcopy(target)  # sending adds headers to it
    send = partial(urllib.request.urlopen, own, data, **({} if timeout is None else {"timeout": timeout}))
    return replies.predict(r, CLIENT, sent, partial(_as_response, send))
