"""Taps on LangChain's chat models, beneath its callbacks, cache and rate limiter."""

from __future__ import annotations

import copy
import json
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from itertools import compress
from typing import Any

from langchain_core.language_models.chat_models import BaseChatModel, generate_from_stream
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage, HumanMessage, SystemMessage
from langchain_core.outputs import ChatGenerationChunk, ChatResult
from langchain_core.rate_limiters import BaseRateLimiter
from pydantic import BaseModel

from stepwise.calls.context import CallContext
from stepwise.calls.destinations import Destination
from stepwise.calls.effects import acts
from stepwise.calls.keys import REDUCERS, Unkeyable, key_of, quick_digest, shortened
from stepwise.calls.spec import CallAdapter, CallSpec
from stepwise.libraries import clients, copies, patching
from stepwise.libraries.tool_calls import ToolCallPreview, joined
from stepwise.runtime.sync_async import BlockingIO
from stepwise.scout.kinds import DATA_CLASSES, builds_plainly, only_validates
from stepwise.trace import outline, usage
from stepwise.trace.model import Span
from stepwise.trace.recorder import Recorder

# Stateless classes, whose calls may go early, with the provider's name in OpenTelemetry.
PROVIDERS = {
    "langchain_openai.ChatOpenAI": "openai",
    "langchain_openai.AzureChatOpenAI": "azure.ai.openai",
    "langchain_anthropic.ChatAnthropic": "anthropic",
    "langchain_google_genai.ChatGoogleGenerativeAI": "gcp.gemini",
    "langchain_aws.ChatBedrockConverse": "aws.bedrock",
    "langchain_ollama.ChatOllama": "ollama",
    "langchain_groq.ChatGroq": "groq",
    "langchain_deepseek.ChatDeepSeek": "deepseek",
    "langchain_xai.ChatXAI": "x_ai",
    "langchain_mistralai.ChatMistralAI": "mistral_ai",
}
LISTED = tuple(PROVIDERS)
_PLAIN_CLASSES = (HumanMessage, AIMessage, SystemMessage)
_PLAIN_FIELDS = frozenset({"content", "type", "id", "usage_metadata", "response_metadata"})


def _message(message: BaseMessage) -> Any:
    fields = {
        k: v for k, v in vars(message).items() if k not in ("id", "usage_metadata", "response_metadata", "artifact")
    }
    fields["additional_kwargs"] = {k: v for k, v in message.additional_kwargs.items() if k != "parsed"}
    # The Responses API is sent its own ids again.
    provider_id = message.id if (message.id or "").startswith("msg_") and isinstance(message.content, list) else None
    return fields, provider_id, message.response_metadata.get("output_version")


REDUCERS["langchain_core.messages.base.BaseMessage"] = _message


def _as_sent(message: Any) -> Any:
    """What identifies a message in a model call's key. Most are only a class and a text, which needs no walk."""
    if not isinstance(message, BaseMessage):
        return message
    cls, fields = type(message), vars(message)
    if cls in _PLAIN_CLASSES and _PLAIN_FIELDS.issuperset(compress(fields, fields.values())):
        text, versioned = fields["content"], "output_version" in fields["response_metadata"]
        if type(text) is str and fields["name"] is None and not versioned:
            return f"{cls.__name__} {fields['type']} {shortened(text)!r}"
    rest, *others = _message(message)
    return cls.__module__, cls.__qualname__, shortened(rest.pop("content", None)), quick_digest([rest, *others])


