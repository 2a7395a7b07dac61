"""Graphs that each hold one fault, and one that holds none. Every call goes to the stand-in."""

import sqlite3
from contextlib import closing
from itertools import count

from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.tools import tool
from langgraph.graph import StateGraph
from langgraph.types import RetryPolicy
from typing_extensions import TypedDict

from tests.support.steps import State, ask, chat, decide, embeddings, library, llm, row, say, search, write

MANUAL = " ".join(f"Rule {number}: refunds over {number * 7} need a second look." for number in range(105))
patient = chat(max_retries=2)
tickets = count(1000, 37)


class Reply(TypedDict):
    b: str


@tool
def lookup(query: str):
    """Search the help centre."""
    return search(query)


def clean():
    """Each call needs the one before, and sends little."""

    def gather(state):
        return {"items": [page.page_content for page in library.invoke(f"find {state['a']}")]}

    return row(say("a"), gather, say("b", "items"), say("c", "b"))


def independent():
    return row(say("a"), say("b"))


def held():
    def second(state):
        write(f"noted {state['a']}")
        return {"b": ask(f"b {state['question']}")}

    return row(say("a"), second)


def repeated():
    def fetch(key):
        return lambda state: {key: library.invoke(f"a {state['question']}")}

    return row(fetch("a"), fetch("b"))


@tool
def balance(account: str):
    """Read a balance from a database that no tap sees."""
    with closing(sqlite3.connect(":memory:")) as database:
        return database.execute("SELECT length(?)", [account]).fetchone()[0]


def repeated_tool():
    return row(*(lambda state, key=key: {key: balance.invoke(state["question"])} for key in "ab"))


def client_retries():
    return row(lambda state: {"a": patient.invoke(f"a {state['question']}").content})


def step_retries():
    graph = StateGraph(State)
    graph.add_node("flaky", say("a"), retry_policy=RetryPolicy(initial_interval=0.05, retry_on=Exception))
    return graph.set_entry_point("flaky")


def own_retries():
    def stubborn(state):
        for _ in range(2):
            try:
                return {"a": ask(f"a {state['question']}")}
            except Exception:
                continue

    return row(stubborn)


def fixed():
    return row(decide("a"))


def long_system_prompt():
    return row(lambda state: {"a": llm.invoke([("system", MANUAL), ("user", state["question"])]).content})


def changing_prefix():
    return row(lambda state: {"a": ask(f"a Ticket {next(tickets)}. {MANUAL[:2500]} {state['question']}")})


def growing():
    def talk(state):
        messages = [("user", f"a {state['question']}")]
        for turn in range(5):
            messages += [llm.invoke(messages), ("user", f"page {turn}: {state['question']} " * 100)]
        return {"a": messages[-2].content}

    return row(talk)


def unused_tool():
    def answer(state):
        # The stand-in calls no tool straight after a tool's result.
        asked = AIMessage("", tool_calls=[{"name": "other", "args": {}, "id": "1"}])
        messages = [("user", f"a {state['question']}"), asked, ToolMessage("done", tool_call_id="1")]
        return {"a": llm.bind_tools([lookup]).invoke(messages).content}

    return row(answer)


def one_call():
    return row(say("a"))


def single_embeddings():
    return row(lambda state: {"a": [embeddings.embed_query(f"a {number}") for number in range(6)]})


def logged_inline():
    def grade(state):
        write(ask(f"b {state['a']}"))

    return row(say("a"), grade)


def summarised_inline():
    graph = StateGraph(State, output_schema=Reply)
    return graph.add_sequence([("reply", say("b")), ("remember", say("c", "b"))]).set_entry_point("reply")


def refuse(verdict):
    if verdict == "harmful":
        raise ValueError(verdict)


def guarded():
    def moderate(state):
        refuse(ask(f"b {state['a']}"))

    return row(say("a"), moderate)


@tool
def pay(account: str):
    """Pay a pound."""
    write(f"paid {account}")
    return "done"


def paid_twice():
    def settle(state):
        return {"a": [each.invoke(state["question"]) for each in (balance, pay, pay, balance)]}

    return row(settle)
