"""Finds a request's endpoint in the settings, and builds the URL and headers for it."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Literal

from stepwise.calls.http_request import HttpRequest
from stepwise.gateway import restrictions
from stepwise.gateway.model_rules import rules_for
from stepwise.gateway.urls import PATHS, Format, format_of
from stepwise.runtime.errors import StepwiseError
from stepwise.runtime.secrets import CREDENTIAL_HEADERS
from stepwise.runtime.urls import host_of
from stepwise.settings.options import Settings
from stepwise.settings.routes import HTTP_KINDS, Endpoint, Route
from stepwise.settings.scopes import Scope

ANTHROPIC_VERSION = "2023-06-01"  # for translated requests: later versions take no temperature for any model
OPENAI = "https://api.openai.com/"
PROVIDERS: dict[str, Literal["openai", "anthropic"]] = {
    OPENAI: "openai",
    "https://api.anthropic.com/": "anthropic",
}
_OF_THE_KEY = (*CREDENTIAL_HEADERS, "openai-organization", "openai-project")
# A provider's cache entry is read only by a request that agrees in these.
ACCOUNT_HEADERS = (*_OF_THE_KEY, "anthropic-workspace-id", "anthropic-user-profile-id", "anthropic-beta")
UNKNOWN_ENDPOINT = Endpoint.model_construct(kind="openai", cache_marks=False)
_CACHING_MODEL = re.compile(r"gpt-\d|\bo\d|claude")
_CACHING_HOST = re.compile(r"\.(openai|azure)\.com$")
_OF_THE_CLIENT = ("host", "accept-encoding")

llama_hosts: set[str | None] = set()  # those that said so in a reply


@dataclass(frozen=True, slots=True)
class Target:
    """One place to send a request: the endpoint, with the format, URL and headers to use there."""

    endpoint: Endpoint
    form: Format
    url: str = field(repr=False)
    headers: Mapping[str, str] = field(repr=False)
    name: str | None = None  # set when a route chose it

    @property
    def takes_marks(self) -> bool:
        if self.endpoint.cache_marks is not None:
            return self.endpoint.cache_marks
        return self.endpoint.kind == "anthropic" or self.url.startswith(OPENAI)

    @property
    def may_cache(self) -> bool:
        """Whether it may bill less for a prefix that it has cached."""
        return self.takes_marks or not (self.endpoint.is_local or self.endpoint.kind == "llama.cpp")


def credentials(headers: Mapping[str, str]) -> list[str | None]:
    """The values of the credential headers, for a key that keeps accounts apart."""
    values = [headers.get(name) for name in CREDENTIAL_HEADERS]
    return values if any(values[3:]) else values[:3]  # keys that are already on disk were made from the first three


def may_reach_a_provider(url: str, model: str) -> bool:
    """Whether a model call to a host that nothing describes looks like one for Anthropic or OpenAI."""
    return format_of(url) == "messages" or bool(
        _CACHING_MODEL.search(model) or _CACHING_HOST.search(host_of(url) or "")
    )


def note_server(url: str, server: str | None) -> None:
    """Remember whether a host is a llama-server, from the `Server` header of its reply."""
    if server == "llama.cpp":
        llama_hosts.add(host_of(url))
    elif llama_hosts:
        llama_hosts.discard(host_of(url))


def declared(settings: Settings, url: str, model: str | None = None) -> str | None:
    """The name of the endpoint that describes a URL. Among several at one address, format and model decide."""

    serving = [name for name, each in settings.endpoints.items() if _serves(each, url)] if settings.endpoints else ()
    if len(serving) < 2:
        return serving[0] if serving else None

    def fit(name: str) -> tuple[int, bool, bool]:
        each = settings.endpoints[name]
        return len(_root(each)), (each.kind == "anthropic") == (format_of(url) == "messages"), each.model == model

    return max(serving, key=fit)


def known(settings: Settings, url: str) -> Endpoint | None:
    """The endpoint at a URL: a declared one, a llama-server that has been seen, or a provider. None if unknown."""
    if settings.endpoints and (name := declared(settings, url)):
        return settings.endpoints[name]
    if llama_hosts and host_of(url) in llama_hosts:
        return _undeclared("llama.cpp")
    kind = PROVIDERS.get(url[: url.find("/", len("https://")) + 1])
    return _undeclared(kind) if kind else None


@cache
def _undeclared(kind: Literal["llama.cpp", "openai", "anthropic"]) -> Endpoint:
    return Endpoint.model_construct(kind=kind)


def _root(endpoint: Endpoint) -> str:
    return endpoint.url.removesuffix("/v1")


def _serves(endpoint: Endpoint, url: str) -> bool:
    return bool(endpoint.url) and url.startswith(_root(endpoint) + "/")


def is_warmed(endpoint: Endpoint) -> bool:
    """Warming sends text before the run is sure to, so only a llama-server that is declared local gets it."""
    return endpoint.kind == "llama.cpp" and endpoint.local


def route_for(settings: Settings, model: str, scope: Scope) -> Route | None:
    routes = settings.routes if settings.mode == "on" else ()
    return next((route for route in routes if route.shadow is None and route.covers(model, scope)), None)


def shadow_for(settings: Settings, model: str, scope: Scope) -> Route | None:
    """The first shadow route that covers a call, if the scope allows any of its endpoints."""
    route = next((each for each in settings.routes if each.shadow is not None and each.covers(model, scope)), None)
    listed = route.listed(scope.latency) if route else ()
    return route if any(may_route(settings.endpoints[name], model, scope) for name in listed) else None


def candidates(settings: Settings, model: str, scope: Scope) -> list[str]:
    """The endpoints that the first matching route allows for this call, in order of preference."""
    listed = route.listed(scope.latency) if (route := route_for(settings, model, scope)) else ()
    return [name for name in listed if may_route(settings.endpoints[name], model, scope)]


def may_route(endpoint: Endpoint, model: str, scope: Scope) -> bool:
    return restrictions.within(endpoint, endpoint.model or model, scope)


def routed(name: str, endpoint: Endpoint, request: HttpRequest, form: Format, model: str) -> Target:
    """The target for an endpoint. The caller's headers go only to the server that they were meant for."""
    if endpoint.kind not in HTTP_KINDS:
        return Target(endpoint, "chat", "", headers_for(name, endpoint), name)
    same_server = _serves(endpoint, request.url)
    theirs: Format = "messages" if endpoint.kind == "anthropic" else "chat"
    if form == "responses" and endpoint.kind == "openai" and (same_server or endpoint.url.startswith(OPENAI)):
        theirs = form
    elif _needs_responses(endpoint, request, form, model):
        theirs = "responses"
    headers = {}
    if same_server:
        replaced = _OF_THE_CLIENT + (_OF_THE_KEY if endpoint.api_key_env else ())
        headers = {key: value for key, value in request.headers.items() if key not in replaced}
    if form == theirs == "messages":  # they say how the body is meant, and what shape of answer is expected
        headers |= {
            key: request.headers[key] for key in ("anthropic-beta", "anthropic-version") if key in request.headers
        }
    return Target(
        endpoint,
        theirs,
        with_version(endpoint, base_url(endpoint) + PATHS[theirs]),
        headers_for(name, endpoint) | headers,
        name,
    )


