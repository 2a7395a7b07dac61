"""LangChain's data: messages, documents, prompts and output parsers."""

from __future__ import annotations

import inspect
import json
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.output_parsers import BaseLLMOutputParser
from langchain_core.outputs import ChatGeneration, Generation
from langchain_core.prompt_values import PromptValue
from langchain_core.utils.json import parse_json_markdown

from stepwise.libraries import clients, openings
from stepwise.libraries.runnables import Mode, run, runnable
from stepwise.scout import attributes, calling, containers, objects
from stepwise.scout.callbacks import calls_back
from stepwise.scout.kinds import DATA_CLASSES, DICTS, builds_plainly, is_instance, lookup, unknown_of
from stepwise.scout.knowledge import READ_SOURCE, add, knows, pure, under
from stepwise.scout.known.models import validate
from stepwise.scout.known.output import shows
from stepwise.scout.reader import Reader
from stepwise.scout.values import MISSING, Awaitable, Needs, NotUnderstood, Own, Pending, Raised, Unknown

_DATA = [
    f"langchain_core.{package}." for package in ("messages", "documents.base", "prompts", "prompt_values", "outputs")
]
DATA_CLASSES += _DATA


def pending_message(cls: type[BaseMessage], needs: Needs, **fields: Any) -> Unknown:
    """A message that has not arrived. Its id has an identity, so that removing it by id is understood."""
    kind = cls.model_fields["type"].default
    return Unknown(
        cls, needs, fields={"id": Unknown(str, needs), "type": kind, "content": Unknown(None, needs)} | fields
    )


