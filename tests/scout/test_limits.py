"""What the scout cannot evaluate, or cannot afford to, costs speed and nothing else."""

import asyncio
import gc
import sys
import threading
import time
from collections import defaultdict
from contextlib import nullcontext

import pytest

import stepwise
from stepwise.lookahead.simulate.passes import Simulator
from stepwise.scout import calling
from stepwise.scout.evaluator import FUEL_BETWEEN_CHECKS, Evaluator
from stepwise.scout.values import OverBudget
from tests.support.harness import compare, each
from tests.support.modules import load
from tests.support.steps import aask, ask, row, say
from tests.support.traffic import PATIENCE_S, Traffic
from tests.support.watching import watch

STOPPED = "budget not-understood undecided"


def a_long_loop(state):
    total = 0
    while total < 1_000_000:
        total += 1
    return {"b": ask(f"b {total}")}


def a_loop_that_only_an_answer_ends(state):
    text = state["a"]
    while True:
        if "ok" in text:
            return {"b": ask("b done")}
        text += "."


def deep_recursion(state):
    def depth(n):
        return depth(n - 1) + 1 if n else 0

    return {"b": ask(f"b {depth(800)}")}


def a_million_items(state):
    return {"b": ask(f"b {sum(n % 3 for n in list(range(1_000_000)))}")}


@pytest.fixture
def a_waits_for_the_scout(monkeypatch):
    """Hold the answer to `a` until a pass has ended, however long the scout takes to spend its budget."""
    ended, predict, serve = threading.Event(), Simulator.predict, Traffic.serve

    def watched(*args):
        outlook = predict(*args)
        ended.set()
        return outlook

    def serving(traffic, request, *args, **kwargs):
        served = serve(traffic, request, *args, **kwargs)
        if request.label in traffic.linger:
            ended.wait(PATIENCE_S)
        return served

    monkeypatch.setattr(Simulator, "predict", watched)
    monkeypatch.setattr(Traffic, "serve", serving)


@pytest.mark.usefixtures("a_waits_for_the_scout")
@each("step", a_long_loop, a_loop_that_only_an_answer_ends, deep_recursion, a_million_items)
def test_the_scout_stops_and_says_why(step):
    # The witness `c` holds the real run back until the scout is at the step.
    graph = row(say("a"), say("c"), step)
    compare("invoke", graph, options={"scout_budget_ms": 100}, together="a c", linger="a", declined=STOPPED)


@pytest.mark.parametrize(
    "endless",
    [
        pytest.param(lambda: sum(iter(int, 1)), id="builtin_loop"),
        pytest.param(lambda: 9**9**9, id="power"),
        pytest.param(lambda: len("x" * 10**12), id="repetition"),
        pytest.param(lambda: sum(range(10**15)), id="range"),
        pytest.param(lambda: (lambda f: f(f))(lambda f: f(f)), id="recursion"),
    ],
)
def test_endless_work_that_the_run_never_reaches(endless):
    def fail(state):
        return {"d": 1 / len(state["a"].strip("0123456789abcdefiks o"))}

    graph = row(say("a"), say("c"), fail, lambda state: {"b": ask(f"b {endless()}")})
    compare("invoke", graph, raises=ZeroDivisionError, together="a c", linger="a", declined=STOPPED)


def test_a_state_of_100_mb():
    large = ["x" * 100] * 1_000_000
    graph = row(say("a"), say("c"), lambda state: {"b": ask(f"b {sum(len(line) for line in state['items'])}")})
    given = {"question": "why", "items": large}
    wrapped = stepwise.wrap(graph.compile().copy({"output_channels": ["a", "b"]}), scout_budget_ms=100)
    seen = watch(wrapped, "invoke", given, together="a c", linger="a")
    assert seen.results == [{"a": ask("a why"), "b": ask("b 100000000")}]
    assert {decision.code for decision in seen.decisions(applied=False)} & set(STOPPED.split())


@pytest.mark.parametrize("collects", [False, True])
def test_a_full_collection_renews_the_time_of_a_pass_once(collects):
    r = Evaluator(0.01)

    def overrun():
        if collects:
            gc.collect()
        while time.thread_time() <= r.budget.deadline:
            pass
        r.spend(FUEL_BETWEEN_CHECKS)

    if collects:
        overrun()
    with pytest.raises(OverBudget, match="CPU time"):
        overrun()


def test_the_scout_turns_itself_off_where_it_finds_nothing():
    graph = stepwise.wrap(row(say("a"), say("b", "a")).compile())
    spent = [watch(graph, "invoke").traces[0].scout_ms for _ in range(30)]
    assert spent[0] > 0
    assert spent[-10:].count(0) >= 5


def test_a_function_with_no_source_is_an_obstacle_until_the_run_is_past_it(same):
    step = eval("lambda state: {'b': ask('b go')}")
    graph = row(say("a"), step, say("c"), say("d"))
    seen = same(graph, apart="a b", together="c d")
    assert [decision.code for decision in seen.decisions(applied=False)].count("no-source") == 1


def test_a_file_edited_since_its_import_is_not_trusted(same, tmp_path):
    path = tmp_path / "edited.py"
    source = "from tests.support.steps import ask\n\ndef step(state):\n    return {'b': ask('b old')}\n"
    module = load(path, source)
    path.write_text(source.replace("old", "new"))
    same(row(say("a"), say("c"), module.step), together="a c", linger="a")


def test_an_obstacle_inside_a_library_names_the_call_that_the_app_made():
    session = pytest.importorskip("sqlalchemy.orm").Session()
    r = Evaluator(20)
    calling.call(r, lambda: session.commit(), [], {})
    assert r.position.hold.effect.reason == "it uses a SQLAlchemy session, which the scout cannot see into"


def test_a_coroutine_that_unread_code_can_reach_is_not_started_inside_itself():
    async def scrape(link, pool):
        return pool[link](link)

    async def step(state):
        pool = defaultdict(lambda: len)
        await asyncio.gather(*(scrape(link, pool) for link in state["a"].split()))
        return {"b": await aask("b why")}

    seen = compare("ainvoke", row(say("a"), step), linger="a", declined="not-understood")
    assert [each.reason for each in seen.decisions(applied=False) if each.code == "budget"] == []


def test_a_pass_that_fills_the_stack_says_so():
    def layer(depth):
        with nullcontext(), nullcontext(), nullcontext(), nullcontext(), nullcontext():
            return layer(depth - 1) if depth else ask("b why")

    seen = compare("invoke", row(say("a"), lambda state: {"b": layer(45)}), linger="a", declined="budget")
    assert any("Python's recursion limit" in each.reason for each in seen.decisions(applied=False))


def test_a_generator_that_unread_code_can_reach_is_not_started_inside_itself():
    def rows(held):
        yield sys.getsizeof(held)

    def step(state):
        held = []
        held.append(rows(held))
        return {"b": ask(f"b {len([*held[0]])}")}

    seen = compare("invoke", row(say("a"), step), linger="a", declined="not-understood")
    assert [each.reason for each in seen.decisions(applied=False) if each.code == "budget"] == []
