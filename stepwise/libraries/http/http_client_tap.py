"""`http.client`, where code uses it directly or through a library that has no tap, as httplib2 and urllib3 do.

A request there is a series of calls on a connection. It is checked against the run's restrictions before its first
byte, and traced and counted while its response is awaited. It has a key, and so can go early, only if it is a known
read that is given whole to `request` on one of the standard library's own two classes:

    request()        sends it, unless an early call has
    getresponse()    asks the call table, and reads the connection if that has no answer

`http_client_sockets` sees to code that uses the socket of a connection which sent nothing.
"""

from __future__ import annotations

import http.client
import socket
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any

from stepwise.calls.context import Abandon, CallContext, active, at
from stepwise.calls.table import Entry
from stepwise.libraries import clients, patching
from stepwise.libraries.http import http_client_sockets as sockets
from stepwise.libraries.http import replies, sending, wire
from stepwise.libraries.http.client import HttpLibrary, Reply, WireRequest, seconds
from stepwise.libraries.http.urllib_tap import raw_response
from stepwise.runtime import patches
from stepwise.runtime.sync_async import BlockingIO
from stepwise.scout import objects, rules
from stepwise.scout.evaluator import Evaluator
from stepwise.scout.values import NotUnderstood, Pending, Unknown
from stepwise.trace.literals import in_source

_CLASSES = (http.client.HTTPConnection, getattr(http.client, "HTTPSConnection", http.client.HTTPConnection))
_METHODS = frozenset(dir(http.client.HTTPConnection)) - {"default_port", "sock"}


class _HttpClient(HttpLibrary):
    """With `buffers` false, the caller always reads the response from its connection."""

    def __init__(self, *, buffers: bool) -> None:
        self.buffers = buffers

    def status(self, response: Any) -> int:
        return int(response.status)

    async def buffer(self, io: BlockingIO, response: Any) -> Any:
        if not self.buffers:
            return response
        with response:
            headers = tuple(response.getheaders())
            return Reply(response.status, response.reason, headers, response.read(), extra=response.will_close)

    def rebuild(self, reply: Reply) -> Any:
        response = raw_response(reply)
        response.will_close = bool(reply.extra)
        return response


IN_PARTS, WHOLE = _HttpClient(buffers=False), _HttpClient(buffers=True)


def _url(cls: Any, fields: Mapping[str, Any], target: str) -> str:
    """`fields` are a connection's attributes. `target` is a path, or a whole URL where the connection is to a proxy."""
    if target.startswith(("http://", "https://")):
        return target
    host, port = (fields[f"{'_tunnel_' * bool(fields['_tunnel_host'])}{name}"] for name in ("host", "port"))
    scheme = "https" if cls.default_port == http.client.HTTPS_PORT else "http"
    authority = f"[{host}]" if ":" in host and host[0] != "[" else host
    return f"{scheme}://{authority}{f':{port}' * (port not in (None, cls.default_port))}/{target.removeprefix('/')}"


def _whole_request(
    cls: Any, fields: Mapping[str, Any], method: Any, url: Any, body: Any = None, headers: Any = None
) -> WireRequest | None:
    """The request, if a new connection to the same host and port would send the very same."""
    usual_tls = cls is http.client.HTTPConnection or fields.get("stepwise_default_tls")
    if cls not in _CLASSES or not usual_tls or fields["_tunnel_host"] or fields["source_address"]:
        return None
    if fields["_create_connection"] is not socket.create_connection or not sockets.is_replaceable(fields.get("sock")):
        return None  # it may lead to another address
    if type(method) is not str or type(url) is not str or url[:1] != "/" or not _METHODS.isdisjoint(fields):
        return None
    if type(body) not in (bytes, str, type(None)) or (type(body) is str and not body.isascii()):
        return None
    if type(headers) not in (dict, type(None)):
        return None
    content, pairs = body.encode() if type(body) is str else body or b"", tuple((headers or {}).items())
    return WireRequest("http.client", method, _url(cls, fields, url), pairs, None, content, seconds(fields["timeout"]))


# The real run


class _KeyedRead:
    """A known read between `request` and `getresponse`. The thread that uses the connection owns it."""

    def __init__(self, request: WireRequest, send: Callable[[], None]) -> None:
        self.request, self.send = request, send
        self.sent = False  # the connection has sent it, and its response is unread

    def response(self, receive: Callable[[], Any]) -> Any:
        if not self.sent:
            self.send()
        self.sent = False
        return receive()