class ChatCall(CallAdapter):
    """A call of a chat model's `_generate` or `_stream`. A predicted one is built from private copies."""

    def __init__(
        self, model: Any, messages: Any, stop: Any, options: dict[str, Any], *, streamed: bool, manager: Any = None
    ) -> None:
        self.model, self.messages, self.stop, self.options = model, messages, stop, options
        self.streamed, self.manager, self._digests = streamed, manager, clients.ClientDigests()
        fields, listed = vars(model), clients.listed_as(type(model), LISTED)
        names = (fields.get("model_name"), fields.get("model"), fields.get("model_id"), type(model).__name__)
        self.name = next(filter(str.__instancecheck__, names))
        self.provider = PROVIDERS.get(listed or "")  # None for a class that is not listed
        self.host = listed and (clients.endpoint_of(model) or ("localhost:11434" if "Ollama" in listed else listed))

    def with_arguments(self, model: Any, messages: Any, stop: Any, options: dict[str, Any]) -> ChatCall:
        """The same call on copies of its arguments. It keeps what was worked out about the model's clients."""
        twin = object.__new__(ChatCall)
        vars(twin).update(vars(self), model=model, messages=messages, stop=stop, options=options)
        return twin

    def spec(self, **known: Any) -> CallSpec:
        """`known` are the fields that depend on who is asking."""
        return CallSpec(
            "model", self.name, self, streamed=self.streamed, host=self.host, provider=self.provider,
            client=self.model, **known,
        )  # fmt: skip

    def key(self, tenant: str | None) -> bytes:
        """Raises `Unkeyable`."""
        settings, messages = self._digests.settings_of(self.model), [*map(_as_sent, self.messages)]
        tools = self.options.get("tools")
        options = self.options | {"tools": quick_digest(tools)} if type(tools) is list else self.options
        return key_of(settings, messages, self.stop, options, self.streamed, tenant)

    def real_key(self, tenant: str | None) -> bytes | None:
        schema = schema_of(self.options)
        if schema is None or builds_plainly(schema) or only_validates(schema):
            with suppress(Unkeyable):
                return self.key(tenant)
        return None

    def destinations(self) -> tuple[Destination] | None:
        return clients.destinations_of(self.model, self.host, self.name, self.options, self._digests)

    def sender(self, spec: CallSpec) -> Callable[[], Any]:
        name = "_" + "a" * spec.is_async + ("stream" if self.streamed else "generate")
        send, tokens = partial(getattr(self.model, name), self.messages, stop=self.stop, **self.options), _Tokens()
        if self.streamed or self.provider != "ollama":
            return send

        def noted(result: ChatResult) -> ChatResult:
            vars(result)["reported"] = tokens.reported
            return result

        async def awaited() -> ChatResult:
            return noted(await send(run_manager=tokens))

        return awaited if spec.is_async else lambda: noted(send(run_manager=tokens))

    def copy(self, answer: Any) -> Any:
        return copies.of_chunk(answer) if self.streamed else copies.of_result(answer)

    async def replay(self, io: BlockingIO, answer: Any) -> Any:
        """A model that is given the run manager reports each token itself, which an early call could not."""
        if schema := schema_of(self.options):
            _as_schema(schema, answer)
        reported = vars(answer).pop("reported", ())
        if self.manager:
            for args, kwargs in [((answer.text,), {"chunk": answer})] if self.streamed else reported:
                await io.call(partial(self.manager.on_llm_new_token, *args, **kwargs))
        return answer

    def view(self, answer: Any) -> BaseMessage:
        return _final_message(self.model, answer)

    def preview(self) -> ToolCallPreview | None:
        return ToolCallPreview() if self.streamed else None

    def mark_degraded(self, answer: Any, rung: str) -> None:
        for generation in answer.generations if isinstance(answer, ChatResult) else [answer]:
            generation.message.response_metadata["stepwise_degraded"] = rung

    def asked(self) -> tuple[Any, Mapping[str, Any]]:
        said = [(message.content, getattr(message, "tool_calls", None) or "") for message in self.messages]
        own = {name: value for name, value in vars(self.model).items() if value is not None}
        return (said, self.options), own | (own.get("model_kwargs") or {}) | self.options

    def measure(self, span: Span, answer: Any) -> None:
        parts = (answer.generations[:1], answer.llm_output) if isinstance(answer, ChatResult) else (answer, None)
        usage.from_langchain(*parts).store_in(span)

    def annotate(self, span: Span, answer: Any, recorder: Recorder) -> None:
        said = [(vars(message).get("role") or message.type, message.content) for message in self.messages]
        question = outline.question_of(said, self.options)
        recorder.outline(span, question, _answer(answer) if span.status == "ok" else None)

    def content(self, answer: Any) -> dict[str, Any]:
        sent = [{"role": message.type, "content": message.content} for message in self.messages]
        return {"input": sent} | outline.answer_content(_answer(answer))


def schema_of(kwargs: dict[str, Any]) -> type[BaseModel] | None:
    """A schema that the SDK itself builds an instance of, inside the call."""
    schema = kwargs.get("response_format") or kwargs.get("text_format") or kwargs.get("output_format")
    return schema if isinstance(schema, type) else None


