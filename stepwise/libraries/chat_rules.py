"""What calling, building and binding a chat model does, for the scout."""

from __future__ import annotations

import copy
from functools import partial
from types import SimpleNamespace
from typing import Any

from langchain_core.globals import get_llm_cache
from langchain_core.language_models import BaseChatModel
from langchain_core.language_models._utils import _normalize_messages
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, LLMResult
from langchain_core.runnables import RunnableLambda

from stepwise.calls.effects import acts
from stepwise.calls.keys import Unkeyable
from stepwise.calls.spec import CallSpec
from stepwise.libraries import chat_models, clients, copies, handlers, prompt_prefixes, runnables
from stepwise.libraries.chat_models import ChatCall
from stepwise.libraries.messages import pending_message
from stepwise.libraries.runnables import Mode, runnable
from stepwise.scout import attributes, calling, containers, iteration, objects, rules
from stepwise.scout.evaluator import Evaluator
from stepwise.scout.findings import Obstacle
from stepwise.scout.kinds import builds_plainly, lookup, name_of, only_validates, overrides, unknown_of, validators_of
from stepwise.scout.known.concurrency import ExecutorFacade
from stepwise.scout.values import Awaitable, Builtin, Lazy, Needs, NotUnderstood, Pending, Raised, Unknown
from stepwise.trace.decisions import scout as reasons
from stepwise.trace.decisions.codes import Message
from stepwise.trace.outline import CHARS_PER_TOKEN

LONG_HISTORY = 64  # messages
_BASE = "langchain_core.language_models.chat_models.BaseChatModel"
_CLASSES = {
    "langchain_openai.chat_models.base": "ChatOpenAI BaseChatOpenAI",
    "langchain_openai.chat_models.azure": "AzureChatOpenAI",
    "langchain_anthropic.chat_models": "ChatAnthropic",
    "langchain_google_genai.chat_models": "ChatGoogleGenerativeAI",
    "langchain_aws.chat_models.bedrock_converse": "ChatBedrockConverse",
    "langchain_ollama.chat_models": "ChatOllama",
    "langchain_groq.chat_models": "ChatGroq",
    "langchain_deepseek.chat_models": "ChatDeepSeek",
    "langchain_xai.chat_models": "ChatXAI",
    "langchain_mistralai.chat_models": "ChatMistralAI",
}
_NAMES = [name for module, classes in _CLASSES.items() for name in rules.under(module, classes)]
# What runs between `invoke` and `_generate`, which the scout takes for granted.
_BETWEEN = (
    "generate", "agenerate", "generate_prompt", "agenerate_prompt", "_generate_with_cache", "_agenerate_with_cache",
    "_convert_input", "_should_stream",
)  # fmt: skip


def _pending(needs: Needs) -> Unknown:
    return pending_message(AIMessage, needs)


@runnable(_BASE, *_NAMES)
def _call(r: Evaluator, model: Any, value: Any, mode: Mode, kwargs: dict[str, Any]) -> Any:
    if type(model) is Unknown:
        if model.options:
            return r.each(model, lambda option: _call(r, option, value, mode, kwargs))
        return r.predict(CallSpec("model", "model"), r.needs(model, value, kwargs), _pending)
    own = handlers.listed(r, attributes.get(r, model, "callbacks"))
    handlers.stand_before(r, own)
    kwargs = {k: v for k, v in kwargs.items() if k not in ("ls_structured_output_format", "structured_output_format")}
    stop = kwargs.pop("stop", None)
    if clients.listed_as(type(model), chat_models.LISTED) is None:
        return _call_unlisted(r, model, value, mode, stop, kwargs)
    if acting := acts(_known(r, kwargs), vars(model)):
        r.effect(reasons.STATEFUL_REQUEST.filled(what=acting))
        return _pending(r.needs(value))
    if r.heap.overlay and clients.changed(r, *(part for name, part in vars(model).items() if name.endswith("client"))):
        r.effect(reasons.MODEL_CLIENT_CHANGED)
        return _pending(r.needs(value))
    try:
        _check_long_history(r, value)
        value, stop, kwargs = r.real((value, stop, kwargs), carry=True)
        model = r.real(model, carry=True)
    except Pending as pending:
        call = ChatCall(model, (), None, _known(r, kwargs), streamed=False)
        destinations = None if id(vars(model)) in r.heap.overlay else call.destinations()
        prefix = prompt_prefixes.opening(r, model, value, kwargs) if r.context.warms else None
        request = (prefix or call).spec(destinations=destinations, has_prefix=prefix is not None)
        return r.predict(request, pending.needs, _pending)
    heard = SimpleNamespace(handlers=[*handlers.listed(r, runnables.config_of(r).get("callbacks")), *own])
    asked = kwargs | {"stream": True} if mode.stream else kwargs
    in_blocks = _streams_in_blocks(model, async_api=mode.is_async, run_manager=heard, **asked)
    streamed = in_blocks or model._should_stream(async_api=mode.is_async, run_manager=heard, **asked)
    # The sync twin sends the same request, and needs no event loop.
    is_async = mode.is_async and not (r.mode.own_loop and vars(model).get("http_async_client") is None)
    messages = r.attempt(lambda: _normalize_messages(model._convert_input(value).to_messages()))
    request = _spec(r, ChatCall(model, messages, stop, kwargs, streamed=streamed), is_async=is_async)
    answer = r.predict(request, frozenset(), _pending)
    # Event streaming rebuilds the message as content blocks, so only the real run has its true form.
    return _pending(frozenset()) if in_blocks and type(answer) is not Unknown else answer


