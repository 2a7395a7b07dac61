"""The layers that choose a call's endpoint, queue for it, and check the version that answers."""

from __future__ import annotations

import random

from stepwise.calls.transport import HttpResponse
from stepwise.gateway import targets
from stepwise.gateway.layer import Layer, load
from stepwise.gateway.loop import on_loop
from stepwise.gateway.request import ModelRequest
from stepwise.gateway.urls import format_of
from stepwise.settings.options import Settings
from stepwise.settings.scopes import Scope

_dice = random.SystemRandom()  # the module's own sequence belongs to the app


class RoutingLayer(Layer):
    """Answers a call that a route covers from one of that route's endpoints, on the gateway loop."""

    @staticmethod
    def applies(settings: Settings, url: str, scope: Scope) -> bool:
        return bool(settings.routes and settings.mode == "on" and format_of(url))

    async def send(self, call: ModelRequest) -> HttpResponse:
        if call.named_model is None or not targets.candidates(call.settings, call.model, call.scope):
            return await self.inner.send(call)
        await load("routing.failover", call)
        from stepwise.gateway.routing.failover import send_routed

        return await on_loop(send_routed(call), call.caller)


class ShadowLayer(Layer):
    """Has a sample of calls copied to a shadow route. A copy costs money, so a run under `max_cost` makes none."""

    @staticmethod
    def applies(settings: Settings, url: str, scope: Scope) -> bool:
        wanted = settings.routes and any(route.shadow for route in settings.routes) and settings.store_traces
        return bool(wanted and settings.mode == "on" and scope.max_cost is None and format_of(url))

    async def send(self, call: ModelRequest) -> HttpResponse:
        route = call.named_model is not None and targets.shadow_for(call.settings, call.model, call.scope)
        if not route or _dice.random() >= (route.shadow or 0) or call.acts:
            return await self.inner.send(call)
        await load("routing.shadow", call)
        from stepwise.gateway.routing.shadow import send_shadowed

        return await send_shadowed(call, route, self.inner)


class PinLayer(Layer):
    """Refuses an unrouted call's answer if it is not from the model version that its run or thread is pinned to."""

    @staticmethod
    def applies(settings: Settings, url: str, scope: Scope) -> bool:
        return bool(scope.pin and format_of(url))

    async def send(self, call: ModelRequest) -> HttpResponse:
        await load("routing.direct", call)
        from stepwise.gateway.routing.direct import pinned

        return await (pinned(call, self.inner) if call.body else self.inner.send(call))


class AdmissionLayer(Layer):
    """Queues an unrouted call for a slot, if its code sends it to an endpoint that the settings describe."""

    @staticmethod
    def applies(settings: Settings, url: str, scope: Scope) -> bool:
        return bool(settings.endpoints and settings.mode == "on" and format_of(url) and targets.declared(settings, url))

    async def send(self, call: ModelRequest) -> HttpResponse:
        await load("routing.direct", call)
        from stepwise.gateway.routing.direct import admitted

        name = targets.declared(call.settings, call.http.url, call.model)
        return await (admitted(call, name, self.inner) if name and call.body else self.inner.send(call))