def _describe(
    streamed: bool, here: CallContext, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> patching.Handling:
    model, given = args[0], dict(zip(("messages", "stop", "run_manager"), args[1:], strict=False)) | kwargs
    messages, stop, manager = given.pop("messages", None), given.pop("stop", None), given.pop("run_manager", None)
    call = ChatCall(model, messages, stop, given, streamed=streamed, manager=manager)
    if call.provider is None:
        return patching.Handling(call.spec())
    clients.check_allowed(here, call.host, call.name, model)
    acting, wanted = acts(given, vars(model)), here.wants_keys
    destinations = call.destinations() if wanted else None
    if acting:
        return patching.Handling(call.spec(destinations=destinations), writes=True, repeatable=False)
    key = call.real_key(here.scope.tenant) if wanted else None
    return patching.Handling(call.spec(key=key, destinations=destinations, key_omitted=not wanted), repeatable=True)


class _Tokens:
    """Takes the run manager's place in an early call: some models report tokens even when they do not stream."""

    def __init__(self) -> None:
        self.reported: list[tuple[Any, Any]] = []

    def on_llm_new_token(self, *args: Any, **kwargs: Any) -> Any:
        self.reported.append((args, kwargs))
        return self

    def __await__(self) -> Iterator[None]:
        return iter(())


def _as_schema(schema: type[BaseModel], value: Any) -> None:
    """A schema defined inside a step is a new class on each run. The caller must get an instance of its own."""
    for generation in getattr(value, "generations", [value]):
        extras = generation.message.additional_kwargs
        if isinstance(parsed := extras.get("parsed"), BaseModel) and type(parsed) is not schema:
            text = generation.text or parsed.model_dump_json(by_alias=True, exclude_unset=True)
            extras["parsed"] = schema.model_validate_json(text)


@lru_cache(maxsize=256)
def unvalidated(schema: type[BaseModel]) -> type[BaseModel]:
    """A schema that asks for the same JSON and checks nothing. The real run validates, when it takes the answer."""
    wanted = schema.model_json_schema()

    class Lenient(BaseModel, extra="allow"):
        @classmethod
        def model_json_schema(cls, *args: Any, **kwargs: Any) -> dict[str, Any]:
            return copy.deepcopy(wanted)

    Lenient.__name__ = schema.__name__
    return Lenient


DATA_CLASSES.append(f"{__name__}.unvalidated.")


def _final_message(model: Any, value: Any) -> BaseMessage:
    """The message that `invoke` makes of a result or a stream."""
    if isinstance(value, ChatResult):
        generation = value.generations[0]
        metadata = (value.llm_output or {}) | (generation.generation_info or {})
    else:
        last = ChatGenerationChunk(message=AIMessageChunk(content="", chunk_position="last"))
        generation = generate_from_stream(iter([*value, last])).generations[0]
        if generation.message.additional_kwargs or type(generation.message.content) is not str:
            generation = copy.deepcopy(generation)  # these parts are shared with the chunks that the real run gets
        metadata = generation.generation_info or {}
    message = generation.message
    if model.output_version == "v1":
        message = message.model_copy(update={"content": message.content_blocks})
        metadata = metadata | {"output_version": "v1"}
    message.response_metadata = metadata | message.response_metadata
    message.id = message.id or f"lc_run-{time.monotonic_ns()}"
    return message


def _answer(value: Any) -> outline.Answer:
    generations: list[Any]
    if isinstance(value, ChatResult):
        generations = value.generations[:1]
        made = (call for each in generations for call in getattr(each.message, "tool_calls", ()))
        calls = [(call["name"], json.dumps(call["args"], default=lambda _: None)) for call in made]
    else:
        generations = value if type(value) is list else []
        calls = joined(generations)
    return outline.Answer("".join([generation.text for generation in generations]), tuple(calls))


async def _queue(
    io: BlockingIO, here: CallContext, send: Callable[[], Any], limiter: Any, args: Any, kwargs: Any
) -> Any:
    began = here.step.run.recorder.now()
    try:
        return await io.call(send)
    finally:
        here.step.queued(here.step.run.recorder.now() - began)


def install() -> None:
    def tap_model(cls: type) -> None:
        for name in ("_generate", "_agenerate"):
            patching.tap(cls, name, partial(_describe, False))
        for name in ("_stream", "_astream"):
            patching.tap_stream(cls, name, partial(_describe, True), is_async=name == "_astream")

    def tap_limiter(cls: type) -> None:
        for name in {"acquire", "aacquire"} & set(vars(cls)):
            patching.tap_with(cls, name, _queue)

    patching.for_subclasses(BaseChatModel, tap_model)
    patching.for_subclasses(BaseRateLimiter, tap_limiter)
