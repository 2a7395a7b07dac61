"""Traces a model call that only an HTTP tap sees, because its library has no SDK or LangChain class beneath it.

Its model, tokens and outline are read from the JSON that is sent and received.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from stepwise.calls import spans
from stepwise.calls.context import CallContext, current, writing
from stepwise.calls.effects import acts
from stepwise.libraries.http import wire
from stepwise.libraries.http.client import HttpLibrary, Reply, WireRequest
from stepwise.libraries.http.model_requests import RawModelRequest, json_object, record_usage
from stepwise.runtime.sync_async import BlockingIO
from stepwise.trace import outline
from stepwise.trace.model import Span
from stepwise.trace.recorder import Recorder


async def exchange(
    io: BlockingIO, here: CallContext, client: HttpLibrary, sent: WireRequest, send: Callable[[], Any]
) -> Any:
    """As `wire.exchange`, but a request to a model that is part of no other model call is a model call itself."""
    if here.within or here.meter or not wire.asks_a_model(sent):
        return await wire.exchange(io, here, client, sent, send)
    call = _TracedRequest(client, sent)
    request, acting = call.spec(), acts(call.body)
    if here.wants_keys:
        request.destinations = (wire.destination_of(sent)._replace(model=request.name),)
    with writing(here) if acting else nullcontext(), spans.traced(here, request, repeatable=not acting) as results:
        response = await wire.exchange(io, current.get() or here, client, sent, send)
        results.append(response if call.streams else await client.buffer(io, response))
    return response if call.streams else client.rebuild(results[0])


class _TracedRequest(RawModelRequest):
    @property
    def streams(self) -> bool:
        return self.body.get("stream") is True or ":streamGenerateContent" in self.wire.url

    def follow(self, span: Span, answer: Any, now: Callable[[], float]) -> None:
        if self.streams:
            self.client.observe(answer, _EventMeter(span, now).feed)

    def annotate(self, span: Span, answer: Any, recorder: Recorder) -> None:
        if span.kind == "model":
            recorder.outline(span, outline.requested(self.body), _answered(answer))

    def content(self, answer: Any) -> dict[str, Any]:
        return outline.requested(self.body).content(_answered(answer))


def _answered(answer: Any) -> outline.Answer | None:
    return outline.answered(json_object(answer.body)) if type(answer) is Reply else None


class _EventMeter:
    """Times a stream of server-sent events and reads its usage. The stream's consumer owns it."""

    def __init__(self, span: Span, now: Callable[[], float]) -> None:
        self.span, self.now = span, now
        self.line: list[bytes] = []  # the parts of a line that has not ended yet

    def feed(self, chunk: bytes) -> None:
        span = self.span
        span.end_ms = span.got_ms = self.now()
        span.first_token_ms = span.first_token_ms or span.end_ms - span.start_ms
        *ends, rest = chunk.split(b"\n")
        for end in ends:
            line, self.line = b"".join([*self.line, end]), []
            if b'"usage' in line:
                record_usage(span, line.removeprefix(b"data:"))
        self.line.append(rest)
