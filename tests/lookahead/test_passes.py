"""Which evaluations a run is spared, and that sparing them loses no early call."""

from collections import Counter
from typing import Annotated

import pytest
import requests
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.graph.message import add_messages

from stepwise.lookahead.simulate import memo
from stepwise.lookahead.simulate.evaluator import RunEvaluator
from tests.support.harness import GUESSING, compare, two_ways
from tests.support.steps import SEARCHES, State, ask, chat, llm, row, say, search_url


@pytest.fixture
def evaluations(monkeypatch):
    """How often each step was evaluated to its end before it began."""
    counts, evaluate = Counter(), memo._evaluate

    def counting(r, *arguments):
        evaluation = evaluate(r, *arguments)
        counts[r.task.uid[1]] += type(r) is RunEvaluator and not r.task.running
        return evaluation

    monkeypatch.setattr(memo, "_evaluate", counting)
    return counts


class Chat(State, total=False):
    messages: Annotated[list, add_messages]


def reply(state):
    return {"messages": [llm.invoke(state["messages"]), HumanMessage("more")]}


def chat_of(*steps):
    return row(*steps, schema=Chat), {"question": "usual", "messages": [HumanMessage("a start", id="first")]}


def test_a_step_that_still_waits_is_not_evaluated_again_at_each_answer(evaluations):
    graph, given = chat_of(*[reply] * 8)
    compare("invoke", graph, given=given, unhurried=True)
    assert 1 <= evaluations["step8"] <= 4  # once on a quiet machine, where each answer would make it seven


def test_a_call_goes_early_when_its_answer_comes_after_skipped_passes():
    graph = row(say("a"), say("b", "a"), say("c", "b"), say("d", "c"), say("e", "c"))
    compare("invoke", graph, together="d e", unhurried=True)


other = chat(model="other")


def ask_another_model(state):
    return {"b": other.invoke(f"b {state['question']}").content + state["a"]}


@two_ways
def test_a_skipped_pass_does_not_repeat_a_call_that_was_held_back_until_the_run_sent_it(same):
    same(row(say("a"), ask_another_model, say("c", "b")), linger="a b", apart="a b")


def test_a_call_goes_early_once_the_message_that_it_uses_has_come():
    def about_the_second_reply(key):
        return lambda state: {key: ask(f"{key} {state['messages'][3].content}")}

    graph, given = chat_of(reply, reply, about_the_second_reply("b"), about_the_second_reply("c"))
    compare("invoke", graph, given=given, together="b c", unhurried=True)


def test_a_step_that_hands_on_a_pending_message_replaces_the_real_one():
    def retouch(state):
        copy = state["messages"][1].model_copy(update={"content": "redacted"})
        return {"messages": [copy], "c": ask(f"c {state['messages'][3].content}")}

    def count(state):
        return {"d": ask(f"d {sum(isinstance(each, AIMessage) for each in state['messages'])}")}

    graph, given = chat_of(reply, reply, retouch, count)
    compare("invoke", graph, given=given, unhurried=True)


def test_a_failed_check_is_seen_although_guesses_had_covered_the_step():
    def checked(query):
        reply = requests.get(search_url(query), timeout=30)
        if reply.status_code != 200:
            raise LookupError(query)
        return reply.json()

    def collect(state):
        found = [checked(f"{item} {state['question']}") for item in "ab"]
        return {"a": [ask(f"c {found}"), ask(f"d {found}")]}

    options = GUESSING | {"read_only": [SEARCHES]}
    compare("invoke", row(collect), options=options, together=["a b", "c d"])
    seen = compare(
        "invoke", row(collect), options=options, together="a b", failures={"a": [404]}, raises=LookupError, extra=1
    )
    assert not seen.traffic.keys("model")
