"""requests, tapped at its adapter, so that the session's cookies, hooks and redirects stay the real run's."""

from __future__ import annotations

import io as streams
import os
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from stepwise.calls.context import CallContext
from stepwise.calls.keys import exact_key
from stepwise.libraries import clients, instrumentation, mocks, patching
from stepwise.libraries.http import replies, urllib_tap, wire
from stepwise.libraries.http.client import HttpLibrary, Reply, WireRequest, as_bytes, headers_for, seconds
from stepwise.runtime.sync_async import BlockingIO
from stepwise.scout import calling, containers, iteration, rules
from stepwise.scout.concrete import hollow
from stepwise.scout.evaluator import Evaluator
from stepwise.scout.kinds import DATA_CLASSES, lookup
from stepwise.scout.values import NotUnderstood, Pending, Unknown
from stepwise.trace.decisions import scout as reasons

_SEND = ("request", "stream", "timeout", "verify", "cert", "proxies")
_OPTIONS = {"params", "data", "json", "headers", "timeout", "auth", "verify", "cert", "proxies", "allow_redirects"}
_SETTINGS = ("headers", "params", "auth", "proxies", "hooks", "verify", "cert", "stream", "trust_env")
# The methods between `Session.request` and the adapter, in which a subclass may change or refuse a request.
_ON_THE_WAY = ("send", "prepare_request", "merge_environment_settings", "get_adapter")
MAX_MERGED = 256
_merged: dict[Hashable, dict[str, Any]] = {}


class _Requests(HttpLibrary):
    def __init__(self, adapter: Any, request: Any, given: dict[str, Any] | None = None) -> None:
        self.adapter, self.request, self.given, self.pool = adapter, request, given or {}, adapter

    def variant(self, url: str, body: bytes) -> tuple[HttpLibrary, Callable[[], Any]]:
        request = self.request.copy()
        request.url, request.body = url, body or None
        request.headers = type(request.headers)(headers_for(request.headers.items(), body))
        return _Requests(self.adapter, request), partial(self.adapter.send, **self.given | {"request": request})

    def status(self, response: Any) -> int:
        return int(response.status_code)

    async def buffer(self, io: BlockingIO, response: Any) -> Any:
        return Reply(response.status_code, response.reason, tuple(response.raw.headers.iteritems()), response.content)

    def rebuild(self, reply: Reply) -> Any:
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


def _wire(adapter: Any, given: dict[str, Any]) -> WireRequest:
    import requests

    request = given["request"]
    setup = (
        given.get("verify", True),
        given.get("cert"),
        dict(given.get("proxies") or {}),
        bool(given.get("stream")),
    )
    timeout, hooked = given.get("timeout"), type(adapter) is not requests.adapters.HTTPAdapter
    body, timeout_s = as_bytes(request.body), seconds(timeout[-1] if type(timeout) is tuple else timeout)
    headers = list(request.headers.items())
    return WireRequest(
        "requests", request.method, request.url, headers, repr(setup), body, timeout_s, hooked, setup[-1]
    )


async def _send(
    io: BlockingIO, here: CallContext, send: Callable[[], Any], adapter: Any, args: Any, kwargs: dict[str, Any]
) -> Any:
    given = dict(zip(_SEND, args, strict=False)) | kwargs
    return await wire.exchange(io, here, _Requests(adapter, given["request"], given), _wire(adapter, given), send)


def _written(adapter: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    return wire.written_outside_a_run(request.method, request.url)


def install() -> None:
    import requests

    patching.tap_with(requests.adapters.HTTPAdapter, "send", _send, _written)
    for name in _ON_THE_WAY:
        mocks.watch(requests.Session, name)


def _request(r: Evaluator, session: Any, method: Any, url: Any, params: Any = None, **options: Any) -> Any:
    import requests

    options = {name: value for name, value in (options | {"params": params}).items() if value is not None}
    if type(session) is Unknown or set(options) - _OPTIONS:
        raise NotUnderstood("this session or these options")
    own = clients.build(r, requests.Session, [], {}) if session is None else session
    fields = dict(r.heap.read(vars(own)))
    if any(name in fields or lookup(type(own), name) is not lookup(requests.Session, name) for name in _ON_THE_WAY):
        return r.effect(reasons.SESSION_HOLDS_CODE)
    for name in _ON_THE_WAY:
        instrumentation.check_bypass(r, lookup(requests.Session, name))
    if session is not None and clients.changed(r, fields["cookies"], fields["adapters"]):
        raise NotUnderstood("a session whose cookies or adapters the code changes")
    try:
        verb, address, options, given = r.real((method, url, options, {name: fields[name] for name in _SETTINGS}))
    except Pending as pending:
        return replies.pending(r, _Requests(None, None), method, url, pending.needs)
    if any(given["hooks"].values()):
        raise NotUnderstood("a session with hooks")
    twin = hollow(requests.Session, **fields | given)
    parts = {name: options.get(name) for name in ("headers", "params", "data", "json", "auth")}
    prepare = partial(r.attempt, lambda: twin.prepare_request(requests.Request(verb.upper(), address, **parts)))
    # Preparing takes as long as all the rest of a short step. A session of the app's may change between passes.
    key = exact_key(verb, address, parts) if session is None else None
    prepared = r.remembered((key, id(own)), prepare).copy() if key else prepare()
    sending = _sending_options(twin, prepared.url, options) | {"timeout": options.get("timeout")}
    adapter = r.attempt(twin.get_adapter, prepared.url)
    if sending["stream"]:
        raise NotUnderstood("a session that streams its replies")
    sent, send = _wire(adapter, sending | {"request": prepared}), partial(adapter.send, prepared, **sending)
    return replies.predict(r, _Requests(adapter, prepared), sent, send, session=session)


def _sending_options(session: Any, url: str, options: dict[str, Any]) -> dict[str, Any]:
    """`merge_environment_settings`. It is cached, since it goes through the whole environment twice."""
    given = dict(options.get("proxies") or {}), None, options.get("verify"), options.get("cert")
    own = [getattr(session, name) for name in ("proxies", "stream", "verify", "cert", "trust_env")]
    key = urlsplit(url)[:2], repr((given, own)), hash(tuple(os.environ._data.items()))  # type: ignore[attr-defined]
    if (found := _merged.get(key)) is None:
        if len(_merged) >= MAX_MERGED:
            _merged.clear()
        found = _merged[key] = session.merge_environment_settings(url, *given)
    return found | {"proxies": found["proxies"].copy()}


def _new_session(r: Evaluator, make: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Its own headers, so that the step's changes to them are its own."""
    session = hollow(make, **vars(clients.build(r, make, [], {})))
    session.headers = r.adopt(session.headers.copy())
    r.heap.new(vars(session))
    return session


@rules.knows("collections.abc.MutableMapping.update")
def _update(r: Evaluator, mapping: Any, other: Any = (), /, **more: Any) -> None:
    pairs = calling.method(r, calling.call(r, dict, [other], more), "items")
    iteration.for_each(r, pairs, lambda pair: containers.set_item(r, mapping, *pair))


DATA_CLASSES += [
    "requests.structures.CaseInsensitiveDict",
    *rules.under("collections.abc", "MutableMapping Mapping Collection Sized Iterable Container"),
]
rules.knows("requests.sessions.Session.request")(_request)
rules.knows("requests.api.request")(lambda r, method, url, **options: _request(r, None, method, url, **options))
rules.add(_new_session, "requests.sessions.Session")
clients.opens_and_closes("requests.sessions.Session")
