"""A request's body is the SDK's own, whether or not its walk over that body was spared."""

import datetime
import json
from typing import Annotated

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai import omit
from openai._utils import PropertyInfo, _transform, maybe_transform
from openai.types.chat import ChatCompletionMessage
from openai.types.chat.completion_create_params import CompletionCreateParamsNonStreaming as Chat
from typing_extensions import TypedDict

import stepwise
from tests.support.harness import compare
from tests.support.steps import aask, ask, row
from tests.support.watching import watch


class Card(TypedDict, total=False):
    card_id: Annotated[str, PropertyInfo(alias="cardID")]
    name: str


class Order(TypedDict, total=False):
    card: Card
    cards: list[Card]
    notes: dict[str, object]
    when: Annotated[str | datetime.date, PropertyInfo(format="iso8601")]


def in_a_run(work, **options):
    return stepwise.wrap(row(lambda state: {"a": work()}).compile(), **options).invoke({})["a"]


def check(bodies, hint):
    """Each is sent twice, so that the second time can use what the first showed."""
    bodies = [*bodies, *bodies]
    made = in_a_run(lambda: [maybe_transform(body, hint) for body in bodies])
    assert [*map(json.dumps, made)] == [json.dumps(maybe_transform(body, hint)) for body in bodies]


@pytest.fixture
def walks(monkeypatch):
    """One item for each part of a body that the SDK has gone through."""
    walked = []
    for name in "_transform_recursive", "_async_transform_recursive":
        walk = getattr(_transform, name)
        monkeypatch.setattr(_transform, name, lambda *args, walk=walk, **kw: walked.append(1) or walk(*args, **kw))
    return walked


KEYS = st.sampled_from(["card", "cards", "card_id", "name", "notes", "when"])
VALUES = st.recursive(
    st.sampled_from(["text", 1, 0.5, True, None]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=4,
)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(st.dictionaries(KEYS, VALUES | st.just(omit), max_size=3), max_size=8))
def test_any_json_comes_out_as_from_the_sdk(bodies):
    check(bodies, Order)


def test_a_key_that_is_kept_in_one_place_is_still_renamed_in_another():
    check([{"notes": {"card_id": "1"}}, {"card": {"name": "x"}}, {"card": {"card_id": "1"}}], Order)


def test_objects_are_still_converted_where_text_was_not():
    check([{"when": "now"}, {"when": datetime.date(2026, 1, 2)}], Order)
    said = {"role": "assistant", "content": "hi"}
    check([{"messages": [said]}, {"messages": [ChatCompletionMessage(**said)]}, {"messages": (said,)}], Chat)


def test_a_retry_would_not_see_a_later_change_to_the_callers_messages():
    body = {"messages": [{"role": "user", "content": "hi"}]}
    made = in_a_run(lambda: [maybe_transform(body, Chat) for _ in range(2)])[1]
    body["messages"][0]["content"] = "changed"
    assert made["messages"][0]["content"] == "hi"


async def asks(state):
    return {"a": await aask("a go")}


@pytest.mark.parametrize(("way", "step"), [("invoke", lambda state: {"a": ask("a go")}), ("ainvoke", asks)])
def test_the_walk_is_spared_in_a_run_and_nowhere_else(way, step, walks):
    compare(way, row(step))
    walks.clear()
    assert watch(stepwise.wrap(row(step).compile()), way).error is None and not walks
    assert watch(stepwise.wrap(row(step).compile(), mode="observe"), way).error is None and walks
