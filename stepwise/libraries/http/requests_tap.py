"""requests, tapped at its adapter, so that the session's cookies, hooks and redirects stay the real run's."""

from __future__ import annotations

import io as streams
from collections.abc import Callable
from functools import partial
from typing import Any

from stepwise.calls.context import Here
from stepwise.calls.waiting import Sync
from stepwise.libraries import clients, patching
from stepwise.libraries.http import replies, urllib_tap, wire
from stepwise.scout import calling, containers, iteration, knowledge
from stepwise.scout.concrete import hollow
from stepwise.scout.kinds import DATA_CLASSES
from stepwise.scout.reader import Reader
from stepwise.scout.values import NotUnderstood, Pending, Unknown

_SEND = ("request", "stream", "timeout", "verify", "cert", "proxies")


class _Requests(wire.Client):
    def __init__(self, adapter: Any, request: Any, stream: bool) -> None:
        self.adapter, self.request, self.stream = adapter, request, stream

    def status(self, response: Any) -> int:
        return int(response.status_code)

    async def buffer(self, io: Sync, response: Any) -> Any:
        if self.stream:
            return response
        return wire.Reply(
            response.status_code, response.reason, tuple(response.raw.headers.iteritems()), response.content
        )

    def rebuild(self, reply: wire.Reply) -> Any:
        import urllib3

        original, headers = urllib_tap.raw_response(reply), urllib3.HTTPHeaderDict(reply.headers)
        raw = urllib3.HTTPResponse(
            streams.BytesIO(),
            headers,
            reply.status,
            11,
            reason=reply.reason,
            preload_content=False,
            original_response=original,
        )
        response = self.adapter.build_response(self.request, raw)
        response._content, response._content_consumed = reply.body, True
        return response


def _wire(adapter: Any, given: dict[str, Any]) -> wire.Wire:
    import requests

    request = given["request"]
    setup = (
        given.get("verify", True),
        given.get("cert"),
        dict(given.get("proxies") or {}),
        bool(given.get("stream")),
    )
    special = request.body is not None or type(adapter) is not requests.adapters.HTTPAdapter
    repeatable = isinstance(request.body, bytes | str | None)
    return wire.Wire("requests", request.method, request.url, request.headers.items(), repr(setup), special, repeatable)


async def _send(io: Sync, here: Here, send: Callable[[], Any], adapter: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    given = dict(zip(_SEND, args, strict=False)) | kwargs
    client = _Requests(adapter, given["request"], bool(given.get("stream")))
    return await wire.exchange(io, here, client, _wire(adapter, given), send)


def install() -> None:
    import requests

    patching.tap_with(requests.adapters.HTTPAdapter, "send", _send)


def _request(r: Reader, session: Any, method: Any, url: Any, params: Any = None, **options: Any) -> Any:
    import requests

    if type(method) is not str or method.upper() != "GET":
        return replies.write(r, method)
    if type(session) is Unknown or set(options) - {
        "headers",
        "timeout",
        "auth",
        "verify",
        "cert",
        "proxies",
        "allow_redirects",
    }:
        raise NotUnderstood("this session or these options")
    session = clients.build(r, requests.Session, [], {}) if session is None else session
    fields = dict(r.heap.read(vars(session)))
    if any(fields["hooks"].values()) or not isinstance(fields["auth"], tuple | None):
        raise NotUnderstood("a session with hooks")
    try:
        url, params, options, fields["headers"], fields["params"] = r.real(
            (url, params, options, fields["headers"], fields["params"])
        )
    except Pending as pending:
        return replies.foresee(r, _Requests(None, None, False), pending.needs, None)
    twin = hollow(requests.Session, **fields)
    request = requests.Request("GET", url, options.get("headers"), params=params, auth=options.get("auth"))
    prepared = r.attempt(twin.prepare_request, request)
    given = twin.merge_environment_settings(
        prepared.url, dict(options.get("proxies") or {}), None, options.get("verify"), options.get("cert")
    )
    adapter = r.attempt(twin.get_adapter, prepared.url)
    sent = _wire(adapter, given | {"request": prepared})
    if sent.has_body or given["stream"]:
        raise NotUnderstood("a session with an adapter of its own")
    send = partial(adapter.send, prepared, timeout=options.get("timeout"), **given)
    return replies.foresee(r, _Requests(adapter, prepared, False), sent, send)


def _new_session(r: Reader, make: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Its own headers, so that the step's changes to them are its own."""
    session = hollow(make, **vars(clients.build(r, make, [], {})))
    session.headers = r.adopt(session.headers.copy())
    r.heap.new(vars(session))
    return session


@knowledge.knows("collections.abc.MutableMapping.update")
def _update(r: Reader, mapping: Any, other: Any = (), /, **more: Any) -> None:
    pairs = calling.method(r, calling.call(r, dict, [other], more), "items")
    iteration.for_each(r, pairs, lambda pair: containers.set_item(r, mapping, *pair))


DATA_CLASSES += [
    "requests.structures.CaseInsensitiveDict",
    *knowledge.under("collections.abc", "MutableMapping Mapping Collection Sized Iterable Container"),
]
knowledge.knows("requests.sessions.Session.request")(_request)
knowledge.knows("requests.api.request")(lambda r, method, url, **options: _request(r, None, method, url, **options))
knowledge.add(_new_session, "requests.sessions.Session")
clients.opens_and_closes("requests.sessions.Session")
