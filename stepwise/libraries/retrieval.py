"""Retrievers, vector stores and embeddings.

A retriever is the user's code, and is evaluated. A search of a listed store is a read made in
this process, and its writes are counted. A listed class's embeddings never go stale.
"""

from __future__ import annotations

import copy
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

from langchain_core.documents import Document
from langchain_core.embeddings import Embeddings

from stepwise.calls.context import CallContext
from stepwise.calls.destinations import Destination
from stepwise.calls.keys import Identity, key_or_none, sketch
from stepwise.calls.spec import CallAdapter, CallSpec, Effect
from stepwise.libraries import clients, handlers, patching, runnables, saved_indexes, user_code
from stepwise.libraries.runnables import Mode, runnable
from stepwise.scout import aliases, calling, objects, operators, rules
from stepwise.scout.evaluator import Evaluator
from stepwise.scout.findings import Obstacle
from stepwise.scout.kinds import is_instance, name_of, unknown_of
from stepwise.scout.source import is_framework
from stepwise.scout.values import Awaitable, Needs, NotUnderstood, Pending, StandIn, Unknown
from stepwise.trace.decisions import scout as reasons
from stepwise.trace.model import Span
from stepwise.trace.recorder import Recorder

STORES = (
    "langchain_core.InMemoryVectorStore",
    "langchain_community.FAISS",
    "langchain_chroma.Chroma",
    "langchain_postgres.PGVector",
)
EMBEDDINGS = (
    "langchain_openai.OpenAIEmbeddings",
    "langchain_openai.AzureOpenAIEmbeddings",
    "langchain_ollama.OllamaEmbeddings",
    "langchain_google_genai.GoogleGenerativeAIEmbeddings",
    "langchain_core.DeterministicFakeEmbedding",
)
CLIENTS = (
    "langchain_openai.embeddings.base.OpenAIEmbeddings",
    "langchain_openai.embeddings.azure.AzureOpenAIEmbeddings",
    "langchain_ollama.embeddings.OllamaEmbeddings",
    "langchain_google_genai.embeddings.GoogleGenerativeAIEmbeddings",
)
_READS = ("similarity_search", "max_marginal_relevance_search", "get_by_ids")
_WRITES = ("add_", "delete", "update_", "upsert", "merge_from", "reset_", "drop_", "create_")
_OPENERS = ("from_existing_index", "from_existing_collection", "from_connection_string", "load_local")
_SCORE_HOOKS = ("override_relevance_score_fn", "relevance_score_fn")
_IN_MEMORY = ("InMemoryVectorStore", "FAISS")
# A field of an unknown that is a library's store which the step opened. It holds the scout's copy, if there is one.
_OPENED = "*opened*"


def _sync_and_async(cls: type, prefixes: tuple[str, ...]) -> list[str]:
    return [
        name for name in vars(cls) if name.startswith(prefixes) or (name[0] == "a" and name[1:].startswith(prefixes))
    ]


def install_retrievers() -> None:
    from langchain_core.retrievers import BaseRetriever

    def tap(cls: type) -> None:
        for name in ("_get_relevant_documents", "_aget_relevant_documents"):
            patching.tap(cls, name, partial(user_code.describe, "retrieval"), partial(user_code.rule, "retrieval"))

    patching.for_subclasses(BaseRetriever, tap)


def install_stores() -> None:
    from langchain_core.vectorstores import VectorStore

    def tap(cls: type) -> None:
        for name in _sync_and_async(cls, _READS):
            patching.tap(
                cls,
                name,
                partial(_describe, _SearchCall),
                partial(_predict, _SearchCall),
                access=partial(_access, False),
            )
        for name in _sync_and_async(cls, _WRITES):
            patching.tap(cls, name, _describe_write, _write, access=partial(_access, True))
        if is_framework(cls.__module__):
            openers = _OPENERS + ("from_texts", "from_documents", "load") * (cls.__name__ in _IN_MEMORY)
            rules.add(_open, name_of(cls), *(f"{name_of(cls)}.{name}" for name in openers))

    patching.for_subclasses(VectorStore, tap)


