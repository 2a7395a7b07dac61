"""From runs with no settings to a suggestion, and from accepting it to calls that overlap."""

import json
import os
import socket
import sqlite3
import time
from contextlib import closing

import httpx
import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import END, START, StateGraph
from langgraph.types import Command, interrupt

import stepwise
from stepwise.cli.app import app
from stepwise.graph.explain import explain
from stepwise.lookahead.rehearsal import rehearse
from stepwise.lookahead.rehearsal.allowance import ALLOWANCE
from stepwise.report.suggest import suggestion
from stepwise.trace import rehearsals, store
from stepwise.trace.model import Needs
from tests.support.harness import compare
from tests.support.server import URL, server
from tests.support.steps import State, ask, decide, look, row, say, search, search_url, write

pytestmark = pytest.mark.rehearsed
SEARCHES = f"GET {URL}/search?*"


@pytest.fixture(autouse=True)
def any_gain_counts(tmp_path, monkeypatch):
    """So that a busy machine changes no result. Every call that a test expects to gain from is `slow`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(suggestion, "LEAST_SHARE", 0)
    monkeypatch.setattr(rehearse, "CPU_S", 30)
    monkeypatch.setattr(rehearse, "BUSY", float("inf"))
    ALLOWANCE.reset()


@pytest.fixture
def command(capsys):
    def run(*arguments):
        capsys.readouterr()
        app([*arguments], standalone_mode=False)
        return capsys.readouterr().out

    return run


def record(builder, runs=2, name="graph", **options):
    graph = stepwise.wrap(builder.compile(name=name), **options)
    for number in range(runs):
        server.expect(slow="a b c d")
        graph.invoke({"question": f"question {number}"})
        assert store.flush(60)


def offered(command):
    return {each["value"]: each for each in json.loads(command("suggest", "--json"))["suggestions"]}


@pytest.mark.parametrize("mode", ["on", "observe"])
def test_a_request_is_offered_and_accepting_it_makes_the_calls_overlap(command, mode, home):
    graph = row(say("a"), look("b"), say("c", "b"), say("d", "c"))
    record(graph, mode=mode)
    found = offered(command)[SEARCHES]
    assert (found["setting"], found["requires"]) == ("read_only", [])
    assert "change nothing" in found["risk"] and "step2" in found["evidence"]
    assert SEARCHES in command("show", "--json")
    assert "question" not in "".join(file.read_text() for file in home.glob("rehearsals/*"))

    command("suggest", "--accept", found["id"])
    compare("invoke", graph, together="a b")
    assert SEARCHES not in offered(command)


def test_nothing_is_offered_where_each_call_needs_the_last(command):
    record(row(say("a"), look("b", "a"), say("c", "b")))
    assert offered(command) == {}


def test_a_branch_that_always_goes_one_way_is_worth_a_guess(command):
    def answer(state):
        return {"b": ask(f"b {state['question']}") if state["a"] else None}

    builder = StateGraph(State).add_node("judge", decide("a")).add_node(answer).add_edge(START, "judge")
    record(builder.add_conditional_edges("judge", lambda state: "answer" if state["a"] else END, ["answer", END]))
    (found,) = offered(command).values()
    assert (found["setting"], found["value"]) == ("speculate", True)


def kept_rehearsal(home):
    (loaded, *_) = store.runs(home)
    shape = rehearsals.RunShape(loaded.trace)
    return shape, rehearsals.load(home, shape)


def test_a_rehearsal_follows_the_run_through_a_router_whose_sides_make_the_same_calls(home):
    builder = StateGraph(State).add_node("judge", decide("a")).add_node("answer", say("c")).add_edge(START, "judge")
    builder.add_node("wait", lambda state: time.sleep(60)).add_node("go", lambda state: None)
    builder.add_conditional_edges("judge", lambda state: "go" if state["a"] else "wait")
    record(builder.add_edge("wait", "answer").add_edge("go", "answer"), runs=1)
    shape, rehearsal = kept_rehearsal(home)
    assert [span.name for span in shape.spans if span.kind == "step"] == ["answer", "go", "judge"]
    (guessing,) = [variant for variant in rehearsal.variants if variant.speculate]
    assert list(guessing.needs.values()) == [Needs(), Needs()]  # the sleep on the other side would hold the second


def test_a_call_waits_for_every_check_before_it(home):
    def gather(state):
        for topic in "abc":
            httpx.get(search_url(f"{topic} {state['question']}")).raise_for_status()

    record(row(gather), runs=1)
    _, rehearsal = kept_rehearsal(home)
    assert [len(needs.after) for needs in rehearsal.variants[0].needs.values()] == [0, 1, 2]


def article(title):
    found = search(title)
    return article(found) if found == "moved" else found


def test_a_function_whose_helper_sends_its_requests_is_offered(command):
    record(row(lambda state: {"c": [article(f"{topic} {state['question']}") for topic in "ab"]}), runs=1)
    assert offered(command)[f"{__name__}.article"]["requires"] == []


def ping():
    socket.create_connection(server.server_address).close()


def keep_note():
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute("create table notes (text)")


def test_a_function_is_offered_unless_it_writes(command):
    def after(helper):
        def second(state):
            helper()
            return say("b")(state)

        return row(say("a"), second)

    assert {each.fix for each in explain(after(keep_note).compile()).decisions} == {None}
    assert any(each.fix for each in explain(after(ping).compile()).decisions)
    record(after(keep_note), runs=1)
    advice = json.loads(command("suggest", "--json"))
    assert (advice["suggestions"], [each["subject"] for each in advice["withheld"]]) == ([], [f"{__name__}.keep_note"])

    record(after(ping), runs=1, name="another")
    assert offered(command)[f"{__name__}.ping"]["setting"] == "harmless"


def settle(order):
    os.getpriority(os.PRIO_PROCESS, 0)  # code that is not understood, which a fix would declare
    write(f"b {order}")


def test_no_command_offers_what_was_seen_to_write(command):
    graph = row(say("a"), lambda state: {"b": settle(state["question"])}, say("c"))
    record(graph, runs=1)
    printed = [command(name, "--json") for name in ("show", "audit")]
    explained = explain(graph.compile()).decisions
    assert "not-understood" in printed[0] and "not-understood" in [each.code for each in explained]
    assert [text for text in [*printed, repr(explained)] if "harmless=" in text or "read_only=" in text] == []
    assert offered(command) == {}


def test_no_command_offers_what_stands_behind_an_approval(command):
    def approve(state):
        return {"e": interrupt("Go on?")}

    builder = row(approve, say("a"), lambda state: {"b": search("b why")}, say("c"))
    graph, config = stepwise.wrap(builder.compile(checkpointer=InMemorySaver())), {"configurable": {"thread_id": "1"}}
    server.expect(slow="a b c")
    graph.invoke({"question": "why"}, config)
    graph.invoke(Command(resume=True), config)
    assert store.flush(60)
    advice = json.loads(command("suggest", "--json"))
    assert [each["value"] for each in advice["suggestions"] if each["setting"] == "read_only"] == []
    assert (SEARCHES, "it stands behind an approval") in [
        (each["subject"], each["reason"]) for each in advice["withheld"]
    ]
    assert "read_only=" not in command("show", "--json") + command("audit", "--json")
