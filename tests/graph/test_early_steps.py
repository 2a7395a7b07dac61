"""A step that runs early as a whole, as it sleeps or is read-only, has the input and the effect it has in its turn."""

import functools
import time
from typing import Any

from langchain_core.messages import AIMessage
from langgraph.graph import MessagesState
from pydantic import BaseModel, field_validator

import stepwise
from tests.support.harness import compare
from tests.support.steps import ask, row, search


class Counted(BaseModel):
    count: int = 0
    a: Any = None
    b: Any = None


class Tidied(BaseModel):
    question: str = ""
    a: Any = None
    b: Any = None

    @field_validator("question")
    @classmethod
    def tidy(cls, question):
        return question.strip().lower()


def slow(state):
    time.sleep(0.08)
    return {"a": 1}


def test_a_step_sees_the_values_that_the_schema_coerced():
    def double(state):
        time.sleep(0.01)
        return {"b": state.count * 2}

    compare("invoke", row(slow, double, schema=Counted), given={"count": "3"})


def test_a_step_sees_the_values_that_a_validator_made():
    @stepwise.read_only
    def find(state):
        return {"b": search("b " + state.question)}

    graph = row(lambda state: {"a": ask("a why")}, find, schema=Tidied)
    compare("invoke", graph, given={"question": " WHY "}, linger="a b", extra=1)


def test_a_key_removed_from_a_returned_state_is_not_written_again():
    def drop_the_log(state):
        time.sleep(0.01)
        state.pop("log")
        state["b"] = 1
        return state

    compare("invoke", row(slow, drop_the_log), given={"question": "why", "log": ["first"]})


def test_messages_that_a_step_hands_back_are_not_added_twice():
    def first(state):
        ask("a why")
        return {"messages": [("user", "more")]}

    @stepwise.read_only
    def extend(state):
        return {"messages": state["messages"] + [AIMessage(str(search("b why")))]}

    compare("invoke", row(first, extend, schema=MessagesState), given={"messages": [("user", "hi")]}, linger="a b")


def test_a_step_hands_on_the_real_object_and_not_a_copy():
    def alias(state):
        time.sleep(0.02)
        return {"b": state["items"]}

    def append(state):
        state["b"].append("new")
        return {"c": len(state["items"])}

    compare("invoke", row(slow, alias, append))


def test_steps_change_a_cached_object_in_their_order():
    class Stats:
        def __init__(self):
            self.order = []

    def build():
        @functools.lru_cache
        def stats():
            return Stats()

        def first(state):
            time.sleep(0.08)
            stats().order.append(1)
            return {"a": 1}

        def second(state):
            time.sleep(0.01)
            stats().order.append(2)
            return {"b": 1}

        def report(state):
            print("done")
            return {"c": list(stats().order)}

        stats()
        return row(first, second, report)

    compare("invoke", build)
