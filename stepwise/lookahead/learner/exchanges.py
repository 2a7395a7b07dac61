"""A request with its reply, who sent it, and how to send another like it.

Headers and credentials are never remembered. An early request borrows them, and its connection pool, from a real
request that the same run has made.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import Any
from urllib.parse import urlsplit

from stepwise.calls.context import Abandon, CallContext
from stepwise.calls.destinations import identifying, text
from stepwise.calls.effects import acts
from stepwise.calls.keys import digest_of
from stepwise.calls.spec import CallAdapter, CallSpec
from stepwise.calls.table import Entry
from stepwise.libraries.http import reads
from stepwise.libraries.http.client import MAX_BODY_BYTES, HttpLibrary, Reply, WireRequest, headers_for
from stepwise.libraries.http.wire import HttpRead, asks_a_model, has_personal_cookies
from stepwise.lookahead.learner import documents
from stepwise.lookahead.learner.call_sites import CallSite
from stepwise.lookahead.learner.sources import PENDING
from stepwise.runtime.sync_async import ASYNC, SYNC, BlockingIO
from stepwise.runtime.urls import host_of
from stepwise.trace.model import Span
from stepwise.trace.outline import CHARS_PER_TOKEN
from stepwise.trace.usage import record_usage

# They say nothing of who is asking, but change the reply.
_SHAPING_HEADERS = frozenset(
    {"accept", "accept-encoding", "accept-language", "anthropic-beta", "anthropic-version", "openai-beta"}
)


class WatchedRequest:
    """One request, real or predicted. The learner's lock guards it, but whoever gets its reply calls `answered`."""

    site: CallSite | None = None  # set once the real run has made it
    span: Span | None = None  # of the real run's call that it is part of
    entry: Entry | None = None  # of the early call that was started for it
    asked_ms = 0.0  # when the real run made it, or when it was predicted
    ended_ms: float | None = None
    failed = False
    enclosure = 0  # the number, within its step, of the `enclosing_call` around it
    _body: Callable[[], bytes] | None = None

    def __init__(
        self,
        client: HttpLibrary,
        wire: WireRequest,
        kind: str,
        parsed: tuple[Any, documents.Secrets],
        *,
        is_async: bool,
    ) -> None:
        self.client, self.wire, self.kind, self.is_async = client, wire, kind, is_async
        self.document, self.secrets = parsed
        parts = urlsplit(wire.url)
        self.origin = f"{parts.scheme}://{parts.netloc}"
        self.streamed = bool(wire.streamed) if kind == "read" else _asks_for_a_stream(self.document)
        self.tenant: str | None = None
        self.in_retriever = self.in_read_only = False

    @classmethod
    def of(
        cls, here: CallContext, client: HttpLibrary, wire: WireRequest, *, is_read: bool, is_async: bool
    ) -> WatchedRequest | None:
        """None unless it is a known read or a plain model request, in a form that can be learnt."""
        if wire.hooked or wire.body is None or not (is_read or asks_a_model(wire)):
            return None
        parsed = documents.of_request(wire.url, wire.body)
        if parsed is None or not (is_read or (parsed[0]["body"] and not acts(parsed[0]["body"]))):
            return None
        kind = "read" if is_read else "embedding" if "embed" in parsed[0]["path"].rpartition("/")[2] else "model"
        made = cls(client, wire._replace(headers=list(wire.headers)), kind, parsed, is_async=is_async)
        made.tenant, made.in_retriever, made.in_read_only = here.scope.tenant, bool(here.retrieval), here.read_only
        return made

    @cached_property
    def sender(self) -> bytes:
        """A digest of all that is the same for each request of one client, its credentials included."""
        wire = self.wire
        shaping = sorted(
            (name, text(value)) for raw, value in wire.headers if (name := text(raw).lower()) in _SHAPING_HEADERS
        )
        who = identifying(wire.headers), sorted(self.secrets.items()), repr(wire.setup), self.tenant
        return digest_of((wire.client, wire.method, self.origin, who, shaping, wire.timeout_s, self.is_async))

    def copy_sender(self, others: Iterable[WatchedRequest]) -> None:
        """Take `sender` from a request that differs only in its content, which is quicker than working it out."""
        for other in others:
            if other._client_settings == self._client_settings:
                self.sender = other.sender
                return

    @cached_property
    def _client_settings(self) -> tuple[Any, ...]:
        wire = self.wire
        headers = [pair for pair in wire.headers if pair[0] not in (b"Content-Length", "Content-Length")]
        return wire._replace(url=self.origin, body=None, headers=headers), self.secrets, self.tenant, self.is_async

    @cached_property
    def key(self) -> bytes:
        """A read's is its key in the table. A model request's is its own, as a call above it may have one there too."""
        if self.kind == "read":
            return HttpRead(self.client, self.wire, _unsent).key(self.tenant) or b""
        return digest_of((self.sender, self.wire.url, hashlib.blake2b(self.wire.body or b"").digest()))

    def answered(self, now_ms: float, body: Callable[[], bytes] | None, *, failed: bool = False) -> None:
        self._body, self.failed, self.ended_ms = None if failed else body, failed, now_ms

    @property
    def reply(self) -> Any:
        """The reply's document, or `PENDING`. It is parsed only if something asks for it."""
        if self._body is None or self.kind == "embedding":
            return PENDING
        if "_reply" not in vars(self):
            self._reply = documents.of_reply(self._body())
        return self._reply

    def another(self, document: Any, encoding: documents.Encoding, kind: str) -> WatchedRequest:
        """A request from the same client, with other content."""
        url, body = encoding.encode(document, self.origin, self.secrets)
        wire = self.wire._replace(url=url, body=body, headers=headers_for(self.wire.headers, body))
        made = WatchedRequest(self.client, wire, kind, (document, self.secrets), is_async=self.is_async)
        made.tenant, made.in_retriever, made.in_read_only = self.tenant, self.in_retriever, self.in_read_only
        made.sender = self.sender
        return made

    def spec(self, read_only: tuple[str, ...]) -> CallSpec | None:
        """The call that sends this predicted request. None if what was filled in makes it a side effect (rule 1)."""
        wire = self.wire
        if not (variant := self.client.variant(wire.url, wire.body or b"")):
            return None
        if self.kind == "read":
            where = {"in_retriever": self.in_retriever, "in_read_only": self.in_read_only}
            known = reads.known_read(wire.method, wire.url, read_only, **where)
            if not known or has_personal_cookies(wire) or ".." in self.document["path"].split("/"):
                return None
            read = LearntRead(variant[0], wire, variant[1])
            return read.spec(known, self.key, None, whole=not self.streamed, is_async=self.is_async)
        if not asks_a_model(wire) or acts(self.document["body"]):
            return None
        name, kind = self.document["body"].get("model"), self.kind
        return CallSpec(
            kind,  # type: ignore[arg-type]
            name if type(name) is str else kind,
            LearntModelCall(*variant, streamed=self.streamed),
            key=self.key,
            tokens=len(wire.body or b"") // CHARS_PER_TOKEN,
            host=host_of(wire.url),
            is_async=self.is_async,
        )


