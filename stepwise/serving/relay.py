"""The relay that a wrapped run is given: restrict, route, translate, send.

With nothing configured it looks at a URL and lets the request by. It takes part only for a routed
model, a declared endpoint, Anthropic's and OpenAI's own hosts, or a server that has said in a reply
that it is llama.cpp.
"""

from __future__ import annotations

import json
from concurrent.futures import Future
from contextlib import suppress
from urllib.parse import urlsplit

from stepwise.calls.relay import Line, Request, Response, Shelf
from stepwise.errors import StepwiseError
from stepwise.routes import IN_PROCESS, Endpoint
from stepwise.scopes import Scope
from stepwise.serving import recall, targets
from stepwise.serving.bodies import Json, refusal
from stepwise.serving.exchange import exchange
from stepwise.serving.formats import (
    MALFORMED,
    WRITERS,
    Format,
    format_of,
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
from stepwise.settings import Settings
from stepwise.trace.model import Served

_FOUND = Endpoint.model_construct(kind="llama.cpp")
_llama_servers: set[str] = set()


class Serving:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._routing = settings.mode == "on" and bool(settings.routes)

    def wants(self, url: str, scope: Scope) -> bool:
        if scope.local_only and targets.MODEL_URL.search(url):
            return True
        return format_of(url) is not None and (self._routing or self._known(url) is not None)

    def notice(self, url: str, server: str | None) -> None:
        if server == "llama.cpp":
            _llama_servers.add(urlsplit(url).netloc)
        elif _llama_servers:
            _llama_servers.discard(urlsplit(url).netloc)

    async def handle(self, request: Request, line: Line) -> Response:
        form, body = format_of(request.url), _parsed(request)
        try:
            target = self._target(request, form, body, line.scope)
        except StepwiseError as error:
            line.decide("route.refused", False, str(error))
            return refusal(400, str(error))
        if target and target.name and form:
            return await self._route(target, form, body, request, line)
        response = await (
            exchange(self._settings, target, body, request, line) if target else line.send(request)
        )
        self.notice(request.url, response.headers.get("server"))
        return response

    def is_local(self, host: str | None) -> bool:
        return targets.is_local(self._settings, host)

    def reroutes(self, model: str, scope: Scope) -> bool:
        return self._routing and bool(targets.candidates(self._settings, model, scope))

    def shelf(self, kind: str, scope: Scope) -> Shelf | None:
        return recall.shelf(self._settings, kind, scope.tenant)

    @property
    def warms(self) -> bool:
        settings = self._settings
        known = bool(_llama_servers) or any(each.kind == "llama.cpp" for each in settings.endpoints.values())
        return known and settings.mode == "on" and settings.warm_prefixes and settings.reuse_prefixes

    def warm(self, request: Request, scope: Scope) -> Future[Served | None] | None:
        settings, form, body = self._settings, format_of(request.url), _parsed(request)
        if self.warms and form:
            with suppress(StepwiseError):  # the call itself will be refused
                target = self._target(request, form, body, scope)
                if target and target.endpoint.kind == "llama.cpp":
                    body = _outgoing(target, form, body) if target.name else body
                    return submit(Visit(settings, target, body, scope, request.timeout_s).warm())
        return None

    def _known(self, url: str) -> Endpoint | None:
        if endpoint := targets.declared(self._settings, url):
            return endpoint
        if _llama_servers and urlsplit(url).netloc in _llama_servers:
            return _FOUND
        return next((endpoint for host, endpoint in targets.PROVIDERS.items() if url.startswith(host)), None)

    def _target(self, request: Request, form: Format | None, body: Json, scope: Scope) -> Target | None:
        if self._routing and form and isinstance(model := body.get("model"), str):
            for name in targets.candidates(self._settings, model, scope):
                return targets.routed(name, self._settings.endpoints[name], request, form)
        if scope.local_only:
            targets.check_local(self._settings, request.url)
        endpoint = self._known(request.url)
        return Target(endpoint, form, request.url, request.headers) if endpoint and form and body else None

    async def _route(
        self, target: Target, form: Format, body: Json, request: Request, line: Line
    ) -> Response:
        endpoint, name = target.endpoint, target.name
        line.served.endpoint, line.served.model = (
            name,
            endpoint.model or (endpoint.path.name if endpoint.path else None),
        )
        writer = WRITERS[form](body, line.served.model or body["model"])
        try:
            outgoing = _outgoing(target, form, body)
            await self._check_tools(target, outgoing, request, line)
            if endpoint.kind == IN_PROCESS:
                keep_bytes = self._settings.reuse_prefixes * self._settings.prefix_max_mb * 1e6
                response = await shared(InProcess, endpoint, keep_bytes).answer(outgoing, writer, line)
        except Untranslatable as error:
            reason = f"Endpoint {name!r} cannot take {error}."
            fix = f"Leave it out of the call, or route {body['model']!r} to another endpoint."
            line.decide("route.refused", False, reason, fix)
            return refusal(400, f"{reason} {fix}")
        line.decide(
            "route.chosen", True, f"A route sent this call for {body['model']!r} to endpoint {name!r}."
        )
        if endpoint.kind == IN_PROCESS:
            return response
        response = await exchange(self._settings, target, outgoing, request, line)
        if response.status != 200 or target.form == form:
            return response
        return await translate_response(response, target.form, writer)

    async def _check_tools(self, target: Target, body: Json, request: Request, line: Line) -> None:
        """llama-server drops tools without a word if the model's template has no place for them."""
        if target.endpoint.kind == "llama.cpp" and body.get("tools") and body.get("tool_choice") != "none":
            api = Visit(self._settings, target, body, line.scope, request.timeout_s).api()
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
        return translate_request(body, form, target.form) | {"model": target.endpoint.model or body["model"]}
    except MALFORMED as error:
        raise Untranslatable(f"a request that is not well formed ({type(error).__name__})") from error