async def _request(
    io: BlockingIO, here: CallContext, send: Callable[[], Any], connection: Any, args: Any, kwargs: Any
) -> None:
    vars(connection).pop("stepwise_read", None)
    keyable = here.owner is not HttpLibrary and not (here.within or here.meter) and here.wants_keys
    given = dict(zip(("method", "url", "body", "headers"), args, strict=False)) | kwargs
    keyable = keyable and {"method", "url"} <= given.keys() <= {"method", "url", "body", "headers"}
    request = _whole_request(type(connection), vars(connection), **given) if keyable else None
    if request is None or not (known := wire.checked_read(here, request)):
        send()
        return
    call, table = wire.HttpRead(WHOLE, request, send), here.step.run.table
    spec, read = call.spec(known, call.key(here.scope.tenant), None), _KeyedRead(request, send)
    with table.lock:
        if not (entry := table.find(spec) or _of_an_equal_retrieval(here, spec.key)) and spec.key:
            table.failed.add(spec.key)  # the table hears of this call only at `getresponse`, and must not start it
    if entry:
        await io.wait(entry.done)  # if it cannot connect, this is the place for the error
    if entry and entry.usable:
        sockets.set_aside(connection)
    else:
        with at(here._replace(owner=HttpLibrary)):
            send()
        read.sent = True
    connection.stepwise_read = read


def _of_an_equal_retrieval(here: CallContext, key: bytes | None) -> Entry | None:
    """The same read in an equal call of this retriever, to be merged with. The caller holds the table's lock."""
    table, identity = here.step.run.table, here.retrieval and here.retrieval.identity
    shared = (entry for entry in table.entries.get(key or b"", ()) if entry.request.shared and table.fresh(entry))
    return next((entry for entry in shared if identity and entry.request.position == (identity, 0)), None)


def _beginning(original: Any) -> Any:
    def putrequest(connection: Any, method: Any, url: Any, *args: Any, **kwargs: Any) -> Any:
        here, request = active(), None
        beneath_a_tap = here is not None and here.owner is HttpLibrary
        if not beneath_a_tap and isinstance(method, str) and isinstance(url, str):
            address = _url(connection, vars(connection) | {"host": connection.host}, url)
            request = WireRequest("http.client", method, address, (), None, body=None, streamed=True)
            if here and not here.within:
                wire.checked_read(here, request)
        connection.stepwise_request = request
        if type(connection) in _CLASSES:
            sockets.note_request(connection)
        return original(connection, method, url, *args, **kwargs)

    return putrequest


async def _await_response(
    io: BlockingIO, here: CallContext, send: Callable[[], Any], connection: Any, args: Any, kwargs: Any
) -> Any:
    here.step.run.table.send_order.give_way(here.within)
    if here.early and here.early.request.kind == "http":
        sending.connected(here, vars(connection).get("sock"))
    sockets.note_response(connection)
    request, read = (vars(connection).pop(name, None) for name in ("stepwise_request", "stepwise_read"))
    if request or not read:
        return await wire.exchange(io, here, IN_PARTS, request, send) if request else send()
    try:
        response = await wire.exchange(io, here, WHOLE, read.request, partial(read.response, send))
    except BaseException:
        if read.sent:  # its own response would be in the next one's way
            connection.close()
        raise
    sockets.note_response(connection)  # it may have connected only now, to make a stale read again
    if read.sent:  # an equal call answered meanwhile, but the code may hold the socket, with this response on its way
        response.close()
        return send()
    if response.will_close and "sock" not in vars(connection):
        connection.close()
    return response


def _written(connection: Any, *args: Any, **kwargs: Any) -> Hashable | None:
    if (read := vars(connection).pop("stepwise_read", None)) and not read.sent:  # the run has ended since `request`
        read.send()
    sockets.note_response(connection)
    request = vars(connection).pop("stepwise_request", None)
    return request and wire.written_outside_a_run(request.method, request.url)


def _noting_tls(original: Any) -> Any:
    def init(connection: Any, *args: Any, **kwargs: Any) -> None:
        original(connection, *args, **kwargs)
        # A context may hold a client certificate, which cannot be read back from it.
        connection.stepwise_default_tls = not args[2:] and kwargs.keys() <= {"host", "port", "timeout"}

    return init


