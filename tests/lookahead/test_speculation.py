"""`speculate=True`: guesses from history, what they may waste, and what stops them."""

import pytest
from langgraph.graph import END

import stepwise
from tests.support.harness import GUESSING, compare, each, two_ways
from tests.support.steps import ask, decide, graph_of, judge, look, row, say, search, write
from tests.support.watching import watch

UNUSUAL = {"question": "unusual", "items": ["x", "y", "z"]}


def guarded(respond, route):
    """History is kept by the place of a branch, so a test that spoils it brings its own `route`."""
    graph = graph_of("START guard", guard=decide("a"), respond=respond, refuse=lambda s: {"c": "no"})
    return graph.add_conditional_edges("guard", route, {True: "respond", False: "refuse"})


def respond(state):
    return {"b": ask(f"b {state['question']}"), "c": search(f"c {state['question']}")}


def by_a_router():
    return guarded(respond, lambda state: state["a"])


def by_an_if():
    return row(decide("a"), lambda state: respond(state) if state["a"] else {"c": "no"})


def by_an_early_return():
    def step(state):
        if not judge.invoke(f"a {state['question']}").fine:
            return {"c": "no"}
        return respond(state)

    return row(step)


BRANCHES = each("build", by_a_router, by_an_if, by_an_early_return)


@BRANCHES
@two_ways
def test_by_default_an_undecided_branch_waits(same, build):
    same(build, learn=3, apart=["a b", "a c"], together="b c", declined="undecided")


@BRANCHES
def test_the_likely_side_goes_early(same, build):
    seen = same(build, options=GUESSING, learn=5, together="a b c")
    assert [span.guessed for span in seen.spans("model")].count(True) == 1
    assert "guessed" in {decision.code for decision in seen.decisions(applied=True)}


@two_ways
def test_the_likely_side_is_learnt_and_not_just_the_first(same):
    graph = guarded(say("c"), lambda state: not state["a"]).add_node("last", say("b"))
    same(graph.add_edge("refuse", "last"), options=GUESSING, learn=5, together="a b")


@two_ways
def test_a_wrong_guess_is_reported_and_has_no_effect(same):
    graph = guarded(lambda state: write(ask("b go")), lambda state: state["a"])
    seen = same(graph, options=GUESSING, learn=6, given=UNUSUAL, extra=1, together="a b", watched=True)
    assert [(span.how, span.guessed) for span in seen.spans("model") if span.how != "direct"] == [("wasted", True)]
    assert "wasted" in {decision.code for decision in seen.traces[0].decisions}


def checks_and_sends(state):
    return {"b": ask("b secret") if judge.invoke(f"a {state['question']}").fine else None}


@two_ways
@pytest.mark.parametrize("step", [checks_and_sends, row(checks_and_sends).compile()], ids=["function", "subgraph"])
def test_nothing_goes_early_inside_a_gate(same, step):
    graph = graph_of("START guard", guard=step)
    same(graph, options=GUESSING, learn=5, together="a b")
    same(graph, options=GUESSING | {"gates": ["guard"]}, learn=5, apart="a b", declined="gate")


@two_ways
def test_a_gate_stops_a_guess(same):
    same(by_a_router, options=GUESSING | {"gates": ["guard"]}, learn=5, apart=["a b", "a c"], declined="gate")


@two_ways
def test_a_loop_is_guessed_lap_by_lap(same):
    def lap(state):
        number = len(state["log"])
        mood = "usual" if number < 2 else "unusual"
        return {"log": [number], "a": judge.invoke(f"lap {number} {mood} {state['question']}").fine}

    graph = graph_of("START lap", lap=lap, last=look("b"))
    graph.add_conditional_edges("lap", lambda state: "lap" if state["a"] else "last", ["lap", "last"])
    same(graph, options=GUESSING, learn=5, together="lap lap lap b")


@pytest.mark.parametrize(
    ("budget", "most"),
    [({"waste_calls_per_run": 2}, 2), ({"waste_tokens_per_run": 0}, 0), ({"waste_share": 0}, 0)],
    ids=str,
)
def test_waste_stays_within_the_budget(budget, most):
    graph = guarded(lambda s: {"b": [ask(f"b {n}") for n in range(6)]}, lambda state: state["a"])
    seen = compare("invoke", graph, options=GUESSING | budget, learn=6, given=UNUSUAL, extra=most, linger="a")
    assert "budget" in {decision.code for decision in seen.decisions(applied=False)}


def test_guessing_stops_where_it_keeps_missing():
    builder = graph_of("START guard", guard=decide("a"), respond=say("b"))
    builder.add_conditional_edges("guard", lambda state: "respond" if state["a"] else END, ["respond", END])
    graph = stepwise.wrap(builder.compile(), **GUESSING)
    for _ in range(5):
        watch(graph, "invoke")
    assert watch(graph, "invoke", UNUSUAL, together="a b").traffic.meetings[0].met
    for _ in range(8):
        watch(graph, "invoke", UNUSUAL)
    assert watch(graph, "invoke", UNUSUAL, linger="a").traffic.labels() == ["a"]


@two_ways
def test_an_inner_graph_that_does_not_speculate_is_not_guessed_at(same):
    same(row(stepwise.wrap(by_a_router().compile())), options=GUESSING, learn=5, apart="a b")
