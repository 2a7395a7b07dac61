"""A rehearsal happens under the default settings, so the app must not notice it."""

import gc
import weakref

import pytest
from langchain_core.callbacks import BaseCallbackHandler
from langgraph.graph import START, StateGraph

import stepwise
from stepwise.lookahead.rehearsal import allowance, rehearse
from stepwise.lookahead.simulate import surveys
from stepwise.runtime import errors
from stepwise.trace import store
from tests.support.server import server
from tests.support.steps import State, decide, look, row, say

pytestmark = pytest.mark.rehearsed


@pytest.fixture(autouse=True)
def always_rehearsed(monkeypatch):
    monkeypatch.setattr(rehearse, "CPU_S", 30)
    monkeypatch.setattr(rehearse, "BUSY", float("inf"))
    monkeypatch.setattr(rehearse, "LEAST_SLACK_MS", 0)
    allowance.ALLOWANCE.reset()
    yield
    allowance.ALLOWANCE.reset()


def run(builder, *config, strict=True, **call):
    traffic = server.expect()
    stepwise.wrap(builder.compile(), strict=strict).invoke({"question": "why"}, *config, **call)
    assert store.flush(60)
    return traffic


def test_it_sends_nothing_calls_nothing_and_keeps_nothing(home):
    class Context:
        pass

    routed = []

    def route(state):
        routed.append(state["a"])
        return "yes" if state["a"] else "no"

    builder = StateGraph(State).add_node("judge", decide("a")).add_edge(START, "judge")
    builder.add_node("yes", look("b")).add_node("no", say("c")).add_node("last", say("d"))
    builder.add_conditional_edges("judge", route, ["yes", "no"]).add_edge("yes", "last").add_edge("no", "last")
    graph, traffic, context = stepwise.wrap(builder.compile()), server.expect(), Context()
    graph.invoke({"question": "why"}, context=context)
    assert store.flush(60) and list(home.glob("rehearsals/*"))
    assert (traffic.labels(), routed) == (["a", "b", "d"], [True])

    for cached in surveys._known.values():  # as the next run would replace those of its own settings
        for key in [key for key in cached if "GET *" not in repr(key)]:
            del cached[key]
    kept = weakref.ref(context)
    del context
    gc.collect()
    assert kept() is None


def test_one_that_runs_out_of_time_in_a_handler_leaves_the_queue_working(monkeypatch):
    class Counting(BaseCallbackHandler):
        def on_chain_start(self, *args, **details):
            for number in range(200):
                self.last = number

    monkeypatch.setattr(rehearse, "CPU_S", 0)
    run(row(say("a"), look("b"), say("c")), {"callbacks": [Counting()]})
    assert store.rehearser._weight == 0


def test_an_object_that_the_app_changes_meanwhile_brings_no_warning(monkeypatch, caplog):
    met = []

    def changed(passes):
        met.append(passes)
        raise RuntimeError("dictionary changed size during iteration")

    monkeypatch.setattr(rehearse._Passes, "all", changed)
    monkeypatch.setattr(errors, "_said", set())
    run(row(say("a"), look("b"), say("c")), strict=False)
    assert met and "rehearsal" not in caplog.text


def test_new_graphs_are_not_rehearsed_once_the_allowance_is_spent(monkeypatch, home):
    monkeypatch.setattr(allowance, "REFILL_SHARE", 0)
    assert sum(allowance.ALLOWANCE.reserve() for _ in range(100)) == allowance.MOST_S / allowance.RESERVED_S
    run(row(say("a"), look("b"), say("c")))
    assert not list(home.glob("rehearsals/*"))
    allowance.ALLOWANCE.settle(0.0)
    run(row(say("a"), look("b"), say("c")))
    assert list(home.glob("rehearsals/*"))