def install_embeddings() -> None:
    def tap(cls: type) -> None:
        for name in _sync_and_async(cls, ("embed_query", "embed_documents")):
            patching.tap(cls, name, partial(_describe, _EmbeddingCall), partial(_predict, _EmbeddingCall))

    patching.for_subclasses(Embeddings, tap)


@runnable("langchain_core.retrievers.BaseRetriever")
def _retrieve(r: Evaluator, retriever: Any, query: Any, mode: Mode, kwargs: dict[str, Any]) -> Any:
    if type(retriever) is Unknown:
        raise NotUnderstood("a retriever that is not known yet")
    given = dict(kwargs) if retriever._expects_other_args else {}
    if retriever._new_arg_supported:
        given["run_manager"] = handlers.Handlers(handlers.listed(r, runnables.config_of(r).get("callbacks")))
    result = calling.method(
        r,
        retriever,
        "_aget_relevant_documents" if mode.is_async else "_get_relevant_documents",
        query,
        **given,
    )
    return r.computed(_as_documents, calling.awaited(r, result) if mode.is_async else result)


def _as_documents(r: Evaluator, result: Any) -> Any:
    vague = type(result) is Unknown and result.plain and not result.options
    return unknown_of(list[Document], result.needs) if vague else result


@rules.knows("langchain_core.vectorstores.base.VectorStore.as_retriever")
def _as_retriever(
    r: Evaluator, store: Any, *, search_type: Any = "similarity", search_kwargs: Any = None, **rest: Any
) -> Any:
    from langchain_core.vectorstores import VectorStoreRetriever

    return objects.made(
        r, VectorStoreRetriever, vectorstore=store, search_type=search_type, search_kwargs=search_kwargs or {}
    )


def _embedder(model: Any) -> Any:
    return clients.settings_of(model) if clients.listed_as(type(model), EMBEDDINGS) else None


def _embedded_at(model: Any, host: str | None) -> tuple[Destination, ...] | None:
    if clients.listed_as(type(model), EMBEDDINGS) == "langchain_core.DeterministicFakeEmbedding":
        return ()
    return clients.destinations_of(model, host, str(getattr(model, "model", "")))


def _in_memory(store: Any) -> bool:
    return any(base.__name__ in _IN_MEMORY for base in type(store).__mro__)


def _resource(store: Any) -> Hashable:
    """Several objects may stand for one database, so a write through any store of a class counts against all."""
    library = next((base for base in type(store).__mro__ if is_framework(base.__module__)), type(store))
    return "store", id(store) if _in_memory(store) else library.__name__


def _access(is_write: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Hashable, bool]:
    return _resource(args[0]), is_write


class _Read(CallAdapter, ABC):
    """A call of a method of a store or an embedding model, which is its `owner`."""

    identity: Any  # what identifies the owner in a key; None if its calls may not go early

    def __init__(self, owner: Any, method: Any, args: Any, kwargs: dict[str, Any], tenant: str | None) -> None:
        self.owner, self.method, self.args, self.kwargs, self.tenant = owner, method, tuple(args), kwargs, tenant

    @abstractmethod
    def spec(self, key: bytes | None, *, wanted: bool = True) -> CallSpec:
        """`wanted` is false in a run with no predictor, where nothing uses a destination."""

    @property
    def query(self) -> Any:
        return next(iter((*self.args, *self.kwargs.values())), None)

    def key(self) -> bytes | None:
        parts = self.identity, self.method.__name__, self.args, self.kwargs, self.tenant
        return key_or_none(*parts) if self.identity else None

    def likeness(self) -> Hashable:
        if type(query := self.query) is not str:
            return None
        return id(self.owner), self.method.__name__, query, hash(sketch((self.args[1:], self.kwargs), id))

    def sender(self, spec: CallSpec) -> Callable[[], Any] | None:
        args, kwargs = copy.deepcopy((self.args, self.kwargs))
        unchanged = type(self)(self.owner, self.method, args, kwargs, self.tenant).key() == spec.key
        return partial(self.method, self.owner, *args, **kwargs) if unchanged else None


