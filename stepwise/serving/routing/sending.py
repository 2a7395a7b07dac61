"""One request to an endpoint of any kind, and its reply in the caller's format."""

from __future__ import annotations

import json
from collections.abc import AsyncIterator
from contextlib import suppress

from stepwise import plugins
from stepwise.calls.relay import Response
from stepwise.sections.routes import IN_PROCESS, KINDS, Endpoint
from stepwise.serving.bodies import STREAM, Fixed, Json, encode, error_body, is_stream, refusal
from stepwise.serving.exchange import exchange
from stepwise.serving.formats import WRITERS, translate_response
from stepwise.serving.formats.chunks import joined
from stepwise.serving.formats.events import Untranslatable
from stepwise.serving.llama.in_process import InProcess
from stepwise.serving.routing.fit import Option
from stepwise.serving.threads import shared


async def send(option: Option, body: Json, *, stoppable: bool) -> Response:
    call, target, endpoint = option.call, option.target, option.station.endpoint
    settings = call.settings
    if endpoint.kind == IN_PROCESS:
        model = shared(InProcess, endpoint, settings.reuse_prefixes * settings.prefix_max_mb * 1e6)
        try:
            return await model.answer(body, WRITERS[call.form](call.body, model_name(option)), call.line)
        except Untranslatable as error:
            raise option.unfit(str(error)) from error
    if endpoint.kind not in KINDS:
        response = await _ask_plugin(endpoint, body)
    elif stoppable and option.station.is_llama and not body.get("stream"):
        # llama-server stops at once only when a stream is closed.
        streamed = body | {"stream": True, "stream_options": {"include_usage": True}}
        response = await exchange(settings, target, streamed, call.request, call.line)
        response = await joined(response) if is_stream(response) else response
    else:
        response = await exchange(settings, target, body, call.request, call.line)
    if response.status != 200 or target.form == call.form:
        return response
    return await translate_response(response, target.form, WRITERS[call.form](call.body, model_name(option)))


def model_name(option: Option) -> str:
    endpoint = option.station.endpoint
    return endpoint.model or (endpoint.path.name if endpoint.path else option.call.model)


async def _ask_plugin(endpoint: Endpoint, body: Json) -> Response:
    kind = shared(plugins.endpoint_kinds)[endpoint.kind]
    try:
        if not body.get("stream"):
            answer = encode(await kind.complete(endpoint, body))
            return Response(200, {"content-type": "application/json"}, Fixed(answer))
        chunks = kind.stream(endpoint, body)
        return Response(200, {"content-type": STREAM}, _Chunks(await anext(chunks), chunks))
    except plugins.EndpointError as error:
        response = refusal(error.status, str(error))
        told = {} if error.retry_after_s is None else {"retry-after": str(error.retry_after_s)}
        return Response(response.status, {**response.headers, **told}, response.body)
    except Exception as error:
        return refusal(502, _complaint(error))


def _complaint(error: Exception) -> str:
    """Another library's message may quote a key."""
    return str(error) if isinstance(error, plugins.EndpointError) else f"the plugin raised {type(error).__name__}."


class _Chunks:
    def __init__(self, first: Json, rest: AsyncIterator[Json]) -> None:
        self._first: Json | None = first
        self._rest, self._open = rest, True

    async def read(self) -> bytes:
        if not self._open:
            return b""
        try:
            chunk, self._first = self._first or await anext(self._rest), None
            text = json.dumps(chunk)
        except StopAsyncIteration:
            self._open, text = False, "[DONE]"
        except Exception as error:
            self._open, text = False, json.dumps(error_body(f"stepwise: {_complaint(error)}"))
        return f"data: {text}\n\n".encode()

    async def close(self) -> None:
        self._open = False
        with suppress(Exception):
            await self._rest.aclose()  # type: ignore[attr-defined]
