"""An early answer is taken only for the very same request."""

import sys

import pytest
from langchain_core.messages import HumanMessage

from stepwise.calls import keys
from stepwise.run.state import Step
from tests.support import forked
from tests.support.harness import synchronous, two_ways, unseen
from tests.support.server import another_endpoint, server
from tests.support.steps import Library, Plan, Verdict, ask, chat, llm, row, say

PROMPT = [HumanMessage("b why", id="first")]


def swapped(foreseen, real):
    """A graph whose second request changes behind the scout's back."""

    def build():
        chosen = list(foreseen)

        @unseen
        def swap():
            chosen[:] = real

        return row(say("a"), lambda s: swap(), lambda s: {"b": repr(chosen[0].invoke(chosen[1]))})

    return build


@two_ways
@pytest.mark.parametrize(
    ("foreseen", "real"),
    [
        pytest.param(llm, chat(model="other"), id="model"),
        pytest.param(llm, chat(api_key="other-key"), id="credentials"),
        pytest.param(llm, chat(base_url=another_endpoint()), id="endpoint"),
        pytest.param(llm, chat(temperature=0.3), id="parameter"),
        pytest.param(llm, llm.bind(stop=["."]), id="stop"),
        pytest.param(llm.bind(seed=1), llm.bind(seed=True), id="equal_but_of_another_type"),
        pytest.param(llm.bind_tools([Plan]), llm.bind_tools([Plan, Verdict]), id="tools"),
        pytest.param(llm.with_structured_output(Plan), llm.with_structured_output(Verdict), id="schema"),
    ],
)
def test_a_request_that_differs_is_sent_again(same, foreseen, real):
    same(swapped([foreseen, PROMPT], [real, PROMPT]), together="a b", extra=1)


@two_ways
@pytest.mark.parametrize("prompt", [[("system", "b why")], [HumanMessage("b why", name="ada")]], ids=["role", "name"])
def test_a_message_that_differs_is_sent_again(same, prompt):
    same(swapped([llm, PROMPT], [llm, prompt]), together="a b", extra=1)


@two_ways
def test_equal_requests_built_differently_have_one_key(same):
    foreseen = [chat().bind(seed=1, top_p=0.5), PROMPT]
    real = [chat().bind(top_p=0.5).bind(seed=1), [HumanMessage("b why", id="second")]]
    same(swapped(foreseen, real), together="a b")


def test_asking_three_times_gives_three_samples(same):
    same(row(lambda state: {"a": [ask("vote now") for _ in range(3)]}), together="vote vote vote")


@synchronous
def test_all_three_samples_overlap_when_the_scout_sends_before_the_real_run(same, monkeypatch):
    arrive = Step.arrive

    def late(step, *arguments):
        server.traffic.wait(lambda: len(server.traffic.log) >= 2)
        return arrive(step, *arguments)

    monkeypatch.setattr(Step, "arrive", late)
    same(row(lambda state: {"a": [ask("vote now") for _ in range(3)]}), together="vote vote vote")


@two_ways
def test_two_retrievers_of_one_name_are_not_merged(same):
    one, other = Library(name="books"), Library(name="books", shelf="annex")
    graph = row(say("a"), lambda state: {"b": one.invoke("b why"), "c": other.invoke("b why")})
    assert same(graph, together="a b b").traffic.labels("read") == ["b", "b"]


def test_another_process_gives_the_same_key(monkeypatch, capsys):
    """With fresh message ids, options in another order, and another hash seed."""
    script = """
import sys, uuid
from langchain_core.messages import HumanMessage
from langchain_openai import ChatOpenAI
from stepwise.libraries.chat_models import ChatCall
model = ChatOpenAI(model="m", api_key="k", base_url="http://127.0.0.1:9/v1")
options = {name: 1 for name in sys.argv[1:]}
print(ChatCall(model, [HumanMessage("hi", id=str(uuid.uuid4()))], None, options, streamed=False).key(None).hex())
"""
    monkeypatch.setattr(sys, "argv", ["-c", "seed", "n"])
    exec(script, {})
    assert capsys.readouterr().out == forked.script(script, "n", "seed") != forked.script(script, "seed")


def test_data_that_changes_while_it_is_keyed_does_not_keep_the_other_contents_key(monkeypatch):
    data, key_of = {"user": "ada, whom no other test names"}, keys.key_of

    def overtaken(value):
        data["user"] = "bob"  # as another thread may
        return key_of(value)

    with monkeypatch.context() as patched:
        patched.setattr(keys, "key_of", overtaken)
        keys.quick_digest(data)
    bobs = keys.quick_digest(data)
    data["user"] = "ada, whom no other test names"
    assert keys.quick_digest(data) != bobs