class _EmbeddingCall(_Read):
    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self.identity = _embedder(self.owner)

    def asked(self) -> tuple[Any, dict[str, Any]]:
        return self.query, {}

    def spec(self, key: bytes | None, *, wanted: bool = True) -> CallSpec:
        model, listed = self.owner, bool(self.identity)
        host = clients.endpoint_of(model) if listed else None
        return CallSpec(
            "embedding",
            (listed and getattr(model, "model", None)) or type(model).__name__,
            self,
            key=key,
            likeness=None if key else self.likeness(),
            host=host,
            destinations=_embedded_at(model, host) if listed and wanted else None,
            cached_as="embedding",
            shared=True,
            is_async=inspect.iscoroutinefunction(self.method),
        )

    def measure(self, span: Span, answer: Any) -> None:
        span.input_tokens = span.served.embedded_tokens if span.served else None

    def annotate(self, span: Span, answer: Any, recorder: Recorder) -> None:
        span.items = len(texts) if type(texts := self.query) is list else 1

    def content(self, answer: Any) -> dict[str, Any]:
        return {"input": repr(self.args), "output": None}


class _SearchCall(_Read):
    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        store = self.owner
        self.listed = bool(clients.listed_as(type(store), STORES))
        self.embedder = _embedder(store.embeddings) if self.listed else None
        hooked = any(vars(store).get(name) for name in _SCORE_HOOKS) if self.listed else False
        self.identity = (
            (Identity(saved_indexes.identity(store)), self.embedder) if self.embedder and not hooked else None
        )

    def spec(self, key: bytes | None, *, wanted: bool = True) -> CallSpec:
        store = self.owner
        host = clients.endpoint_of(store.embeddings) if self.embedder else None
        key_omitted = bool(self.identity) and not wanted
        return CallSpec(
            "retrieval",
            type(store).__name__,
            self,
            key=key,
            likeness=None if key else self.likeness(),
            host=host,
            destinations=self.destinations() if wanted else None,
            key_omitted=key_omitted,
            invalidated_by=Effect.MEMORY,
            resources=(_resource(store),) if self.listed else (),
            cached_as="retrieval" if self.identity and _is_database(store) else None,
            shared=not key_omitted,
            is_async=inspect.iscoroutinefunction(self.method),
        )

    def sender(self, spec: CallSpec) -> Callable[[], Any] | None:
        send = super().sender(spec)
        return saved_indexes.copying(send, spec) if send and saved_indexes.is_copy(self.owner) else send

    def destinations(self) -> tuple[Destination, ...] | None:
        store = self.owner
        embedded_at = _embedded_at(store.embeddings, clients.endpoint_of(store.embeddings)) if self.embedder else None
        if embedded_at is None or _in_memory(store):
            return embedded_at
        return *embedded_at, Destination.of(None, Identity(store))

    def cache_key(self, spec: CallSpec) -> bytes | None:
        store, fields = self.owner, vars(self.owner)
        if engine := fields.get("_engine") or fields.get("_async_engine"):
            source = engine.url.render_as_string(hide_password=False), store.collection_name, store._distance_strategy
        else:
            source = fields["_chroma_collection"].id  # a random id, new whenever a collection is made
        return key_or_none(source, self.embedder, self.method.__name__, self.args, self.kwargs)

    def content(self, answer: Any) -> dict[str, Any]:
        return {"input": repr(self.args), "output": repr(answer)}


def _is_database(store: Any) -> bool:
    """Whether another process could name the same store. One in this process's memory is not cached across runs."""
    return any(map(vars(store).get, ("_engine", "_async_engine", "_chroma_collection")))


