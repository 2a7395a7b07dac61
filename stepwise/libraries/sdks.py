"""The `openai` and `anthropic` SDKs, called directly. Beneath a LangChain model they are part of its call."""

from __future__ import annotations

import copy
import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from stepwise.calls.context import CallContext, active
from stepwise.calls.destinations import Destination
from stepwise.calls.effects import acts
from stepwise.calls.keys import key_or_none
from stepwise.calls.spec import CallAdapter, CallSpec
from stepwise.libraries import chat_models, clients, patching
from stepwise.runtime.urls import host_of
from stepwise.scout import rules
from stepwise.scout.evaluator import Evaluator
from stepwise.scout.kinds import DATA_CLASSES, builds_plainly
from stepwise.scout.values import Awaitable, Needs, NotUnderstood, Pending, Unknown
from stepwise.trace import outline
from stepwise.trace.decisions import scout as reasons
from stepwise.trace.model import Span
from stepwise.trace.outline import CHARS_PER_TOKEN
from stepwise.trace.recorder import Recorder
from stepwise.trace.usage import record_usage

_RESOURCES = {
    "openai": {
        "chat.completions.completions": "Completions",
        "responses.responses": "Responses",
        "embeddings": "Embeddings",
    },
    "anthropic": {"messages.messages": "Messages", "beta.messages.messages": "Messages"},
}


def _install(module: str, name: str) -> None:
    for is_async in (False, True):
        for method in ("create", "parse"):
            cls = getattr(sys.modules[module], "Async" * is_async + name)
            patching.tap(cls, method, _describe, partial(_predict, is_async), is_async=is_async)
        if module.startswith("anthropic."):
            _tap_stream_helper(cls, is_async=is_async)


