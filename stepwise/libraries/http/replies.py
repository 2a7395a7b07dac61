"""An HTTP response as the scout sees it. A GET is a read only if the code uses its body."""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import partial
from typing import Any

from stepwise.calls.request import Effect, Request
from stepwise.calls.waiting import ASYNC, SYNC
from stepwise.libraries.http import wire
from stepwise.scout.reader import Reader
from stepwise.scout.values import HARMLESS, MISSING, Awaitable, Builtin, Context, Needs, Unknown

_STATUS = {"status_code": 200, "status": 200, "code": 200, "ok": True, "is_success": True, "is_error": False}


class Response(Context):
    """While it is pending its status is taken to be 200: any early failure is forgotten and made again."""

    def __init__(self, r: Reader, client: wire.Client, reply: Any, *, awaits: bool) -> None:
        super().__init__()
        self.client, self.reply, self.awaits = client, reply, awaits
        self.call = r.found.calls[-1] if r.found.calls else None

    def attribute(self, reader: Reader, name: str) -> Any:
        if name in _STATUS:
            return self._get(reader, lambda response: getattr(response, name), _STATUS[name])
        if name in ("text", "content") and not self.awaits:
            return self._body(reader, lambda response: getattr(response, name), str if name == "text" else bytes)
        if name in ("read", "text", "json"):
            return Builtin(partial(self._method, name))
        if name in ("headers", "url", "reason", "encoding", "elapsed"):
            return Unknown(None, self.reply.needs if type(self.reply) is Unknown else frozenset())
        return super().attribute(reader, name)

    def _get(self, r: Reader, read: Callable[[Any], Any], pending: Any) -> Any:
        if type(self.reply) is Unknown:
            return pending
        return r.adopt(r.attempt(lambda: read(self.client.whole(self.reply))))

    def _body(self, r: Reader, read: Callable[[Any], Any], kind: type | None) -> Any:
        if self.call in r.found.unread:
            r.found.unread.remove(self.call)
        return self._get(r, read, Unknown(kind, self.reply.needs) if type(self.reply) is Unknown else MISSING)

    def _method(self, name: str, r: Reader, **options: Any) -> Any:
        kind = {"read": bytes, "text": str}.get(name)
        if not self.awaits:
            return self._body(r, lambda response: getattr(response, name)(), kind)
        decode: Any = {"read": bytes, "text": bytes.decode, "json": json.loads}[name]
        return Awaitable(lambda: self._body(r, lambda response: decode(self.reply.body), kind))

    def do_getcode(self, r: Reader) -> Any:
        return self.attribute(r, "status")

    def do_raise_for_status(self, r: Reader) -> Response:
        self._get(r, lambda response: response.raise_for_status() and None, None)
        return self


def foresee(
    r: Reader,
    client: wire.Client,
    sent: wire.Wire | Needs,
    send: Any,
    *,
    is_async: bool = False,
    awaits: bool = False,
) -> Any:
    """A GET. `sent` is the request, or the answers that it waits for."""
    if r.unused_get():
        r.effect("effect", "the code never uses the body of this GET, so it is sent for its effect")
        return Response(r, client, Unknown(), awaits=awaits)
    needs: Needs = frozenset()
    if isinstance(sent, wire.Wire):
        shared = bool(r.context.get("retrieving")) and (r.settings is None or r.settings.merge)
        request = wire.describe(sent, shared=shared, tenant=r.context.get("tenant"))
        request.prepare = lambda: partial(wire.fetch, ASYNC if is_async else SYNC, client, sent, send)
    else:
        request, needs = Request("http", "GET", spoilt_by=Effect.WORLD), sent
    request.is_async = is_async
    reply = r.foresee(request, needs, partial(Unknown, None))
    if type(reply) is not Unknown and (type(reply) is not wire.Reply or 300 <= reply.status < 400):
        reply = Unknown()  # the client follows a redirect, or streams the body
    response = Response(r, client, reply, awaits=awaits)
    r.found.unread += [response.call] if response.call else []
    return response


def write(r: Reader, method: Any) -> Any:
    name = method if type(method) is str else "request"
    inside = r.users_function()
    fix = inside and f'stepwise.wrap(graph, read_only=["{inside}"])  # if it only reads'
    r.effect("effect", f"an HTTP {name.upper()} may change something", fix=fix)
    return Unknown(fields=HARMLESS)  # reading its reply changes nothing more