def _describe(
    kind: type[_Read], here: CallContext, method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> patching.Handling:
    call = kind(args[0], method, args[1:], kwargs, here.scope.tenant)
    wanted = here.wants_keys
    keyed = wanted or kind is _EmbeddingCall  # an embedding never goes stale, so it is merged with no predictor
    request = call.spec(call.key() if keyed else None, wanted=wanted)
    if request.host:
        clients.check_allowed(here, request.host, request.name)
    return patching.Handling(request)


def _predict(kind: type[_Read], r: Evaluator, method: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    owner, tenant = _opened_copy(r, args[0]), r.context.tenant
    bare = None if type(owner) is Unknown else kind(owner, method, (), {}, tenant)
    if not (bare and bare.identity):
        return _left_to_the_real_run(r, method, args, kwargs)
    if clients.changed(r, owner.embeddings if kind is _SearchCall else owner):
        raise NotUnderstood("an embedding model that the code changes before it calls it")

    def evaluate() -> Any:
        try:
            real_args, real_kwargs = r.real((tuple(args[1:]), kwargs))
        except Pending as problem:
            request, needs = bare.spec(None), problem.needs
        else:
            call = kind(owner, method, real_args, real_kwargs, tenant)
            request, needs = call.spec(call.key()), frozenset()
        return r.predict(request, needs, partial(_pending, request, method.__name__))

    return Awaitable(evaluate) if inspect.iscoroutinefunction(method) else evaluate()


def _of_a_library(r: Evaluator, value: Any) -> bool:
    if type(value) is Unknown:
        return value.plain or _OPENED in value.fields
    module = value.__module__ if inspect.isroutine(value) else type(value).__module__
    return r.heap.is_plain(value) or (is_framework(module or "") and not isinstance(value, StandIn))


def _open(r: Evaluator, make: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Opening a library's store is building a client. It may connect or load files, so the scout does not.

    The exception is a saved in-memory index, which is plain JSON.
    """
    cls, given = (make, args) if isinstance(make, type) else (args[0], args[1:])
    if not (is_framework(cls.__module__) and all(_of_a_library(r, value) for value in (*given, *kwargs.values()))):
        return rules.EVALUATE_SOURCE
    r.found.shows = r.position.behind = True
    twin = saved_indexes.load(r, cls, *given, **kwargs) if make.__name__ == "load" else None
    # In a tuple, the copy is forgotten when code that is not evaluated gets the store.
    fields = r.heap.new({_OPENED: () if twin is None else (twin,)})
    return Unknown(cls, r.needs(args, kwargs), plain=False, fields=fields)


def _opened_copy(r: Evaluator, store: Any) -> Any:
    """The scout's copy of a store that the step opened, while nothing may have changed it. Else the value itself."""
    fields = r.heap.read(store.fields) if type(store) is Unknown and _OPENED in store.fields else {}
    held = fields.get(_OPENED) if type(fields) is dict and len(fields) == 1 else None
    return held[0] if type(held) is tuple and held else store


def _left_to_the_real_run(r: Evaluator, method: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """A search of a library's store that is not listed cannot go early, but it is no effect."""
    owner, *given = args
    if type(owner) is Unknown and _OPENED not in owner.fields:
        raise NotUnderstood("a store or a model that is not known yet")
    cls: Any = operators.kind_of(r, owner)
    parts = () if type(owner) is Unknown else vars(owner).values()
    hooks = [part for part in parts if inspect.isroutine(part) or is_instance(part, Embeddings)]
    alone = all(_of_a_library(r, value) for value in (*hooks, *given, *kwargs.values()))
    if issubclass(cls, Embeddings) or not (alone and is_framework(cls.__module__)):
        return rules.EVALUATE_SOURCE
    message = reasons.UNLISTED_STORE.filled(cls=cls.__name__)
    r.found.obstacles.append(Obstacle.of(message, r.location.step, r.location.site))
    r.position.busy = r.position.behind = r.found.shows = True
    found = _pending(CallSpec("retrieval", cls.__name__), method.__name__, r.needs(given, kwargs))
    return Awaitable(lambda: found) if inspect.iscoroutinefunction(method) else found


def _pending(request: CallSpec, method: str, needs: Needs) -> Unknown:
    if request.kind == "embedding":
        return Unknown(list, needs)
    document = Unknown(Document, needs)
    return Unknown(list, needs, item=(document, Unknown(float, needs)) if "score" in method else document)


def _describe_write(here: CallContext, method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> patching.Handling:
    if cache := here.step.gateway.read_cache("retrieval", here.scope):
        cache.outdate()
    return patching.Handling(CallSpec("tool", f"{type(args[0]).__name__}.{method.__name__}"), writes=True)


def _write(r: Evaluator, method: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    if type(args[0]) is Unknown:
        aliases.hand_over(r, args[0])
    r.effect(reasons.WRITES_VECTOR_STORE.filled(method=method.__name__))
    return Unknown()
