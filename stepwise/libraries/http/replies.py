"""An HTTP request and its response, as the scout sees them. Only a known read is predicted; any other is an effect."""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import partial
from typing import Any

from stepwise.calls.destinations import text
from stepwise.calls.spec import CallSpec, Effect
from stepwise.libraries.http import reads, wire
from stepwise.libraries.http.client import HttpLibrary, Reply, WireRequest
from stepwise.scout.evaluator import Evaluator
from stepwise.scout.values import HARMLESS, Awaitable, Builtin, ManagerFacade, Needs, NotUnderstood, Raised, Unknown
from stepwise.trace.decisions import scout as reasons

_SUCCESS = {"status_code": 200, "status": 200, "code": 200, "ok": True, "is_success": True, "is_error": False}


class PredictedResponse(ManagerFacade):
    """A response. `reply` is a `Reply`, or unknown while pending. With `awaits`, its body is read by coroutines."""

    def __init__(self, client: HttpLibrary, request: CallSpec, reply: Any, *, awaits: bool) -> None:
        super().__init__()
        self.client, self.request, self.reply, self.awaits = client, request, reply, awaits

    def attribute(self, r: Evaluator, name: str) -> Any:
        if name in _SUCCESS:
            if type(self.reply) is Unknown and r.guesses_success():
                return _SUCCESS[name]
            get = partial(self._get, r, lambda response: getattr(response, name), type(_SUCCESS[name]))
            return (
                get()
                if type(self.reply) is Unknown
                else r.remembered((id(type(self.client)), self.reply.status, name), get)
            )
        if name in ("text", "content") and not self.awaits:
            return self._body(r, lambda response: getattr(response, name), str if name == "text" else bytes)
        if name in ("read", "text", "json"):
            return Builtin(partial(self._method, name))
        if name in ("headers", "url", "reason", "encoding", "elapsed"):
            return Unknown(None, self.reply.needs if type(self.reply) is Unknown else frozenset())
        return super().attribute(r, name)

    def _get(self, r: Evaluator, read: Callable[[Any], Any], kind: type | None) -> Any:
        if type(self.reply) is Unknown:
            return Unknown(kind, self.reply.needs)
        return r.adopt(r.attempt(lambda: read(self.client.whole(self.reply))))

    def _body(self, r: Evaluator, read: Callable[[Any], Any], kind: type | None) -> Any:
        self.request.whole = True
        return self._get(r, read, kind)

    def _method(self, name: str, r: Evaluator) -> Any:
        kind = {"read": bytes, "text": str}.get(name)
        if not self.awaits:
            return self._body(r, lambda response: getattr(response, name)(), kind)
        decode: Any = {"read": bytes, "text": bytes.decode, "json": json.loads}[name]
        return Awaitable(lambda: self._body(r, lambda response: decode(self.reply.body), kind))

    def do_getcode(self, r: Evaluator) -> Any:
        return self.attribute(r, "status")

    def do_raise_for_status(self, r: Evaluator) -> PredictedResponse:
        if type(self.reply) is Unknown:
            r.check(self.reply.needs, reasons.STATUS_PENDING)
        self._get(r, lambda response: response.raise_for_status() and None, None)
        return self


def known(r: Evaluator, method: Any, url: Any) -> reads.KnownRead | None:
    """How a request is known to be a read, as far as its method and URL are known."""
    if type(method) is not str:
        return None
    return reads.known_read(
        method.upper(),
        url if type(url) is str else None,
        r.settings.read_only if r.settings else (),
        in_retriever=bool(r.context.retrieving),
        in_read_only=bool(r.context.read_only),
    )


def pending(
    r: Evaluator,
    client: HttpLibrary,
    method: Any,
    url: Any,
    needs: Needs,
    *,
    is_async: bool = False,
    awaits: bool = False,
) -> Any:
    """A request whose arguments wait for these answers. It counts as an effect until it is known to be a read."""
    request = CallSpec("http", str(method).upper(), invalidated_by=Effect.WORLD, is_async=is_async)
    is_read = known(r, method, url) or (type(url) is str and known(r, method, f"{url}?"))
    if is_read or (needs and r.tape and r.tape.expects_a_read()):
        return PredictedResponse(client, request, r.predict(request, needs, partial(Unknown, None)), awaits=awaits)
    if needs:
        r.predict(request, needs, partial(Unknown, None))  # so that the step is evaluated again when they arrive
    return write(r, method, url)


def predict(
    r: Evaluator,
    client: HttpLibrary,
    sent: WireRequest,
    send: Any,
    *,
    session: Any = None,
    is_async: bool = False,
    awaits: bool = False,
) -> Any:
    """A request that is known in full. `session` is the client, if it keeps cookies for later requests."""
    if not (read := known(r, sent.method, sent.url)):
        return write(r, sent.method, sent.url)
    if sent.hooked or sent.body is None:
        raise NotUnderstood("this HTTP client or request body")
    call = wire.HttpRead(client, sent, send)
    cookies_changed = session is not None and r.heap.read(r.heap.box(session)).get("new cookies")
    request = call.spec(
        read,
        None if cookies_changed else call.key(r.context.tenant),
        r.context.retrieving if r.settings is None or r.settings.merge else None,
        has_cookies=session is not None and wire.has_personal_cookies(sent),
        whole=sent.streamed is False,
        is_async=is_async,
    )

    def response(r: Evaluator, reply: Any) -> PredictedResponse:
        if isinstance(reply, Exception):  # as urllib has it for a status from 400 on
            raise Raised(reply)
        if (
            type(reply) is Reply
            and session is not None
            and any(text(n).lower() == "set-cookie" for n, _ in reply.headers)
        ):
            r.heap.write(r.heap.box(session))["new cookies"] = True
        if type(reply) is not Unknown and (type(reply) is not Reply or 300 <= reply.status < 400):
            reply = Unknown()  # the client follows a redirect, or the code streams the body
        return PredictedResponse(client, request, reply, awaits=awaits)

    return r.after_call(response, r.predict(request, frozenset(), partial(Unknown, None)))


def write(r: Evaluator, method: Any, url: Any = None) -> Any:
    name = method.upper() if type(method) is str else "request"
    if name == "GET":
        r.undeclared_get(url)
    r.effect((reasons.HTTP_UNDECLARED if name == "GET" else reasons.HTTP_WRITE).filled(method=name))
    r.position.behind = True  # the real run waits for the reply, so a guessed call after it gains by going now
    return Unknown(fields=HARMLESS)  # reading its reply changes nothing more