def _check_long_history(r: Evaluator, value: Any) -> None:
    """Raise `Pending` at once if whole messages are unknown, since going through all the others takes long."""
    if type(value) is list and not r.tape and type(messages := r.heap.read(value)) is list:
        unknown = [each for each in messages if type(each) is Unknown] if len(messages) > LONG_HISTORY else []
        if unknown and (needs := r.needs(*unknown)):
            raise Pending(needs)


def _streams_in_blocks(model: Any, /, **call: Any) -> bool:
    """Whether the call uses event streaming, which langchain-core added in 1.3 and renamed in 1.4."""
    decide = getattr(model, "_should_use_protocol_streaming", None) or getattr(model, "_should_stream_v2", None)
    return bool(decide and decide(**call))


def _known(r: Evaluator, kwargs: dict[str, Any]) -> dict[str, Any]:
    known = {}
    for name, value in kwargs.items():
        try:
            known[name] = r.real(value, carry=True)
        except Pending:
            known[name] = name != "tools"
    return known


def _spec(r: Evaluator, call: ChatCall, *, is_async: bool) -> CallSpec:
    """The spec of a call that is known in full: with its key, or with the reason why it cannot go early."""
    known = {"destinations": call.destinations(), "is_async": is_async}
    options, schema = call.options, chat_models.schema_of(call.options)
    if schema and _checked_later(r, call, schema):
        options = {name: chat_models.unvalidated(schema) if v is schema else v for name, v in options.items()}
    elif schema and not builds_plainly(schema):
        r.effect(declined := reasons.SCHEMA_VALIDATORS.filled(schema=schema.__name__))
        return call.spec(declined=declined, **known)
    # Private copies, so that what is sent is what was keyed, whatever the real run changes meanwhile.
    messages, stop, options = map(copies.of_request, (list(call.messages), call.stop, options))
    own = call.with_arguments(copy.copy(call.model), messages, stop, options)
    try:
        key = own.key(r.context.tenant)
    except Unkeyable as problem:
        r.effect(reasons.MODEL_HOLDS_CODE.filled(cls=type(call.model).__name__, what=problem))
        return call.spec(**known)
    tokens = sum(len(str(message.content)) for message in messages) // CHARS_PER_TOKEN
    return own.spec(key=key, tokens=tokens, declined=_declined(own), **known)


def _declined(call: ChatCall) -> Message | None:
    model = call.model
    if any("response_metadata" in str(message.content) for message in call.messages):
        return reasons.MESSAGE_REPR
    if call.provider == "aws.bedrock" and "cachePoint" in repr((call.messages, call.options)):
        return reasons.BEDROCK_CACHE
    if model.rate_limiter:
        return reasons.RATE_LIMITER
    if model.cache or (model.cache is None and get_llm_cache() is not None):
        return reasons.MODEL_CACHE
    return None


def _checked_later(r: Evaluator, call: ChatCall, schema: type) -> bool:
    """Whether a schema's validators can wait for the real run. They must do nothing but check and change values."""
    if call.provider not in ("openai", "azure.ai.openai") or call.streamed or not only_validates(schema):
        return False
    aside = r.aside()
    end = aside.end_of(partial(calling.method, aside, schema, "model_validate", Unknown(dict)))
    shows = aside.found.shows and validators_of(schema)  # a default may well be the time or a new id
    return not (type(end) is Raised or aside.found.gap or shows or aside.found.calls)


