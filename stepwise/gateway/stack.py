"""The gateway that a run is given: a stack of layers, of which each request gets only those that apply to it.

If none applies, the request never enters the gateway. A layer imports the code behind it when it is first used.
"""

from __future__ import annotations

import importlib
import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace

from stepwise import plugins
from stepwise.calls.gateway import ReadCache
from stepwise.calls.http_request import HttpRequest
from stepwise.calls.transport import HttpResponse, RequestContext, Transport
from stepwise.gateway import restrictions, targets
from stepwise.gateway.layer import Layer, ModelTransport, load_now
from stepwise.gateway.pools import eligibility
from stepwise.gateway.request import ModelRequest
from stepwise.gateway.singletons import shared
from stepwise.gateway.urls import feeds_a_model
from stepwise.runtime.errors import StepwiseError
from stepwise.settings.options import Settings
from stepwise.settings.scopes import Scope
from stepwise.trace.served import Served


def prepare(settings: Settings) -> None:
    """Check the endpoints' kinds, and import what these settings are sure to need so that no call waits for it."""
    for name, endpoint in settings.endpoints.items():
        if endpoint.kind not in (offered := shared(plugins.endpoint_kinds)):
            raise StepwiseError(
                f"Setting 'endpoints.{name}.kind': {endpoint.kind!r} is not one of {', '.join(offered)}. "
                "Correct it, or install the plugin that offers it."
            )
    if settings.redis_url:
        importlib.import_module("stepwise.gateway.admission.redis").library()
    if settings.mode == "on":
        load_now("prefixes.provider_cache.sending")
        load_now("prefixes.recent")
    if settings.endpoints:
        for module in ("routing.failover", "routing.direct", "prefixes.reuse"):
            load_now(module)
    if any(route.shadow for route in settings.routes):
        load_now("routing.shadow")
    if settings.cache_retrievals or settings.cache_embeddings:
        load_now("cache.reads")
    if settings.rules:
        load_now("rules.answering")


class ClientTransport:
    """The bottom of the stack: it sends the request through the caller's own HTTP client."""

    async def send(self, call: ModelRequest) -> HttpResponse:
        http, data, began = call.http, call.data, time.monotonic()
        response = await call.caller.send(http if data is http.body else replace(http, body=data))
        call.caller.served.headers_ms = (time.monotonic() - began) * 1000
        if response.status == 200:
            targets.note_server(http.url, response.headers.get("server"))
        return response


@dataclass(frozen=True, slots=True)
class LayerStack:
    """The layers that apply to one request."""

    settings: Settings
    top: ModelTransport

    async def send(self, request: HttpRequest, caller: RequestContext) -> HttpResponse:
        return await self.top.send(ModelRequest(self.settings, request, caller))


class LayeredGateway:
    """Implements `calls.gateway.Gateway`. `layers` lists the outermost first."""

    def __init__(self, settings: Settings, layers: Sequence[type[Layer]]) -> None:
        self._settings, self._layers = settings, layers
        self._last: tuple[tuple[object, ...], Transport | None] = (), None  # most calls go where the last went

    def transport_for(self, url: str, scope: Scope, model: str | None = None) -> Transport | None:
        asked, (last, transport) = (url, scope, model, *targets.llama_hosts), self._last
        if model is None or asked != last:
            self._last = asked, (transport := self._stack_for(url, scope))
        return transport

    def _stack_for(self, url: str, scope: Scope) -> Transport | None:
        if not feeds_a_model(url):
            return None
        top: ModelTransport | None = None
        for layer in reversed(self._layers):
            if layer.applies(self._settings, url, scope):
                top = layer(top or ClientTransport())
        return LayerStack(self._settings, top) if top else None

    def note_server(self, url: str, server: str | None) -> None:
        targets.note_server(url, server)

    def allows(self, host: str | None, scope: Scope, model: str | None = None) -> bool:
        return restrictions.allows(self._settings, host, scope, model)

    def reroutes(self, model: str, scope: Scope) -> tuple[str, ...]:
        return tuple(targets.candidates(self._settings, model, scope))

    def may_answer(self, model: str, scope: Scope) -> tuple[str, ...]:
        settings, listed = self._settings, self.reroutes(model, scope)
        rungs = route.rungs if listed and (route := targets.route_for(settings, model, scope)) else ()
        fallbacks = (rung.endpoint for rung in rungs if rung.endpoint)
        return *listed, *(name for name in fallbacks if targets.may_route(settings.endpoints[name], model, scope))

    def local_endpoint(self, host: str | None, model: str) -> str | None:
        return restrictions.local_endpoint(self._settings, host, model)

    def gathers(self, scope: Scope, kind: str, name: str, host: str | None) -> bool:
        return eligibility.gathers(self._settings, scope, kind, name, host)

    def delays(self, scope: Scope) -> bool:
        return eligibility.delays(self._settings, scope)

    @property
    def warms(self) -> bool:
        settings = self._settings
        known = any(map(targets.is_warmed, settings.endpoints.values()))
        return known and settings.mode == "on" and settings.warm_prefixes and settings.reuse_prefixes

    def warm(self, request: HttpRequest, scope: Scope) -> Future[Served | None] | None:
        if not self.warms:
            return None
        from stepwise.gateway.prefixes.warming import warm

        return warm(self._settings, request, scope)

    def read_cache(self, kind: str, scope: Scope) -> ReadCache | None:
        ttl = self._settings.cache_retrievals if kind == "retrieval" else self._settings.cache_embeddings
        if not ttl or self._settings.mode != "on":
            return None
        from stepwise.gateway.cache import reads

        return reads.TenantCache(reads.store(self._settings), kind, scope.tenant, ttl.seconds)
