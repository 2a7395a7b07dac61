"""A request and its reply in one form for every HTTP library, and what each library's tap must supply."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from stepwise.calls.destinations import is_trace_header, text
from stepwise.runtime.sync_async import BlockingIO

MAX_BODY_BYTES = 8_000_000
_OF_ONE_REQUEST = ("idempotency-key", "x-request-id", "x-client-request-id")


class WireRequest(NamedTuple):
    """A request as it is about to be sent."""

    client: str
    method: str
    url: str
    headers: Iterable[tuple[Any, Any]]
    setup: Any  # whatever else decides where it goes and as whom: proxies, certificates
    body: bytes | None = b""  # None: it is a stream or a form, so the request can be neither keyed nor repeated
    timeout_s: float | None = None
    hooked: bool = False  # code of the app's own takes part in sending it, so it has no key
    streamed: bool | None = None  # whether the code takes the reply in parts; None if the library does not say
    via_gateway: bool = False  # the gateway decides where it goes, and whether it may

    @property
    def repeatable(self) -> bool:
        return self.body is not None


@dataclass(frozen=True)
class Reply:
    """A whole response, from which each caller's own is built."""

    status: int
    reason: str
    headers: tuple[tuple[str, str], ...]
    body: bytes
    url: str = ""
    extra: Any = None


class HttpLibrary:
    """How to handle one HTTP library's responses. Each tap has a subclass."""

    closes_early = False  # an early request's connection is closed before the real run could stream its reply

    def status(self, response: Any) -> int:
        raise NotImplementedError

    def header(self, response: Any, name: str) -> str | None:
        found: str | None = response.headers.get(name)
        return found

    def has_any_header(self, response: Any, names: frozenset[bytes]) -> bool:
        return any(self.header(response, name.decode()) for name in names)

    def discard(self, response: Any) -> Any:
        return response.close()

    async def buffer(self, io: BlockingIO, response: Any) -> Any:
        """Read all of a response into a `Reply`. One that cannot be rebuilt from that is given back as it is."""
        raise NotImplementedError

    def rebuild(self, reply: Reply) -> Any:
        raise NotImplementedError

    def whole(self, reply: Reply) -> Any:
        """A response as the caller's code gets it, for the scout to read."""
        return self.rebuild(reply)

    def observe(self, response: Any, see: Callable[[bytes], None], closed: Callable[[], None] = lambda: None) -> bool:
        """Show `see` each part of an open response's body as its caller takes it, and call `closed` when the caller
        has closed it. False if this library's responses cannot be observed.
        """
        return False

    def wire(self) -> WireRequest:
        """The request that this was made for. Only a library that uses `only_timed` needs it."""
        raise NotImplementedError

    def length(self, response: Any) -> int | None:
        said = self.header(response, "content-length") or ""
        return int(said) if said.isdecimal() else None

    # For the learner. The defaults suit a library whose requests it only watches.

    pool: object = None  # what holds the connections that this request is sent on

    def variant(self, url: str, body: bytes) -> tuple[HttpLibrary, Callable[[], Any]] | None:
        """What sends a request like this one, through the same tapped client, with another URL and body."""
        return None

    def has_hooks(self) -> bool:
        """Whether the client that is sending this request now has first shown it to hooks of the app's."""
        return False

    def content(self, reply: Reply) -> bytes:
        """A reply's body, decompressed."""
        return reply.body


def headers_for(headers: Iterable[tuple[Any, Any]], body: bytes) -> list[tuple[Any, Any]]:
    """One request's headers, for another with this body."""
    found = []
    for name, value in headers:
        if (lower := text(name).lower()) == "content-length":
            found.append((name, b"%d" % len(body) if isinstance(value, bytes) else str(len(body))))
        elif not (lower in _OF_ONE_REQUEST or is_trace_header(lower)):
            found.append((name, value))
    return found


def as_bytes(body: Any) -> bytes | None:
    """A request's body, if it is whole already."""
    if isinstance(body, str):
        return body.encode(errors="surrogatepass")
    return (body or b"") if isinstance(body, bytes | None) else None


def seconds(timeout: Any) -> float | None:
    return float(timeout) if isinstance(timeout, int | float) else None
