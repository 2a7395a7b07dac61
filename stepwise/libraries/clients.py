"""Clients: which are stateless and hold no hook of the user's, what identifies one, and building one in the scout."""

from __future__ import annotations

import os
import re
import types
from collections.abc import Hashable, Iterable
from functools import lru_cache
from itertools import chain, compress, repeat
from operator import is_not
from typing import Any
from weakref import WeakKeyDictionary

from pydantic import BaseModel, SecretStr

from stepwise.calls.context import CallContext
from stepwise.calls.destinations import Destination, identifying, is_personal
from stepwise.calls.gateway import Gateway
from stepwise.calls.keys import REDUCERS, Unkeyable, digest_of, is_flat, key_of, key_or_none, quick_digest
from stepwise.runtime.errors import StepwiseError
from stepwise.runtime.urls import KEEP_WARM_S, host_of
from stepwise.scout import rules
from stepwise.scout.concrete import Walk, attributes_of
from stepwise.scout.evaluator import Evaluator
from stepwise.scout.kinds import SCALARS, by_class, name_of
from stepwise.scout.source import is_framework
from stepwise.scout.stubs import stubbed
from stepwise.scout.values import Awaitable, NotUnderstood, Pending, Unknown
from stepwise.settings.scopes import Scope

MAX_BUILT = 256
MAX_SENDERS = 1024
# A subclass may override these, since they run before the tap.
_ABOVE_THE_TAP = {
    "invoke",
    "ainvoke",
    "stream",
    "astream",
    "batch",
    "abatch",
    "bind_tools",
    "with_structured_output",
}
_NOT_SENT = {
    "callbacks",
    "callback_manager",
    "tags",
    "metadata",
    "name",
    "verbose",
    "cache",
    "rate_limiter",
    "profile",
    "custom_get_token_ids",
}
# The fields of a LangChain class that say where it connects, and as whom.
_CONNECTS = re.compile(
    r"client|url|base$|endpoint|proxy|headers|key$|key_id|_token$|credential|region|project|location|organization"
    r"|deployment|query$"
)
_SENDING_METHODS = frozenset({"_generate", "_agenerate", "_stream", "_astream", "_get_request_payload"})
_ROOT_CLIENTS = ("root_client", "root_async_client")
_CREDENTIALS = (
    "api_key", "auth_token", "organization", "project", "_api_key_provider", "_azure_ad_token",
    "_azure_ad_token_provider", "credentials",
)  # fmt: skip
_USUAL_HEADERS = (b"accept", b"accept-encoding", b"connection")
_senders: dict[bytes, bytes] = {}  # by the digest of an SDK client and its cookies
_built: dict[Hashable, tuple[Any, ...]] = {}
_sdk_digests: WeakKeyDictionary[Any, tuple[list[Any], bytes]] = WeakKeyDictionary()  # each with its `_snapshot`


@by_class
def listed_as(cls: type, names: tuple[str, ...]) -> str | None:
    """The listed class that `cls` is, or extends without changing how it works."""
    for index, base in enumerate(cls.__mro__):
        if (name := f"{base.__module__.partition('.')[0]}.{base.__name__}") in names:
            changed = (
                member
                for child in cls.__mro__[:index]
                for member, value in vars(child).items()
                if isinstance(value, types.FunctionType | property) and hasattr(base, member)
            )
            harmless = _ABOVE_THE_TAP | {"__init__", "model_post_init", "__repr__", "__str__"}
            return name if harmless.issuperset(changed) else None
    return None


def settings_of(model: Any) -> Any:
    """All of a pydantic client that can change what it sends. Raises `Unkeyable` if it holds a hook."""
    fields = vars(model)
    if not _SENDING_METHODS.isdisjoint(fields):
        raise Unkeyable("a method that was replaced")
    sent = _sent_fields(type(model))
    given = compress(fields.items(), map(is_not, fields.values(), repeat(None)))  # most are None
    kept = {name: value for name, value in given if name in sent}
    for name in ("client", "async_client"):  # ChatOpenAI's are parts of its root clients
        if name in kept and getattr(kept[name], "_client", None) is kept.get(f"root_{name}", kept):
            del kept[name]
    return name_of(type(model)), kept


@by_class
def _sent_fields(cls: Any) -> frozenset[str]:
    return frozenset(cls.model_fields.keys() - _NOT_SENT)


