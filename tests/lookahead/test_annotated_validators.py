"""Validators that a field's annotation brings. None runs early, and no request leaves without its effect."""

from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple, NewType

import pytest
from annotated_types import Predicate
from langchain_core.tools import tool
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    WrapValidator,
    create_model,
    field_validator,
)
from pydantic_core import core_schema
from typing_extensions import TypeAliasType, TypedDict

from tests.support.harness import compare
from tests.support.steps import ask, row, say


def mask(text):
    return text.replace("why", "masked")


def shout(text):
    return text.upper()


def refuse(text):
    if text:
        raise ValueError("it must not leave")
    return text


Masked = Annotated[str, AfterValidator(mask)]


class MaskedText(str):
    @classmethod
    def __get_pydantic_core_schema__(cls, source, handler):
        return core_schema.no_info_after_validator_function(mask, core_schema.str_schema())


class Masking:
    def __get_pydantic_core_schema__(self, source, handler):
        return core_schema.no_info_after_validator_function(mask, handler(source))


class Fields(TypedDict):
    text: Masked


class Postponed(TypedDict):
    """As under `from __future__ import annotations`."""

    text: "Masked"


class PostponedInside(TypedDict):
    texts: list["Masked"]


@dataclass
class PostponedRecord:
    text: "Masked"


class PostponedCall(TypedDict):
    text: "Annotated[str, AfterValidator(mask)]"


class PostponedLambda(TypedDict):
    text: "Annotated[str, AfterValidator(lambda text: 'masked')]"


class PostponedPlain(TypedDict):
    text: "Annotated[str, Field(description='mask'), 'Masked']"


def asks_through(hint, given):
    form = create_model("Form", value=(hint, ...))
    return lambda state: {"b": ask(f"b {form(value=given(state['question'])).value}")}


EVALUATED = {
    "after": Masked,
    "before": Annotated[Any, BeforeValidator(mask)],
    "in order": Annotated[str, BeforeValidator(shout), BeforeValidator(mask), AfterValidator(mask)],
}
NOT_EVALUATED = {
    "plain": (Annotated[str, PlainValidator(mask)], str),
    "wrap": (Annotated[str, WrapValidator(lambda text, inner: mask(inner(text)))], str),
    "optional": (Masked | None, str),
    "list": (list[Masked], lambda text: [text]),
    "typed dict": (Fields, lambda text: {"text": text}),
    "quoted": (Postponed, lambda text: {"text": text}),
    "quoted inside": (PostponedInside, lambda text: {"texts": [text]}),
    "quoted in a dataclass": (PostponedRecord, lambda text: {"text": text}),
    "quoted call": (PostponedCall, lambda text: {"text": text}),
    "quoted lambda": (PostponedLambda, lambda text: {"text": text}),
    "quoted in an alias": (TypeAliasType("Texts", list["Masked"]), lambda text: [text]),
    "alias": (TypeAliasType("Alias", Masked), str),
    "new type": (NewType("New", Masked), str),
    "class": (MaskedText, str),
    "metadata": (Annotated[str, Masking()], str),
}


@pytest.mark.parametrize("name", EVALUATED)
def test_a_call_goes_early_with_what_they_make_of_its_text(name):
    compare("invoke", row(say("a"), asks_through(EVALUATED[name], str)), together="a b")


@pytest.mark.parametrize("name", NOT_EVALUATED)
def test_or_else_it_waits(name):
    compare("invoke", row(say("a"), asks_through(*NOT_EVALUATED[name])), apart="a b")


def test_a_quoted_type_with_no_validator_is_no_obstacle():
    compare("invoke", row(say("a"), asks_through(PostponedPlain, lambda text: {"text": text})), together="a b")


def test_a_quoted_annotation_is_never_evaluated(capsys):
    class Record(NamedTuple):
        text: "Annotated[str, print('evaluated')]"

    compare("invoke", row(say("a"), lambda state: {"b": ask(f"b {Record(state['question']).text}")}), together="a b")
    assert "evaluated" not in capsys.readouterr().out