def _call_unlisted(r: Evaluator, model: Any, value: Any, mode: Mode, stop: Any, kwargs: dict[str, Any]) -> Any:
    """Evaluate a model of an unlisted class from its source. It cannot go early: a fake or wrapper may keep state."""
    cls, handling = type(model), handlers.listed(r, runnables.config_of(r).get("callbacks"))
    if own := overrides(cls, *_BETWEEN):
        raise NotUnderstood(f"a model with a {own} of its own")
    messages = r.native(lambda value: model._convert_input(value).to_messages(), [value], {}, list)
    asked = kwargs | {"stream": True} if mode.stream else kwargs
    streams = model._should_stream(async_api=mode.is_async, run_manager=SimpleNamespace(handlers=handling), **asked)
    name = "stream" if streams else "generate"
    awaits = mode.is_async and lookup(cls, f"_a{name}") is not vars(BaseChatModel)[f"_a{name}"]
    name = f"_a{name}" if awaits else f"_{name}"
    calls, site = len(r.found.calls), r.location.site
    result = calling.method(r, model, name, messages, stop=stop, run_manager=handlers.Handlers(handling), **kwargs)
    if type(result := calling.finished(r, result)) is Lazy:
        iteration.items(r, result)
    if len(r.found.calls) == calls:
        message = reasons.UNLISTED_MODEL.filled(cls=type(model).__name__)
        r.found.obstacles.append(Obstacle.of(message, r.location.step, site))
    r.position.busy = True
    return _pending(frozenset(call.uid for call in r.found.calls[calls:] if call.answer is None))


def _generate(
    mode: Mode, r: Evaluator, model: Any, /, messages: Any, stop: Any = None, callbacks: Any = None, **kwargs: Any
) -> Any:
    """`generate`, which legacy chains call: one call for each list of messages. It takes nothing from the config."""
    options = {name: value for name, value in kwargs.items() if name not in ("tags", "metadata", "run_name", "run_id")}
    config = runnables.config_of(r) | {"callbacks": handlers.Handlers(handlers.listed(r, callbacks))}

    def ask(r: Evaluator, prompt: Any) -> Any:
        method = BaseChatModel.ainvoke if mode.is_async else BaseChatModel.invoke
        with r.using(context=r.context._replace(config=config)):
            message = calling.finished(r, calling.call(r, method, [model, prompt], options | {"stop": stop}))
        text = r.computed(_text_of, message)
        first = objects.made(
            r, ChatGeneration, message=message, text=text, generation_info=Unknown(), type="ChatGeneration"
        )
        several = type(model) is Unknown or "n" in options or _asks_for_several(r.heap.read(vars(model)))
        return Unknown(list, r.needs(message), item=Unknown(ChatGeneration)) if several else r.heap.new([first])

    def generate() -> Any:
        pool = ExecutorFacade(keeps_context=True, joined=True)
        each = (
            pool.do_map(r, Builtin(ask), messages)
            if mode.is_async
            else calling.call(r, map, [Builtin(ask), messages], {})
        )
        generations = containers.build(r, list, each)
        return objects.made(
            r, LLMResult, generations=generations, llm_output=Unknown(), run=Unknown(), type="LLMResult"
        )

    return Awaitable(generate) if mode.is_async else generate()


def _text_of(r: Evaluator, message: Any) -> Any:
    return r.native(lambda message: ChatGeneration(message=message).text, [message], {}, str)


def _asks_for_several(fields: dict[str, Any]) -> bool:
    return fields.get("n") not in (None, 1) or "n" in (fields.get("model_kwargs") or ())


for _name, _mode in (("generate", Mode()), ("agenerate", Mode(is_async=True))):
    rules.knows(f"{_BASE}.{_name}")(partial(_generate, _mode))


def _bind_tools(r: Evaluator, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    bound = clients.build(r, function, args, kwargs)
    return runnables.bind(r, args[0], tools=Unknown(list, bound.needs)) if type(bound) is Unknown else bound


def _with_structured_output(r: Evaluator, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    chain = clients.build(r, function, args, kwargs)
    if type(chain) is not Unknown:
        return chain
    schema = args[1] if args[1:] else kwargs.get("schema")
    kind = schema if isinstance(schema, type) and not kwargs.get("include_raw") else None
    parse = Builtin(lambda r, message: unknown_of(kind, message.needs))
    model = runnables.bind(r, args[0], response_format=Unknown(None, chain.needs))
    return runnables.chain(r, model, objects.made(r, RunnableLambda, func=parse))


def _build_model(r: Evaluator, make: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Build a real model. Handlers that the step made exist only in the scout, so they are set on a copy."""
    callbacks = kwargs.get("callbacks")
    given = {name: containers.present(r, value) for name, value in kwargs.items() if name != "callbacks"}
    if given.get("validate_model_on_init"):
        raise NotUnderstood("a model that asks its server while it is built")
    model = clients.build(r, make, args, given, make if isinstance(make, type) else BaseChatModel)
    if callbacks is None:
        return model
    if not hasattr(type(model), "model_fields"):
        raise NotUnderstood(f"handlers for a {name_of(type(model))}")
    return objects.shallow_copy(r, model, callbacks=callbacks)


rules.add(_bind_tools, *(f"{name}.bind_tools" for name in (_BASE, *_NAMES)))
rules.add(_with_structured_output, *(f"{name}.with_structured_output" for name in (_BASE, *_NAMES)))
rules.add(_build_model, *_NAMES)
rules.add(_build_model, *rules.under("langchain.chat_models.base", "init_chat_model _init_chat_model_helper"))