def _tap_stream_helper(cls: Any, *, is_async: bool) -> None:
    """Anthropic's `messages.stream()` goes round `create`. It returns a manager, which sends when it is entered."""
    original = cls.stream

    def stream(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        manager = original(self, *args, **kwargs)
        fields = getattr(manager, "__dict__", {})
        if active() and (name := next((name for name in fields if name.endswith("__api_request")), None)):
            fields[name] = _tapped_request(self, kwargs | {"stream": True}, fields[name], is_async=is_async)
        return manager

    patching.replace(cls, "stream", stream)


def _tapped_request(resource: Any, kwargs: dict[str, Any], request: Any, *, is_async: bool) -> Any:
    """What a stream's manager holds, a function or else a coroutine, made to pass a tap."""

    def describe(here: CallContext, method: Any, args: Any, given: Any) -> patching.Handling | None:
        return _describe(here, method, args, kwargs, keyable=False)

    def send(resource: Any) -> Any:
        return request()

    async def awaited(resource: Any) -> Any:
        return await request

    async def tapped() -> Any:
        try:
            return await patching.tapped(awaited, describe, None, None)(resource)
        finally:
            request.close()  # it was never awaited, if the call was refused

    return tapped() if is_async else partial(patching.tapped(send, describe, None, None), resource)


# The SDKs import a resource when it is first used, which takes up to a second. An app pays only for those that it uses.
TAPS = {
    f"{sdk}.resources.{module}": partial(_install, f"{sdk}.resources.{module}", name)
    for sdk, resources in _RESOURCES.items()
    for module, name in resources.items()
}


class _SdkCall(CallAdapter):
    """A call of a resource's `create` or `parse`, which asks a model and returns its whole reply."""

    def __init__(self, resource: Any, method: Any, kwargs: dict[str, Any], tenant: str | None) -> None:
        self.resource, self.method, self.kwargs, self.tenant = resource, method, kwargs, tenant
        self.name: str = model if type(model := kwargs.get("model")) is str else "model"
        self.host = host_of(str(resource._client.base_url))

    def spec(self, **known: Any) -> CallSpec:
        """`known` are the fields that depend on who is asking."""
        embeds = isinstance(self, _SdkEmbedding)
        return CallSpec(
            "embedding" if embeds else "model",
            self.name,
            self,
            host=self.host,
            provider=self.resource.__module__.partition(".")[0],
            client=self.resource._client,
            cached_as="embedding" if embeds else None,
            shared=embeds,
            **known,
        )

    def destinations(self) -> tuple[Destination] | None:
        return clients.destinations_of(self.resource._client, self.host, self.name, self.kwargs)

    def sender(self, spec: CallSpec) -> Callable[[], Any] | None:
        own = copy.deepcopy(self.kwargs)
        unchanged = _key(self.resource, self.method, own, self.tenant) == spec.key
        return partial(self.method, self.resource, **own) if unchanged else None

    def asked(self) -> tuple[Any, dict[str, Any]]:
        return self.kwargs, self.kwargs

    def measure(self, span: Span, answer: Any) -> None:
        record_usage(span, answer)
        if (raw := getattr(answer, "__dict__", {}).get("http_response")) is not None and hasattr(raw, "_content"):
            with suppress(ValueError):  # from `with_raw_response`, and read whole
                record_usage(span, raw.json())

    def annotate(self, span: Span, answer: Any, recorder: Recorder) -> None:
        recorder.outline(span, outline.requested(self.kwargs), outline.answered(answer))

    def content(self, answer: Any) -> dict[str, Any]:
        return outline.requested(self.kwargs).content(outline.answered(answer))


class _SdkStream(_SdkCall):
    """A call with `stream=True`. The open stream itself is the answer, and goes to one caller."""

    def copy(self, answer: Any) -> Any:
        return answer

    def view(self, answer: Any) -> Unknown:
        return Unknown()

    def discard(self, answer: Any) -> Any:
        return answer.close()

    def follow(self, span: Span, answer: Any, now: Callable[[], float]) -> None:
        def note(event: Any) -> Any:
            """A stream's call lasts until its last event, which comes after `create` has returned."""
            span.end_ms = span.got_ms = now()
            span.first_token_ms = span.first_token_ms or span.end_ms - span.start_ms
            record_usage(span, event)
            return event

        self.intercept(answer, lambda events: _mapped(note, events))

    def intercept(self, answer: Any, wrap: Callable[[Any], Any]) -> bool:
        if (events := getattr(answer, "_iterator", None)) is not None:
            answer._iterator = wrap(events)
        elif parse := getattr(answer, "parse", None):  # a raw response, whose stream is yet to be made
            answer.parse = _following(parse, lambda parsed: self.intercept(parsed, wrap))
        return events is not None or parse is not None


class _SdkEmbedding(_SdkCall):
    def to_cache(self, answer: Any) -> Any:
        return answer.to_dict()

    def from_cache(self, stored: Any) -> Any:
        from openai.types import CreateEmbeddingResponse

        return CreateEmbeddingResponse.construct(**stored)

    def annotate(self, span: Span, answer: Any, recorder: Recorder) -> None:
        span.items = len(texts) if type(texts := self.kwargs.get("input")) is list else 1

    def content(self, answer: Any) -> dict[str, Any]:
        return {"input": repr(self.kwargs.get("input")), "output": None}


def _call(resource: Any, method: Any, kwargs: dict[str, Any], tenant: str | None) -> _SdkCall:
    embeds = "Embeddings" in type(resource).__name__
    kind = _SdkEmbedding if embeds else _SdkStream if kwargs.get("stream") is True else _SdkCall
    return kind(resource, method, kwargs, tenant)


def _key(resource: Any, method: Any, kwargs: dict[str, Any], tenant: str | None) -> bytes | None:
    """None where the caller gets a raw response, or an instance of a schema with behaviour."""
    headers, schema = kwargs.get("extra_headers") or {}, chat_models.schema_of(kwargs)
    if "X-Stainless-Raw-Response" in headers or (schema and not builds_plainly(schema)):
        return None
    return key_or_none(resource, method.__qualname__, kwargs, schema and id(schema), tenant)


def _describe(
    here: CallContext, method: Any, args: tuple[Any, ...], kwargs: dict[str, Any], *, keyable: bool = True
) -> patching.Handling | None:
    # An embedding can be merged with no predictor, and under a model class only a key makes this a call of its own.
    wanted = here.wants_keys or here.meter is not None or "Embeddings" in type(args[0]).__name__
    key = _key(args[0], method, kwargs, here.scope.tenant) if wanted and keyable else None
    if here.meter and not (key or here.within):
        return None  # a model class above is timing it already, and the table has no part in it
    call = _call(args[0], method, kwargs, here.scope.tenant)
    clients.check_allowed(here, call.host, call.name, args[0]._client)
    destinations = call.destinations() if wanted else None
    if acts(kwargs):
        return patching.Handling(call.spec(destinations=destinations), writes=True, repeatable=False)
    return patching.Handling(
        call.spec(key=key, destinations=destinations, key_omitted=keyable and not wanted), repeatable=True
    )


def _predict(is_async: bool, r: Evaluator, method: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    resource, tenant = args[0], r.context.tenant
    if type(resource) is Unknown or args[1:]:
        raise NotUnderstood("a client that is not known yet")

    def evaluate() -> Any:
        if clients.changed(r, resource._client):
            return r.effect(reasons.CLIENT_CHANGED)
        call = _call(resource, method, {name: r.heap.read(value, None) for name, value in kwargs.items()}, tenant)
        key, destinations = None, call.destinations()
        try:
            given = r.real(kwargs, carry=True)
        except Pending as problem:
            given, needs = (
                {name: value for name, value in kwargs.items() if type(value) is not Unknown},
                problem.needs,
            )
        else:
            call = _call(resource, method, given, tenant)
            key, needs = _key(resource, method, given, tenant), frozenset()
            if key is None:
                r.effect(reasons.CLIENT_HOLDS_CODE)
        if acting := acts(given):
            r.effect(reasons.STATEFUL_REQUEST.filled(what=acting))
            return Unknown()
        tokens = len(str(given.get("messages") or "")) // CHARS_PER_TOKEN
        request = call.spec(key=key, destinations=destinations, tokens=tokens, is_async=is_async)
        return r.predict(request, needs, _pending)

    return Awaitable(evaluate) if is_async else evaluate()


def _pending(needs: Needs) -> Unknown:
    return Unknown(None, needs)


def _mapped(function: Callable[[Any], Any], events: Any) -> Any:
    return (function(event) async for event in events) if hasattr(events, "__aiter__") else map(function, events)


def _following(parse: Any, follow: Callable[[Any], object]) -> Any:
    def followed(parsed: Any) -> Any:
        follow(parsed)
        return parsed

    async def awaited(*args: Any, **kwargs: Any) -> Any:
        return followed(await parse(*args, **kwargs))

    return awaited if inspect.iscoroutinefunction(parse) else lambda *args, **kwargs: followed(parse(*args, **kwargs))


def _part(r: Evaluator, getter: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """`client.chat` and its like."""
    if type(args[0]) is Unknown:
        raise NotUnderstood("a client that is not known yet")
    return getattr(args[0], getter.__name__)


for _sdk, _name in (("openai", "OpenAI"), ("anthropic", "Anthropic")):
    DATA_CLASSES += [f"{_sdk}.types.", f"{_sdk}.BaseModel", f"{_sdk}._models."]
    rules.pure(f"{_sdk}.types.*", f"{_sdk}._models.BaseModel.*")
    for _class in (_name, f"Async{_name}"):
        clients.builds(f"{_sdk}.{_class}")
        rules.add(_part, *rules.under(f"{_sdk}._client.{_class}", "chat responses embeddings messages beta"))
    clients.opens_and_closes(f"{_sdk}._base_client.SyncAPIClient", f"{_sdk}._base_client.AsyncAPIClient")
rules.add(_part, *rules.under("openai.resources.chat.chat", "Chat.completions AsyncChat.completions"))
rules.add(_part, *rules.under("anthropic.resources.beta.beta", "Beta.messages AsyncBeta.messages"))
clients.builds("openai.lib.azure.AzureOpenAI", "openai.lib.azure.AsyncAzureOpenAI")