class TwoBefore(BaseModel):
    value: str

    @field_validator("value", mode="before")
    @classmethod
    def second(cls, text):
        return mask(text)

    @field_validator("value", mode="before")
    @classmethod
    def first(cls, text):
        return text.lower()


class CheckedDefault(BaseModel):
    value: Masked = Field("why", validate_default=True)


class Stripped(BaseModel):
    model_config = ConfigDict(str_strip_whitespace=True)
    value: str = ""
    values: list[str] = []


class Rechecked(BaseModel, revalidate_instances="always"):
    value: Annotated[str, AfterValidator(lambda text: f"{text}!")]


class HoldsRechecked(BaseModel):
    inner: Rechecked


AS_PYDANTIC_HAS_IT = {
    "the last before-validator first": lambda state: TwoBefore(value="WHY").value,
    "a validated default": lambda state: CheckedDefault().value,
    "text options": lambda state: Stripped(value=" x ").value,
    "text options in a partly known list": lambda state: Stripped(values=[" x ", state["a"]]).values[0],
    "an instance that is validated again": lambda state: HoldsRechecked(inner=Rechecked(value="x")).inner.value,
}


@pytest.mark.parametrize("name", AS_PYDANTIC_HAS_IT)
def test_no_request_leaves_with_a_value_that_pydantic_would_change(name):
    value = AS_PYDANTIC_HAS_IT[name]
    compare("invoke", row(say("a"), lambda state: {"b": ask(f"b {value(state)}|")}), linger="a")


class Inner(BaseModel):
    text: str

    @field_validator("text")
    @classmethod
    def check(cls, text):
        return refuse(text)


REFUSING = {
    "after": (Annotated[str, AfterValidator(refuse)], str),
    "predicate": (Annotated[str, Predicate(lambda text: not text)], str),
    "inner model": (Inner | None, lambda text: {"text": text}),
    "inner models": (list[Inner], lambda text: [{"text": text}]),
}


@pytest.mark.parametrize("key", ["question", "a"], ids=["known", "pending"])
@pytest.mark.parametrize("name", REFUSING)
def test_one_that_refuses_holds_the_calls_after_it(name, key):
    hint, given = REFUSING[name]
    form = create_model("Form", value=(hint, ...))
    graph = row(say("a"), lambda state: {"b": bool(form(value=given(state[key])))}, say("c"))
    assert compare("invoke", graph, raises=ValueError, linger="a").traffic.labels() == ["a"]


class Note(BaseModel):
    text: str


@pytest.mark.parametrize("model", [Inner, Note])
@pytest.mark.parametrize("limit", [{"min_length": 2}, {"max_length": 0}])
def test_a_limit_that_a_list_of_models_breaks_holds_the_calls_after_it(model, limit):
    form = create_model("Form", value=(list[model], Field(**limit)))
    graph = row(say("a"), lambda state: {"b": bool(form(value=[model(text="")]))}, say("c"))
    assert compare("invoke", graph, raises=ValueError, linger="a").traffic.labels() == ["a"]


class Notes(BaseModel):
    notes: list[Note] = []
    title: str = Field("", frozen=True)


@pytest.mark.parametrize(
    "fails", [lambda: Notes(notes=[Stripped()]), lambda: setattr(Notes(), "title", "x")], ids=["class", "frozen"]
)
def test_so_does_a_model_of_another_class_or_a_frozen_field(fails):
    graph = row(say("a"), lambda state: {"b": bool(fails())}, say("c"))
    assert compare("invoke", graph, raises=ValueError, linger="a").traffic.labels() == ["a"]


def test_they_apply_to_a_tools_arguments():
    @tool
    def send(text: Masked) -> str:
        """Send it."""
        return ask(f"b {text}")

    compare("invoke", row(say("a"), lambda state: {"b": send.invoke({"text": state["question"]})}), together="a b")


class Form(BaseModel):
    question: Masked = ""
    items: list = []
    kept: list[Inner] | None = None
    a: Any = None
    b: Any = None


def test_and_to_a_graphs_state():
    def first(state):
        return {"a": ask("a go"), "kept": [Inner(text="")]}

    compare("invoke", row(first, lambda state: {"b": ask(f"b {state.question}")}, schema=Form), together="a b")