def _unsent() -> None:
    raise AssertionError("this read is only keyed")


def _asks_for_a_stream(document: Any) -> bool:
    path = document["path"]  # Ollama streams unless it is told not to
    return bool(
        (document["body"] or {}).get("stream", path.endswith(("/api/chat", "/api/generate"))) or ":stream" in path
    )


class LearntRead(HttpRead):
    async def _fetch(self, io: BlockingIO, spec: CallSpec) -> Any:
        try:
            return await super()._fetch(io, spec)
        except Exception as error:  # the borrowed client may have been closed, so the real run makes the read itself
            raise Abandon from error


class LearntModelCall(CallAdapter):
    """Its answer is a `Reply`, or the library's open response for a stream, which is never buffered."""

    beneath_taps = True

    def __init__(self, client: HttpLibrary, send: Callable[[], Any], *, streamed: bool) -> None:
        self.client, self.send, self.streamed = client, send, streamed

    def sender(self, spec: CallSpec) -> Callable[[], Any]:
        io = ASYNC if spec.is_async else SYNC
        return lambda: io.run(self._fetch(io))

    async def _fetch(self, io: BlockingIO) -> Any:
        response = await io.call(self.send)
        return response if self.streamed else await self.client.buffer(io, response)

    def copy(self, answer: Any) -> Any:
        return answer

    def discard(self, answer: Any) -> Any:
        return None if type(answer) is Reply else self.client.discard(answer)

    def measure(self, span: Span, answer: Any) -> None:
        if type(answer) is Reply and type(reply := documents.of_reply(self.client.content(answer))) is dict:
            record_usage(span, {"usage": reply.get("usageMetadata")} | reply)


def body_of(client: HttpLibrary, answer: Any) -> Callable[[], bytes] | None:
    """What gives the body of an answer, if that is whole."""
    return partial(client.content, answer) if type(answer) is Reply else None


def copy_body(client: HttpLibrary, response: Any, done: Callable[[Callable[[], bytes] | None], None]) -> bool:
    """Give `done` the `body_of` what the caller read of an open response, once it closes that. False if it cannot."""
    status, encoding, body = client.status(response), client.header(response, "content-encoding"), bytearray()

    def keep(part: bytes) -> None:
        if len(body) <= MAX_BODY_BYTES:
            body.extend(part)

    def closed() -> None:
        reply = Reply(status, "", (("content-encoding", encoding),) if encoding else (), bytes(body), extra={})
        done(body_of(client, reply) if len(body) <= MAX_BODY_BYTES else None)

    return client.observe(response, keep, closed)