def _needs_responses(endpoint: Endpoint, request: HttpRequest, form: Format, model: str) -> bool:
    """Whether OpenAI takes this call only as a Responses request. A gateway's `vendor/model` translates for itself."""
    wanted = endpoint.model or model
    if endpoint.kind != "openai" or endpoint.api_version or "/" in wanted or (form == "chat" and wanted == model):
        return False
    needs = rules_for(wanted).needs_responses
    return needs == "always" or (needs == "for tools" and b'"tools"' in request.body)


def with_version(endpoint: Endpoint, url: str) -> str:
    """The URL with the `api-version` that an Azure endpoint needs."""
    return f"{url}?api-version={endpoint.api_version}" if endpoint.api_version else url


def base_url(endpoint: Endpoint) -> str:
    """The URL to which a format's path is added, whether or not the setting ends in /v1."""
    root = _root(endpoint)
    return {"anthropic": root, "llama.cpp": f"{root}/v1"}.get(endpoint.kind, endpoint.url)


def key_of(name: str, endpoint: Endpoint) -> str:
    """A name for an endpoint that all processes agree on. A llama-server's models all share one."""
    where = base_url(endpoint) if endpoint.url else endpoint.path or name
    return hashlib.sha256(f"{where} {'' if endpoint.kind == 'llama.cpp' else endpoint.model}".encode()).hexdigest()[:32]


def health_url(endpoint: Endpoint) -> str | None:
    root = _root(endpoint)
    urls = {
        "llama.cpp": f"{root}/props",
        "anthropic": f"{root}/v1/models",
        "openai": with_version(endpoint, f"{endpoint.url}/models"),
    }
    return urls.get(endpoint.kind)


def headers_for(name: str, endpoint: Endpoint) -> dict[str, str]:
    """The endpoint's own headers, with its key. Raises if the key's variable is not usable."""
    headers = {"anthropic-version": ANTHROPIC_VERSION} if endpoint.kind == "anthropic" else {}
    if variable := endpoint.api_key_env:
        key = os.environ.get(variable, "").strip()
        if not re.fullmatch(r"[!-~]+", key):  # a client's own complaint about a header would quote it
            problem = "does not hold a valid key" if key else "is not set"
            raise StepwiseError(f"The variable in endpoints.{name}.api_key_env {problem}. Set {variable} to the key.")
        if endpoint.kind == "anthropic":
            headers["x-api-key"] = key
        elif endpoint.api_version:
            headers["api-key"] = key
        else:
            headers["authorization"] = f"Bearer {key}"
    return headers
