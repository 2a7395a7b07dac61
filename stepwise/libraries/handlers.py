"""Callback handlers, which stand before every call. Each is read once a run, to learn what it could do."""

from __future__ import annotations

import inspect
from typing import Any, NamedTuple

from langchain_core.callbacks import AsyncCallbackHandler, BaseCallbackHandler, BaseCallbackManager
from langchain_core.messages import HumanMessage

from stepwise.calls.declared import declaration
from stepwise.calls.request import Effect
from stepwise.scout import calling, iteration, operators
from stepwise.scout.concrete import attributes_of
from stepwise.scout.findings import Findings, Hold, Obstacle
from stepwise.scout.kinds import is_instance, lookup, name_of
from stepwise.scout.knowledge import knows, under
from stepwise.scout.reader import Reader
from stepwise.scout.values import HARMLESS, Context, Facade, Unknown

# Packages whose handlers only trace or stream.
TRACERS = (
    "langchain_core.", "langgraph.", "langgraph_api.", "langsmith.", "langchain.agents.", "langfuse.", "openinference.",
    "opentelemetry.", "mlflow.", "langchain_community.callbacks.openai_info.",
)  # fmt: skip
_COUNTERS = ("UsageMetadataCallbackHandler", "OpenAICallbackHandler")
_HOOKS = [name for name in dir(BaseCallbackHandler) if name.startswith("on_")]
_BEFORE = ("on_chat_model_start", "on_llm_start", "on_chain_start", "on_retriever_start", "on_tool_start")


class Handlers(Facade):
    """Stands for a callback manager or a run manager."""

    def __init__(self, handlers: list[Any]) -> None:
        self.handlers = handlers

    def do_get_child(self, r: Reader, tag: Any = None) -> Handlers:
        return self

    def do_get_sync(self, r: Reader) -> Handlers:
        return self

    def do_on_text(self, r: Reader, *args: Any, **kwargs: Any) -> Unknown:
        return Unknown()

    do_on_llm_new_token = do_on_text


class Verdict(NamedTuple):
    handler: Any
    hold: Hold
    effect: Effect
    stores: dict[int, tuple[Any, Any]]  # what it changes, and the content once it may have


def listed(r: Reader, callbacks: Any) -> list[Any]:
    if isinstance(callbacks, Handlers):
        return callbacks.handlers
    if is_instance(callbacks, BaseCallbackManager):
        return list(callbacks.inheritable_handlers)
    found = [] if callbacks is None else iteration.items(r, callbacks)
    return [found] if isinstance(found, Unknown) else found


def stand_before(r: Reader, handlers: list[Any]) -> None:
    """Apply what these handlers could do. They run at every event, so their effects have no fixed place."""
    verdicts: dict[int, Verdict] = r.context.get("verdicts", {})
    for handler in handlers:
        if id(handler) not in verdicts:
            verdicts[id(handler)] = _examine(r, handler)
        verdict = verdicts[id(handler)]
        for owner, content in verdict.stores.values():
            r.heap.objects[id(owner)], r.heap.overlay[id(owner)], r.heap.watched[id(owner)] = (
                owner,
                content,
                r.peeked,
            )
            r.heap.owned.discard(id(owner))
        if verdict.effect or verdict.hold.hard:
            r.hold = r.hold.plus(verdict.hold)
            r.found.loose = max(r.found.loose, verdict.effect)
            r.found.obstacles += [
                obstacle for obstacle in verdict.hold[:2] if obstacle and obstacle not in r.found.obstacles
            ]


def _examine(outer: Reader, handler: Any) -> Verdict:
    cls = operators.kind_of(outer, handler) or object
    if (name_of(cls).startswith(TRACERS) and "Listeners" not in cls.__name__) or declaration(outer.settings, handler):
        # What it has recorded so far, such as the tokens used, is not known ahead.
        fields = attributes_of(handler) if cls.__name__ in _COUNTERS else None
        return Verdict(
            handler, Hold(), Effect.NONE, {id(fields): (fields, dict.fromkeys(fields, Unknown()))} if fields else {}
        )
    r = outer.aside()
    r.heap.widen, r.busy = True, True
    stops, site = type(handler) is Unknown, None
    for name in _HOOKS:
        method = lookup(cls, name)
        defaults = lookup(BaseCallbackHandler, name), lookup(AsyncCallbackHandler, name)
        if not inspect.isfunction(method) or method in defaults:
            continue
        if not method.__module__.startswith(TRACERS) or "Tracer" in method.__qualname__:
            stops |= _could_stop(r, handler, name, method)
            site = site or (r.found.obstacles[0].site if r.found.obstacles else stops and r.site_of(method)) or None
    effect = Effect.WORLD if type(handler) is Unknown else r.found.gap
    stores = {at: (r.heap.objects[at], content) for at, content in r.heap.overlay.items() if at not in r.heap.born}
    if (
        effect == Effect.MEMORY and stores and not r.blind_stores
    ):  # it only records, and `r.peeked` shows who looks at its records
        effect = Effect.NONE
    what = "could stop or change a call" if stops else "has effects"
    fix = f'stepwise.wrap(graph, harmless=["{name_of(cls)}"])  # if it only records'
    obstacle = Obstacle("handler", f"the callback handler {cls.__name__} {what}", outer.step, site, fix)
    hold = Hold(
        *(obstacle if applies else None for applies in (stops, effect == Effect.WORLD, effect == Effect.MEMORY))
    )
    return Verdict(handler, hold, effect, stores)


def _could_stop(r: Reader, handler: Any, name: str, method: Any) -> bool:
    """Read one hook on unknown arguments. It can stop a call by raising, or redact it by changing them."""
    message = Unknown(HumanMessage, fields={"type": Unknown(str)})
    positional = [p for p in inspect.signature(method).parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD][1:]
    args: list[Any] = [Unknown() for _ in positional] or [Unknown(), Unknown()]
    if name == "on_chat_model_start" and len(args) > 1:
        args[1] = Unknown(list, item=Unknown(list, item=message))
    keywords = [p.name for p in inspect.signature(method).parameters.values() if p.kind == p.KEYWORD_ONLY]
    if method.__code__.co_flags & inspect.CO_VARKEYWORDS:
        keywords += {"run_id", "parent_run_id", "tags", "metadata", "name", "invocation_params"} - {
            p.name for p in positional
        }
    gap, r.found, r.hold, r.blind_stores = r.found.gap, Findings(obstacles=r.found.obstacles), Hold(), 0

    def run() -> None:
        calling.finished(r, calling.call(r, method, [handler, *args], dict.fromkeys(keywords, Unknown())))

    r.fork(Unknown(), [lambda: None, run])
    unread = bool(r.hold.effect or r.found.calls)
    r.found.gap = max(gap, r.found.gap, Effect.WORLD if r.found.calls else Effect.NONE)
    changes = r.blind_stores or id(message.fields) in r.heap.overlay
    vetoes = getattr(handler, "raise_error", False) is True and (unread or r.hold.hard or r.risks)
    return bool(vetoes or (name in _BEFORE and (changes or unread)))


@knows(*under("langchain_core.callbacks.manager", "dispatch_custom_event adispatch_custom_event"))
def _dispatch(r: Reader, *args: Any, **kwargs: Any) -> Unknown:
    r.found.shows = r.found.personal = True
    return Unknown()


knows("langchain_core.callbacks.usage.get_usage_metadata_callback")(
    lambda r, name=None: Context(Unknown(fields=HARMLESS))
)