def install() -> None:
    plain, secure = _CLASSES
    patching.replace(plain, "putrequest", _beginning(plain.putrequest))
    patches.install(plain, "sock", sockets.SetAsideSocket(), patches.Purpose.CALLS)
    patching.tap_with(plain, "request", _request)
    patching.tap_with(plain, "getresponse", _await_response, _written)
    if secure is not plain:
        patching.replace(secure, "__init__", _noting_tls(secure.__init__))


# The scout

_INSIDES = (".sock.", ".sock ", ".sock)", ".sock,", ".sock\n", "._context")  # an early read has a socket of its own
_ASKED = "*asked*"  # among a connection's attributes in the overlay: the arguments of its last `request`


def _new_connection(r: Evaluator, cls: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """It connects only when it is used."""
    built = clients.build(r, cls, args, kwargs, cls)
    return built if type(built) is Unknown else objects.made(r, cls, **vars(built))


def _fields(r: Evaluator, connection: Any) -> Any:
    if type(connection) not in _CLASSES or type(fields := r.heap.read(vars(connection))) is Unknown:
        raise NotUnderstood("this connection")
    return fields


@rules.knows("http.client.HTTPConnection.request")
def _predict_request(
    r: Evaluator, connection: Any, method: Any, url: Any, body: Any = None, headers: Any = None
) -> None:
    fields = _fields(r, connection)
    if any(in_source(name, frame.file) for frame in r.location.frames for name in _INSIDES):
        raise NotUnderstood("a connection whose socket the code uses")
    asked: Any
    try:
        given = r.real((method, url, body, headers, fields["host"], fields["port"], fields["timeout"]))
    except Pending as pending:
        address = _url(type(connection), fields, url) if type(url) is str and type(fields["host"]) is str else None
        asked = partial(replies.pending, client=WHOLE, method=method, url=address, needs=pending.needs)
        is_read = replies.known(r, method, address)
    else:
        if (request := _whole_request(type(connection), fields, *given[:4])) is None:
            raise NotUnderstood("this connection or request body")
        send = partial(_send_on_a_new_connection, type(connection), given[4:], *given[:3], dict(request.headers))
        asked = partial(replies.predict, client=WHOLE, sent=request, send=send)
        is_read = replies.known(r, method, request.url)
    if not is_read:  # it acts from here on, whether or not its response is asked for
        reply = asked(r)
        asked = lambda r: reply  # noqa: E731
    r.heap.write(vars(connection), _ASKED)[_ASKED] = asked
    if sockets.is_replaceable(fields.get("sock")):
        r.heap.write(vars(connection), "sock")["sock"] = sockets.UNKNOWN_SOCKET
    r.looks_outside()  # the request is kept in a form that a plan cannot make again


@rules.knows("http.client.HTTPConnection.getresponse")
def _predict_response(r: Evaluator, connection: Any) -> Any:
    if not callable(asked := _fields(r, connection).get(_ASKED)):
        raise NotUnderstood("the response to a request that is not known")
    del r.heap.write(vars(connection), _ASKED)[_ASKED]
    return asked(r)


@rules.knows("http.client.HTTPConnection.close")
def _predict_close(r: Evaluator, connection: Any) -> None:
    if _ASKED in _fields(r, connection):
        del r.heap.write(vars(connection), _ASKED)[_ASKED]
    r.heap.write(vars(connection), "sock")["sock"] = None


@rules.knows("http.client.HTTPConnection.set_tunnel")
def _predict_tunnel(r: Evaluator, connection: Any, *args: Any, **kwargs: Any) -> None:
    _fields(r, connection)
    r.heap.write(vars(connection), "source_address")["source_address"] = "a proxy"  # so it has no whole request
    raise NotUnderstood("a connection through a proxy")


def _send_on_a_new_connection(cls: Any, settings: tuple[Any, ...], *request: Any) -> Any:
    host, port, timeout = settings
    connection = cls(host, port, timeout=timeout)
    try:
        try:
            connection.connect()
        except OSError as error:  # nothing was sent, and the real run meets the error where it belongs
            raise Abandon from error
        connection.request(*request)
        return connection.getresponse()
    finally:
        if connection.sock:
            connection.sock.close()  # the response keeps the socket open until it is closed itself


rules.add(_new_connection, "http.client.HTTPConnection", "http.client.HTTPSConnection")
