"""How serving joins a run: at the wire, between an HTTP client and its transport.

    the user's client ──Request──▶ Relay.handle ──▶ Line.send, or an endpoint of the relay's own
                      ◀─Response──

A relay is written once, as coroutines that await only their `Line` and the bodies of responses.
For a sync caller those block and never suspend, so `finish` runs the coroutine with no event loop.
"""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Coroutine, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from stepwise.scopes import Scope
from stepwise.trace.model import Served

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Request:
    """A POST. Header names are in lower case."""

    url: str = field(repr=False)
    headers: Mapping[str, str] = field(repr=False)
    body: bytes = field(repr=False)
    timeout_s: float | None = None  # the longest that the caller will wait for the next byte


class Body(Protocol):
    async def read(self) -> bytes:
        """The next bytes, decompressed, or none at the end."""

    async def close(self) -> None:
        """Let go of the connection. Closing twice is harmless."""


@dataclass(frozen=True, slots=True)
class Response:
    status: int
    headers: Mapping[str, str]
    body: Body


class Line(ABC):
    """One request's tie to the code that sent it."""

    def __init__(self, scope: Scope, *, blocking: bool) -> None:
        self.scope = scope
        self.served = Served()  # facts for the call's span
        self._blocking = blocking

    @abstractmethod
    async def send(self, request: Request) -> Response:
        """Send through the caller's own transport. The body may have been changed, the URL not."""

    @abstractmethod
    def decide(self, code: str, applied: bool, reason: str, fix: str | None = None) -> None:
        """Leave a `Decision` at the call's step and site."""

    async def wait(self, future: Future[T]) -> T:
        """The result of work on another thread, which is cancelled if the caller gives up."""
        try:
            return future.result() if self._blocking else await asyncio.wrap_future(future)
        finally:
            future.cancel()


class Relay(Protocol):
    def wants(self, url: str, scope: Scope) -> bool:
        """Whether a POST to this URL should go through `handle`. It is asked of every one."""

    def notice(self, url: str, server: str | None) -> None:
        """Learn from the `Server` header of the reply to a POST that was not wanted."""

    async def handle(self, request: Request, line: Line) -> Response: ...

    def warm(self, request: Request, scope: Scope) -> Future[Served | None] | None:
        """Start evaluating the prompt of a request that a later one will extend, where that helps."""


def finish(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine of a relay whose line is blocking."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        result: T = stop.value
        return result
    coroutine.close()
    raise RuntimeError("A relay awaited something other than its line.")