class ClientDigests(dict[int, bytes]):
    """The digests of the SDK clients of one call, by their ids. Its key and its destination both need them."""

    def of(self, client: Any) -> bytes:
        """Raises `Unkeyable` if the client holds a hook."""
        if id(client) not in self:
            self[id(client)] = _sdk_digest(client) if hasattr(client, "_custom_headers") else key_of(client)
        return self[id(client)]

    def settings_of(self, model: Any) -> Any:
        """For a key that stays in this process."""
        name, settings = settings_of(model)
        settings |= {field: value.get_secret_value() for field, value in settings.items() if type(value) is SecretStr}
        roots = {root: self.of(settings[root]) for root in _ROOT_CLIENTS if root in settings}
        return quick_digest((name, settings | roots))


def _sdk_digest(client: Any) -> bytes:
    """Each call needs it, so it is kept for as long as the client looks the same."""
    snapshot = _snapshot(client)
    if snapshot and (kept := _sdk_digests.get(client)) and kept[0] == snapshot:
        return kept[1]
    url, credentials, headers, query, http = _sdk_client(client)
    given = credentials if is_flat(credentials) and not query else key_of(credentials, query)
    digest = digest_of((name_of(type(client)), url, given, sorted(headers.items()), _http_client(http)))
    if snapshot and snapshot == _snapshot(client):  # else another thread has just changed it
        _sdk_digests[client] = snapshot, digest
    return digest


def _snapshot(client: Any) -> list[Any] | None:
    """All that a usual SDK client's digest is made from. None if it holds cookies, a query or code."""
    http, credentials = client._client, [*map(getattr, repeat(client), _CREDENTIALS, repeat(None))]
    if client._custom_query or http._cookies.jar._cookies or any(http._event_hooks.values()):
        return None
    if "send" in vars(http) or not is_flat(credentials):
        return None
    connection = http._transport, http._auth, http._params, http._mounts.copy(), http._headers._list.copy()
    return [client.base_url, credentials, dict(client._custom_headers), type(http), connection]


def _check_no_hook(part: Any) -> None:
    if not _is_the_librarys(type(part).__name__, getattr(part, "__module__", "builtins")):
        raise Unkeyable("an HTTP client with a hook or a transport of its own")


@lru_cache(maxsize=256)
def _is_the_librarys(name: str, module: str) -> bool:
    in_process = name.startswith(("Mock", "ASGI", "WSGI", "FunctionAuth"))
    return is_framework(module) and not (in_process or module.startswith("unittest"))


def check_no_hooks(client: Any) -> None:
    """Raises `Unkeyable` if code of the app's takes part in what an httpx client sends."""
    hooks = chain.from_iterable(client._event_hooks.values())
    for part in (client, client._transport, client._auth, *client._mounts.values(), *hooks):
        if part is not None:
            _check_no_hook(part)
    if "send" in vars(client):
        raise Unkeyable("an HTTP client whose send method was replaced")


def _http_client(client: Any) -> Any:
    check_no_hooks(client)
    headers = [(name, value) for name, lowered, value in client._headers._list if lowered not in _USUAL_HEADERS]
    # The server may change its own cookies with every reply, so only those that the app set are part of a key.
    cookies = [(each.name, each.value) for each in _cookies(client) if not each.domain_specified and not each.domain]
    mounts = [(pattern.pattern, proxy_of(mount)) for pattern, mount in client._mounts.items()]
    own = filter(None, (cookies, mounts, proxy_of(client._transport)))
    return headers, str(client._params) if client._params else "", getattr(client._auth, "_auth_header", None), *own


def _cookies(http: Any) -> Any:
    jar = http._cookies.jar
    return jar if jar._cookies else ()


def proxy_of(transport: Any) -> Any:
    """The proxy or the socket that an httpx transport goes through, with any credentials for it."""
    pool = getattr(transport, "_pool", None)
    url, uds = getattr(pool, "_proxy_url", None), getattr(pool, "_uds", None)
    return (url or uds) and repr((url, uds, getattr(pool, "_proxy_headers", None), getattr(pool, "_proxy_auth", None)))


def _sender(client: Any, digests: ClientDigests) -> bytes:
    """As whom, and by which way, an SDK's client sends. Clients that differ in nothing else are one sender."""
    if not hasattr(client, "_custom_headers"):
        return key_of(client)
    jar = _cookies(client._client)
    cookies = sorted([(each.name, each.value) for each in jar if is_personal(each.name)]) if jar else []
    exact = digest_of((digests.of(client), cookies)) if cookies else digests.of(client)
    if (sender := _senders.get(exact)) is None:
        url, credentials, headers, query, http = _sdk_client(client)
        named = identifying([*headers.items(), *http._headers.raw])
        sender = key_of(url, credentials, named, query, cookies, _http_client(http)[1:])
        if _sdk_digest(client) == digests.of(client):  # else another thread has just changed it
            if len(_senders) >= MAX_SENDERS:
                _senders.clear()
            _senders[exact] = sender
    return sender


