"""One model request's way: restrict, route, translate, send."""

from __future__ import annotations

import json
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass

from stepwise.calls.relay import Line, Request, Response
from stepwise.errors import StepwiseError
from stepwise.scopes import Scope
from stepwise.sections.routes import IN_PROCESS
from stepwise.serving import targets
from stepwise.serving.bodies import Json, refusal
from stepwise.serving.exchange import exchange
from stepwise.serving.formats import (
    MALFORMED,
    WRITERS,
    translate_request,
    translate_response,
)
from stepwise.serving.formats.events import Untranslatable
from stepwise.serving.llama.in_process import InProcess
from stepwise.serving.llama.server import UNREACHABLE
from stepwise.serving.marks import without_marks
from stepwise.serving.prefixes import Visit
from stepwise.serving.targets import Target
from stepwise.serving.threads import shared, submit
from stepwise.serving.urls import Format, format_of
from stepwise.settings import Settings
from stepwise.trace.served import Served


@dataclass(frozen=True, slots=True)
class Destination:
    """A call as its target takes it (`body`), and as the caller made it (`form`, `asked`)."""

    target: Target
    body: Json
    form: Format
    asked: Json

    async def for_caller(self, response: Response) -> Response:
        """The target's reply in the caller's format."""
        if response.status != 200 or self.target.form == self.form:
            return response
        return await translate_response(response, self.target.form, WRITERS[self.form](self.asked, self.body["model"]))


async def dispatch(settings: Settings, request: Request, line: Line) -> Response:
    form, body = format_of(request.url), _parsed(request)
    try:
        target = _target(settings, request, form, body, line.scope)
    except StepwiseError as error:
        line.decide("route.refused", False, str(error))
        return refusal(400, str(error))
    if target and target.name and form:
        return await _route(settings, target, form, body, request, line)
    return await (exchange(settings, target, body, request, line) if target else line.send(request))


def destination(settings: Settings, request: Request, scope: Scope) -> Destination | None:
    """Where a call that can wait would go, for pools. None for a server that nothing is known of."""
    form, body = format_of(request.url), _parsed(request)
    target = _target(settings, request, form, body, scope)
    if target is None or form is None:
        return None
    return Destination(target, _outgoing(target, form, body) if target.name else body, form, body)


def warm(settings: Settings, request: Request, scope: Scope) -> Future[Served | None] | None:
    form, body = format_of(request.url), _parsed(request)
    with suppress(StepwiseError):  # the call itself will be refused
        target = _target(settings, request, form, body, scope)
        if form and target and target.endpoint.kind == "llama.cpp":
            body = _outgoing(target, form, body) if target.name else body
            return submit(Visit(settings, target, body, scope, request.timeout_s).warm())
    return None


def _target(settings: Settings, request: Request, form: Format | None, body: Json, scope: Scope) -> Target | None:
    if form and isinstance(model := body.get("model"), str):
        for name in targets.candidates(settings, model, scope):
            return targets.routed(name, settings.endpoints[name], request, form)
    targets.check_allowed(settings, request.url, scope)
    endpoint = targets.known(settings, request.url)
    return Target(endpoint, form, request.url, request.headers) if endpoint and form and body else None


async def _route(
    settings: Settings, target: Target, form: Format, body: Json, request: Request, line: Line
) -> Response:
    endpoint, name = target.endpoint, target.name
    line.served.endpoint, line.served.model = (
        name,
        endpoint.model or (endpoint.path.name if endpoint.path else None),
    )
    writer = WRITERS[form](body, line.served.model or body["model"])
    try:
        outgoing = _outgoing(target, form, body)
        await _check_tools(settings, target, outgoing, request, line)
        if endpoint.kind == IN_PROCESS:
            keep_bytes = settings.reuse_prefixes * settings.prefix_max_mb * 1e6
            response = await shared(InProcess, endpoint, keep_bytes).answer(outgoing, writer, line)
    except Untranslatable as error:
        reason = f"Endpoint {name!r} cannot take {error}."
        fix = f"Leave it out of the call, or route {body['model']!r} to another endpoint."
        line.decide("route.refused", False, reason, fix)
        return refusal(400, f"{reason} {fix}")
    line.decide("route.chosen", True, f"A route sent this call for {body['model']!r} to endpoint {name!r}.")
    if endpoint.kind == IN_PROCESS:
        return response
    response = await exchange(settings, target, outgoing, request, line)
    if response.status != 200 or target.form == form:
        return response
    return await translate_response(response, target.form, writer)


async def _check_tools(settings: Settings, target: Target, body: Json, request: Request, line: Line) -> None:
    """llama-server drops tools without a word if the model's template has no place for them."""
    if target.endpoint.kind == "llama.cpp" and body.get("tools") and body.get("tool_choice") != "none":
        api = Visit(settings, target, body, line.scope, request.timeout_s).api()
        with suppress(*UNREACHABLE):
            props = await line.wait(submit(api.need("/props")))
            if props.get("chat_template_caps", {}).get("supports_tools") is False:
                raise Untranslatable("tools, because its model's chat template has no place for them")


def _parsed(request: Request) -> Json:
    try:
        body = json.loads(request.body)
    except ValueError:
        return {}
    return body if isinstance(body, dict) else {}


def _outgoing(target: Target, form: Format, body: Json) -> Json:
    try:
        if target.form != form or not target.takes_marks:
            body = without_marks(body)
        return translate_request(body | {"model": target.endpoint.model or body["model"]}, form, target.form)
    except MALFORMED as error:
        raise Untranslatable(f"a request that is not well formed ({type(error).__name__})") from error
