"""Modes, switches, gates and scopes."""

import time

import pytest

import stepwise
from tests.support.harness import two_ways
from tests.support.steps import decide, graph_of, library, look, row, say
from tests.support.watching import watch

pytestmark = two_ways


def shelf(key):
    return lambda state: {key: library.invoke(f"book {state['question']}")}


BUSY = row(say("a"), say("b"), shelf("c"), shelf("d"))


@pytest.mark.parametrize(("mode", "traces"), [("observe", 1), ("off", 0)])
@pytest.mark.parametrize("source", ["argument", "environment"])
def test_a_mode_that_is_not_on_changes_no_request(same, monkeypatch, mode, traces, source):
    if source == "environment":
        monkeypatch.setenv("STEPWISE_MODE", mode)
    seen = same(BUSY, options={"mode": mode} if source == "argument" else {}, linger="a")
    assert (seen.traffic.labels(), seen.traffic.peak) == (["a", "b", "book", "book"], 1)
    assert [trace.mode for trace in seen.traces] == [mode] * traces


def test_without_call_ahead_reads_still_merge(same):
    seen = same(BUSY, options={"call_ahead": False}, apart="a b book")
    assert seen.traffic.labels("read") == ["book"]


def test_without_merge_calls_still_go_early(same):
    seen = same(BUSY, options={"merge": False}, together="a b")
    assert seen.traffic.labels("read") == ["book", "book"]


def nap(key, seconds):
    def step(state):
        time.sleep(seconds)
        return {key: state["question"].upper()}

    return step


@pytest.mark.parametrize("early_steps", [True, False])
def test_a_step_that_only_computes_and_sleeps_may_run_early(same, early_steps):
    seen = same(row(nap("a", 0.5), nap("b", 0.1)), options={"early_steps": early_steps})
    assert any(span.how == "early" for span in seen.traces[0].spans) == early_steps


def test_a_gate_holds_what_follows_it_and_then_releases_it(same):
    graph = row(say("a"), say("b"), say("c"), say("d"), look("e"))
    same(graph, options={"gates": ["step3"]}, together=["a b", "d e"], apart=["c d", "c e"], declined="gate")


def test_a_wrapped_graph_inside_a_wrapped_run_joins_it(same):
    inner = stepwise.wrap(row(say("b"), say("c")).compile())
    seen = same(row(say("a"), inner, say("d")), together="a b c d")
    assert (len(seen.traces), len(seen.spans("model"))) == (1, 4)


@pytest.mark.parametrize("strict_one", ["inner", "outer"])
def test_nested_graphs_run_under_the_stricter_options(same, strict_one):
    inner = stepwise.wrap(row(say("b"), say("c")).compile(), call_ahead=strict_one != "inner")
    same(row(say("a"), inner), options={"call_ahead": strict_one != "outer"}, apart="b c")


@pytest.mark.parametrize("mode", ["on", "observe"])
def test_a_scope_reaches_the_trace_and_ends_with_its_block(way, mode):
    graph = stepwise.wrap(row(say("a")).compile(), mode=mode)
    with stepwise.scope(latency="near_real_time", within="6h", tenant="acme"):
        (inside,) = watch(graph, way).traces
    (outside,) = watch(graph, way).traces
    assert (inside.latency, inside.tenant) == ("near_real_time", "acme")
    assert (outside.latency, outside.tenant) == ("interactive", None)


def test_a_config_can_name_a_tenant_but_not_replace_one(way):
    graph = stepwise.wrap(row(say("a")).compile())
    config = {"configurable": {"stepwise": {"tenant": "other"}}}
    assert watch(graph, way, config=config).traces[0].tenant == "other"
    with stepwise.scope(tenant="acme"):
        assert watch(graph, way, config=config).traces[0].tenant == "acme"


def test_observe_records_what_each_call_needs(same):
    seen = same(row(say("a"), say("b"), say("c", "b")), options={"mode": "observe"}, unhurried=True)
    a, b, c = seen.spans("model")
    assert b.needs is not None and a.id not in b.needs.after
    assert c.needs.after == [b.id]


def test_observe_records_what_a_guess_would_gain(same):
    graph = graph_of("START guard", guard=decide("a"), respond=say("b"), refuse=say("c"))
    graph.add_conditional_edges("guard", lambda s: "respond" if s["a"] else "refuse", ["respond", "refuse"])
    seen = same(graph, options={"mode": "observe"}, learn=5, apart="a b")
    a, b = seen.spans("model")
    assert b.needs is None or a.id in b.needs.after or b.needs.since is not None
    assert b.needs_guessing is not None and a.id not in b.needs_guessing.after
