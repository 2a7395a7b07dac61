"""Who receives a request, and as whom it is sent. Nothing goes early to a new destination (safety rule 2)."""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from stepwise.calls.keys import key_of, quick_digest

_TRACE_HEADER = re.compile(
    r"traceparent|tracestate|b3|x-b3-\w+|uber-trace-id|sentry-trace|x-amzn-trace-id|x-cloud-trace-context"
    r"|x-datadog-(trace-id|parent-id|sampling-priority|origin|tags)"
)
# At these the model's name chooses only among the provider's own models. Any other host may be a gateway.
_PROVIDER_API = re.compile(
    r"api\.(openai\.com|anthropic\.com|groq\.com|deepseek\.com|x\.ai|mistral\.ai)"
    r"|\w+\.api\.openai\.com|generativelanguage\.googleapis\.com|[\w-]+\.openai\.azure\.com"
    r"|bedrock-runtime\.[\w-]+\.amazonaws\.com"
)
# Gateways take credentials and routing in headers of any name, so every header counts but for these.
_INERT_HEADER = re.compile(
    r"accept.*|content-.*|connection|user-agent|host|transfer-encoding|(anthropic|openai)-(beta|version)"
    r"|baggage|x-(client-)?request-id|x-stainless-.*|idempotency-key|x-title|http-referer"
)
# Set by load balancers and bot filters. They say nothing of who is asking.
_INERT_COOKIE = re.compile(r"__cf_bm|_cfuvid|AWSALB\w*|ARRAffinity\w*|GCLB|WMF-.*|GeoIP|NetworkProbeLimit")
SECRET_NAME = re.compile(r"key(?!word)|token(?!s)|secret|auth(?!or\b|ors)|passw|\bsig|cookie|session", re.IGNORECASE)


class Destination(NamedTuple):
    host: str | None
    sender: bytes  # a digest of the credentials, cookies and proxy
    model: str | None = None
    endpoints: tuple[str, ...] = ()  # of the route that takes the call, in place of its host

    @classmethod
    def of(cls, host: str | None, *sender: Any, model: str | None = None) -> Destination:
        """Raises `Unkeyable` if `sender` holds code, which could send as anyone."""
        key = quick_digest(sender)
        return cls(host, key if type(key) is bytes else key_of(sender), model)

    def without_model_at_a_provider(self) -> Destination:
        """A routed call keeps its model, since its endpoints may be gateways."""
        direct = self.model and not self.endpoints and _PROVIDER_API.fullmatch(self.host or "")
        return self._replace(model=None) if direct else self


def routed(destinations: Iterable[Destination], endpoints: tuple[str, ...]) -> tuple[Destination, ...]:
    """Where a model call really goes, if a route sends it to these endpoints."""
    return tuple(each._replace(endpoints=endpoints) for each in destinations)


def identifying(headers: Iterable[tuple[Any, Any]]) -> list[tuple[str, str]]:
    """The headers that may say who is asking, or where a gateway is to send the request."""
    found = []
    for name, value in headers:
        name = _identifying_name(name)
        if name == "cookie":
            found += [(name, cookie) for cookie in text(value).split("; ") if is_personal(cookie.partition("=")[0])]
        elif name is not None:
            found.append((name, text(value)))
    return sorted(found)


@lru_cache(maxsize=512)
def is_trace_header(header: Any) -> bool:
    """Whether it holds a tracer's ids, which are new for each request and change no answer. `baggage` may."""
    return bool(_TRACE_HEADER.fullmatch(text(header).lower()))


@lru_cache(maxsize=512)
def _identifying_name(header: Any) -> str | None:
    name = text(header).lower()
    return None if _INERT_HEADER.fullmatch(name) or is_trace_header(name) else name


def is_personal(cookie: str) -> bool:
    return not _INERT_COOKIE.fullmatch(cookie)


def text(value: Any) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)