def _sdk_client(client: Any) -> Any:
    if not is_framework(type(client).__module__):
        raise Unkeyable("a subclass of an SDK's client")
    credentials = [*map(getattr, repeat(client), _CREDENTIALS, repeat(None))]
    if not is_flat(credentials):
        credentials = [value for value in credentials if ".resources." not in type(value).__module__]
    headers = {name: value for name, value in client._custom_headers.items() if isinstance(value, str)}
    return str(client.base_url), credentials, headers, dict(client._custom_query), client._client


def _boto_client(client: Any) -> Any:
    credentials = getattr(client._request_signer, "_credentials", None)
    return (
        client.meta.endpoint_url,
        client.meta.region_name,
        vars(credentials).get("access_key") if credentials else None,
    )


def _genai_client(client: Any) -> Any:
    inner = client._api_client
    return inner.api_key, inner.project, inner.location, inner._http_options.base_url


for _http in ("httpx", "httpx2"):
    REDUCERS |= {
        f"{_http}.Client": _http_client,
        f"{_http}.AsyncClient": _http_client,
        f"{_http}.Timeout": repr,
    }
for _sdk in ("openai", "anthropic", "groq"):
    REDUCERS[f"{_sdk}._base_client.BaseClient"] = _sdk_client
    REDUCERS |= {f"{_sdk}._resource.{kind}APIResource": lambda part: part._client for kind in ("Sync", "Async")}
    REDUCERS |= {f"{_sdk}.{name}": lambda value: None for name in ("NotGiven", "Omit")} | {f"{_sdk}.Timeout": repr}
REDUCERS["botocore.client.BaseClient"] = _boto_client
REDUCERS["botocore.config.Config"] = lambda config: repr(config._user_provided_options)
REDUCERS["google.genai.client.Client"] = _genai_client


def destinations_of(
    client: Any, host: str | None, model: str, options: Any = None, digests: ClientDigests | None = None
) -> tuple[Destination] | None:
    """Where a LangChain model or an SDK's client sends a call with these options. None if it holds a hook."""
    fields = vars(client)
    if not issubclass(type(client), BaseModel):
        parts = [client]
    elif roots := [fields[name] for name in _ROOT_CLIENTS if fields.get(name)]:
        parts = roots
    else:
        parts = [{name: value for name, value in fields.items() if value is not None and _CONNECTS.search(name)}]
    options = options or {}
    headers, query = options.get("extra_headers") or {}, options.get("extra_query") or {}
    try:
        senders = sorted({_sender(part, ClientDigests() if digests is None else digests) for part in parts})
        extra = key_of(identifying(headers.items()), query) if headers or query else None
        return (Destination(host, digest_of((senders, extra)), model),)
    except (Unkeyable, AttributeError):
        return None


def changed(r: Evaluator, *clients: Any, depth: int = 5) -> bool:
    """Whether code that the real run has not reached stores into a client, as in `client.api_key = ...`.

    An early call goes through the real client, which would still hold the old value.
    """
    stored = r.heap.overlay.keys() - r.heap.born.keys()
    parts: Iterable[Any] = clients
    seen: set[int] = set()
    for level in range(depth if stored else 0):
        objects = (part for part in parts if type(part) not in SCALARS and not (level and callable(part)))
        found = (part if type(part) in (dict, list) else attributes_of(part) for part in objects)
        holders = {id(holder): holder for holder in found if holder is not None and id(holder) not in seen}
        if not stored.isdisjoint(holders):
            return True
        seen.update(holders)
        parts = chain.from_iterable([h.values() if type(h) is dict else h for h in holders.values()])
    return False


def endpoint_of(model: Any) -> str | None:
    fields = vars(model)
    client = fields.get("root_client") or getattr(fields.get("client"), "_client", None)
    url = (
        getattr(client, "base_url", None)
        or getattr(getattr(fields.get("client"), "meta", None), "endpoint_url", None)
        or next(
            filter(None, map(fields.get, ("anthropic_api_url", "base_url", "groq_api_base", "endpoint"))),
            None,
        )
    )
    return host_of(str(url)) if url else None


