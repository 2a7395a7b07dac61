"""Keeps `connection.sock` as a plain run has it, although an early or an equal call answered the connection's request.

Such a connection has sent nothing, and may never have connected. So its `sock` is *set aside*, and the first code
outside `http.client` that asks for it makes the connection catch up:

    between request() and getresponse()   it sends the request after all, since the code may wait on the socket
    after getresponse()                   it connects
"""

from __future__ import annotations

import http.client
import sys
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

from stepwise.scout import rules
from stepwise.scout.evaluator import Evaluator
from stepwise.scout.values import Unknown

# To the scout, the socket that a request opened. Having a field, it stays an option where two branches are joined.
UNKNOWN_SOCKET = Unknown(plain=False, fields={"*opened by a request*": True})

_opened_by_requests: WeakValueDictionary[int, Any] = WeakValueDictionary()  # sockets, by id


def set_aside(connection: Any) -> None:
    if "sock" in vars(connection):
        connection.stepwise_sock = vars(connection).pop("sock")


class SetAsideSocket:
    """`HTTPConnection.sock`. It has no `__set__`, so Python asks it only while a connection lacks that attribute."""

    def __get__(self, connection: Any, owner: type | None = None) -> Any:
        if connection is None or "stepwise_sock" not in vars(connection):
            raise AttributeError("sock")
        connection.sock = vars(connection).pop("stepwise_sock")
        if sys._getframe(1).f_globals is not vars(http.client):
            _catch_up(connection)
        return connection.sock


def _catch_up(connection: Any) -> None:
    try:
        if read := vars(connection).get("stepwise_read"):
            read.send()  # as a request with no key, whose response `getresponse` reads from this socket
            del connection.stepwise_read
        elif connection.sock is None:
            connection.connect()
    except OSError:  # reading an attribute raises nothing in a plain run, and the other call's answer still stands
        connection.close()
    vars(connection).pop("stepwise_connects", None)  # the code has the socket now, so later requests must use it
    _opened_by_requests.pop(id(connection.sock), None)


def note_request(connection: Any) -> None:
    connection.stepwise_connects = vars(connection).get("sock") is None


def note_response(connection: Any) -> None:
    if vars(connection).pop("stepwise_connects", False):
        sock = vars(connection).get("sock")
        with suppress(TypeError):  # it is None, or a stand-in with no weak references
            _opened_by_requests[id(sock)] = sock


def is_replaceable(sock: Any) -> bool:
    """Whether a new socket would do as well. One that the app connected or assigned may lead anywhere."""
    if type(sock) is Unknown:
        return sock is UNKNOWN_SOCKET or (bool(sock.options) and all(map(is_replaceable, sock.options)))
    return sock is None or id(sock) in _opened_by_requests


@rules.knows(f"{__name__}.SetAsideSocket.__get__")
def _predict_socket(r: Evaluator, *args: Any) -> Any:
    return UNKNOWN_SOCKET