def _data(r: Reader, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    if not isinstance(function, type):
        if function.__name__ in ("append", "extend", "__setattr__"):  # they change their object
            return READ_SOURCE
        if function.__name__ == "save":
            return r.effect("effect", "it writes a prompt to a file")
        if inspect.iscoroutinefunction(function):
            twin = function.__globals__.get(function.__name__[1:]) or lookup(type(args[0]), function.__name__[1:])
            return Awaitable(lambda: calling.call(r, twin, args, kwargs))
        if function.__name__ == "__init__":
            return objects.fill_model(
                r, args[0], **dict(zip(_first_field(type(args[0])), args[1:], strict=False)), **kwargs
            )
        textual = function.__name__ in (
            "format",
            "to_string",
            "text",
            "pretty_repr",
            "get_buffer_string",
            "format_document",
        )
        return r.native(function, args, kwargs, str if textual else None)
    if issubclass(function, dict):
        return calling.call(r, dict, args, kwargs)
    result = r.native(function, args, kwargs, function)
    if type(result) is Unknown:
        given = dict(zip(_first_field(function), args, strict=False)) | kwargs
        if issubclass(function, BaseMessage):
            return pending_message(function, result.needs, **({"id": None} | given))
        result.fields = given
    return result


def _first_field(cls: type) -> list[str]:
    return (
        ["content"]
        if issubclass(cls, BaseMessage)
        else ["page_content"]
        if hasattr(cls, "model_fields") and "page_content" in cls.model_fields
        else []
    )


add(_data, *(f"{prefix}*" for prefix in _DATA))
shows(
    *under(
        "langchain_core",
        "messages.base.BaseMessage.pretty_print prompts.chat.BaseChatPromptTemplate.pretty_print",
    )
)
calls_back("langchain_core.messages.utils.trim_messages", kind=list)


def _count_tokens(r: Reader, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    try:
        args, kwargs = r.real((args, kwargs), carry=True)  # it only reads the schemas of any tools
    except Pending as pending:
        return Unknown(int, pending.needs)
    return r.attempt(function, *args, **kwargs)


add(_count_tokens, "langchain_core.messages.utils.count_tokens_approximately")


def _template(r: Reader, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Parsing a template is slow beside the rest of a step, so it is done once."""
    try:
        r.real((args, kwargs))
    except Pending as pending:
        return Unknown(args[0], pending.needs)
    return clients.build(r, function, args, kwargs)


add(
    _template,
    *under(
        "langchain_core.prompts",
        "chat.ChatPromptTemplate.from_messages chat.ChatPromptTemplate.from_template "
        "prompt.PromptTemplate.from_template",
    ),
)


@knows(
    "langchain_core.prompts.chat.ChatPromptTemplate.partial",
    "langchain_core.prompts.base.BasePromptTemplate.partial",
)
def _partial(r: Reader, prompt: Any, /, **values: Any) -> Any:
    if type(prompt) is Unknown:
        return Unknown(prompt.kind, r.needs(prompt, values))
    names = sorted(set(prompt.input_variables) - set(values))
    return objects.shallow_copy(
        r, prompt, input_variables=names, partial_variables={**prompt.partial_variables, **values}
    )


@runnable("langchain_core.prompts.base.BasePromptTemplate")
def _prompt(r: Reader, prompt: Any, value: Any, mode: Mode, kwargs: dict[str, Any]) -> Any:
    """Only the variables that it names matter, so a whole state may be passed to it."""
    if type(value) in DICTS and type(prompt) is not Unknown:
        names = (*prompt.input_variables, *prompt.optional_variables, *prompt.partial_variables)
        found = {name: containers.find(r, value, name) for name in names}
        if vars(prompt).get("template_format", "f-string") == "f-string":
            value = {name: part for name, part in found.items() if part is not MISSING}
        if late := {k: v for k, v in prompt.partial_variables.items() if callable(v) or isinstance(v, Own)}:
            filled = {name: calling.call(r, function, [], {}) for name, function in late.items()}
            prompt = objects.shallow_copy(r, prompt, partial_variables=prompt.partial_variables | filled)
    result = r.native(
        lambda prompt, value: prompt._format_prompt_with_error_handling(value),
        [prompt, value],
        {},
        PromptValue,
    )
    if type(result) is Unknown and r.context.get("warms"):
        result.fields = {openings.LEADING: openings.leading_of(r, prompt, value)}
    return result


_PARSERS = "langchain_core.output_parsers"
pure(*under(_PARSERS, "string.StrOutputParser list.CommaSeparatedListOutputParser"))
clients.builds(*under(_PARSERS, "json.JsonOutputParser pydantic.PydanticOutputParser"))
clients.builds(*under(f"{_PARSERS}.openai_tools", "PydanticToolsParser JsonOutputToolsParser JsonOutputKeyToolsParser"))


def _only_parses(parser: Any) -> bool:
    """Other parsers, such as `OutputFixingParser`, may call a model."""
    providers = ("core", "openai", "anthropic", "aws", "google_genai")
    return type(parser).__module__.startswith(tuple(f"langchain_{name}." for name in providers))


def _schemas(parser: Any) -> list[Any]:
    return [schema for schema in (vars(parser).get("pydantic_object"), *vars(parser).get("tools", ())) if schema]


def _parser_method(r: Reader, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    parser, name = args[0] if args else None, function.__name__
    if not isinstance(function, type) and "." not in function.__qualname__:
        return r.native(function, args, kwargs)
    if not is_instance(parser, BaseLLMOutputParser) or not _only_parses(parser):
        return READ_SOURCE
    if name == "get_format_instructions":
        return clients.build(r, function, args, kwargs)
    if not all(map(builds_plainly, _schemas(parser))):
        if name != "parse" or len(args) != 2:
            raise NotUnderstood("the validators of a parser's schema")
        return _validated(r, parser, args[1])
    result = r.native(lambda *args, **kwargs: function(parser, *args, **kwargs), args[1:], kwargs)
    return _parsed(parser, result.needs) if type(result) is Unknown else result


def _validated(r: Reader, parser: Any, value: Any) -> Any:
    """For a schema with validators, the library only finds the data, and the validators are read."""
    schema, *others = _schemas(parser)
    if others or not vars(parser).get("first_tool_only", True):
        raise NotUnderstood(f"the validators of {schema.__name__}")

    def find(value: Any) -> Any:
        if "tools" in vars(parser):
            return value.tool_calls[0]["args"]
        return parse_json_markdown(value if isinstance(value, str) else value.text)

    try:
        data = r.native(find, [value], {}, dict)
        return validate(r, schema, data)
    except Raised:
        return r.effect("not-understood", f"an answer does not fit {schema.__name__}")


def _parsed(parser: Any, needs: Needs) -> Unknown:
    name, schemas = type(parser).__name__, _schemas(parser)
    if name.startswith("Pydantic") and len(schemas) == 1 and vars(parser).get("first_tool_only", True):
        return unknown_of(schemas[0], needs)
    return Unknown(str if name == "StrOutputParser" else None, needs)


add(_parser_method, f"{_PARSERS}.*")


@runnable(f"{_PARSERS}.base.BaseOutputParser", f"{_PARSERS}.base.BaseGenerationOutputParser")
def _parse(r: Reader, parser: Any, value: Any, mode: Mode, kwargs: dict[str, Any]) -> Any:
    if not _only_parses(parser):
        text = value if type(value) is str else attributes.get(r, value, "text")
        generation = objects.made(r, ChatGeneration, message=value, text=text)
        return calling.method(r, parser, "parse_result", [generation])
    if not all(map(builds_plainly, _schemas(parser))):
        return _validated(r, parser, value)

    def parse(value: Any) -> Any:
        return parser.parse_result(
            [ChatGeneration(message=value) if isinstance(value, BaseMessage) else Generation(text=value)]
        )

    risks, result = r.risks, r.native(parse, [value], {})
    if type(result) is not Unknown:
        return result
    # A schema that the provider enforces fails only as the call itself may.
    r.risks = r.risks if type(parser).__name__ in ("JsonOutputParser", "PydanticOutputParser") else risks
    return _parsed(parser, result.needs)


@runnable("langchain_openai.chat_models.base._RefusalCheckedParser")
def _checked(r: Reader, this: Any, value: Any, mode: Mode, kwargs: dict[str, Any]) -> Any:
    if is_instance(value, AIMessage) and value.additional_kwargs.get("refusal"):
        raise NotUnderstood("a refusal")
    return run(r, this.parser, value, mode)


def _structured(r: Reader, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    schema = kwargs["schema"]
    if type(args[0]) is Unknown:
        return unknown_of(schema, args[0].needs)
    if not builds_plainly(schema):  # an early answer is not validated yet
        return validate(r, schema, r.native(lambda message: json.loads(message.text), args[:1], {}))
    return r.native(function, args, kwargs)


add(_structured, "langchain_openai.chat_models.base._oai_structured_outputs_parser")
pure("langchain_core.utils.json.*", "langchain_core.utils.utils.convert_to_secret_str")
clients.builds(*under("langchain_core.utils.function_calling", "convert_to_openai_tool convert_to_openai_function"))