def on_httpx(client: Any) -> bool:
    """Whether all that an OpenAI or Anthropic client sends passes the tap on httpx, where routes act."""
    if hasattr(type(client), "model_fields"):  # LangChain's class, which holds a sync and an async one
        names = (
            ("_client", "_async_client")
            if "anthropic_api_url" in vars(client)
            else ("root_client", "root_async_client")
        )
        return all(on_httpx(getattr(client, name, None)) for name in names)
    http = getattr(client, "_client", None)
    transports = [getattr(http, "_transport", None), *filter(None, getattr(http, "_mounts", {}).values())]
    return all(re.fullmatch(r"httpx2?\..*HTTPTransport", name_of(type(each))) for each in transports)


def keep_warm(connection: Any) -> None:
    """Keep a provider's connection through a slow step, unless its client chose a time of its own."""
    if connection._keepalive_expiry == 5.0 and connection._origin.scheme == b"https":
        connection._keepalive_expiry = KEEP_WARM_S


def allowed(gateway: Gateway, scope: Scope, host: str | None, name: str, client: Any = None) -> bool:
    """`client` is given for a model call, which a route may send elsewhere."""
    if not scope.confined or (client and gateway.reroutes(name, scope) and on_httpx(client)):
        return True
    return gateway.allows(host, scope, name if client else None)


def check_allowed(here: CallContext, host: str | None, name: str, client: Any = None) -> None:
    scope = here.step.scope_now()
    if scope.confined and not allowed(here.step.gateway, scope, host, name, client):
        raise StepwiseError(scope.refusal(f"{name} would go to {host or 'its provider'}"))


def build(r: Evaluator, make: Any, args: list[Any], kwargs: dict[str, Any], kind: type | None = None) -> Any:
    """Really build a client or bind a model, once: that can take 60 ms, and a step is evaluated many times."""
    args, kwargs = [stubbed(r, value) for value in args], {k: stubbed(r, v) for k, v in kwargs.items()}
    try:
        walk = Walk(r.heap, carry=True)
        real_args, real_kwargs = walk.whole((tuple(args), kwargs))
    except Pending as pending:
        return Unknown(kind, pending.needs, plain=False)
    values = (*real_args, *real_kwargs.values())
    if any(type(value) is types.FunctionType for value in values) and isinstance(make, type):
        raise NotUnderstood(f"a {make.__name__} that is given a function")
    if r.tape:
        r.tape.built_from(values)
    # An async client's connections belong to one event loop.
    surroundings = id(r.context.loop), hash(tuple(os.environ._data.items()))  # type: ignore[attr-defined]
    key = id(make), tuple(real_kwargs), _identify(values), surroundings
    if (found := _built.get(key)) is None:
        if len(_built) >= MAX_BUILT:
            _built.clear()
        with r.once():
            made = r.attempt(make, *map(_own, real_args), **{name: _own(value) for name, value in real_kwargs.items()})
        found = _built[key] = made, make, values, r.context.loop
    return found[0]


def _own(value: Any) -> Any:
    return value.copy() if type(value) in (dict, list) else value


def _identify(value: Any) -> Hashable:
    """An argument's part of a key in `_built`, which keeps the arguments alive."""
    cls = type(value)
    if cls is str:
        return value  # type: ignore[no-any-return]
    if cls in (list, tuple):
        return "each", *map(_identify, value)
    if _is_runnable_model(cls):  # a model or a tool, which may change
        return id(value), *[id(field) for name, field in vars(value).items() if name[0] != "_"]
    if isinstance(value, type | types.FunctionType):  # its name and docstring describe it to the model
        return id(value), value.__name__, str(value.__doc__)
    return key_or_none(value) or id(value)


@by_class
def _is_runnable_model(cls: type) -> bool:
    return hasattr(cls, "model_fields") and hasattr(cls, "invoke")


def builds(*names: str) -> None:
    rules.add(
        lambda r, make, args, kwargs: build(r, make, args, kwargs, make if isinstance(make, type) else None),
        *names,
    )


def opens_and_closes(*classes: str) -> None:
    """Entering or closing one of these clients does nothing that matters. The scout keeps its own open."""
    for cls in classes:
        rules.knows(f"{cls}.__enter__")(lambda r, client: client)
        rules.knows(f"{cls}.__aenter__")(lambda r, client: Awaitable(lambda: client))
        rules.knows(f"{cls}.__exit__")(lambda r, *args: None)
        rules.knows(f"{cls}.__aexit__")(lambda r, *args: Awaitable(lambda: None))
        rules.knows(f"{cls}.close", f"{cls}.aclose")(lambda r, client: Unknown())
