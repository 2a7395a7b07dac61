"""Each assertion passes where it should, and says what went wrong where it should not."""

import itertools
import subprocess
import sys

import pytest
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import interrupt
from stepwise_pytest import assert_same, assert_same_async, budget

import stepwise
from tests.support.steps import graph_of, library, row, say
from tests.support.watching import GIVEN, on_loop

USERS_TEST = """
from langgraph.graph import StateGraph
from stepwise_pytest import assert_same, budget

graph = StateGraph(dict).add_node("add", lambda state: {"n": state["n"] + 1}).set_entry_point("add").compile()

def test_same():
    with budget(steps=1):
        assert assert_same(graph, {"n": 1}) == {"n": 2}

def test_over():
    with budget(steps=0):
        assert_same(graph, {"n": 1})
"""


def test_in_a_users_own_suite_beside_pytests_stepwise_flag(tmp_path):
    (tmp_path / "test_app.py").write_text(USERS_TEST)
    command = [sys.executable, "-m", "pytest", "--stepwise", "--assert=plain"]  # or it would rewrite all of LangSmith
    ran = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "1 failed, 1 passed" in ran.stdout
    assert "steps: 1, over the budget of 0 (add: 1)" in ran.stdout


@pytest.mark.parametrize("prepare", [lambda graph: graph, stepwise.wrap])
def test_a_graph_that_behaves_the_same_passes(prepare):
    graph = prepare(graph_of("START a c, START b c", a=say("a"), b=say("b"), c=say("c")).compile())
    expected = graph.invoke(GIVEN)
    assert assert_same(graph, GIVEN) == on_loop(assert_same_async(graph, GIVEN)) == expected


def test_the_context_reaches_the_steps():
    def greet(state, runtime):
        return {"a": runtime.context["user"]}

    graph, context = row(greet).compile(), {"user": "ada"}
    assert assert_same(graph, GIVEN, context=context)["a"] == "ada"
    assert on_loop(assert_same_async(graph, GIVEN, context=context))["a"] == "ada"


def test_interrupts_are_answered_and_the_users_checkpointer_is_left_alone():
    saver = InMemorySaver()
    graph = row(say("a"), lambda state: {"b": interrupt("sure?")}).compile(checkpointer=saver)
    assert assert_same(graph, GIVEN, resume=["yes"])["b"] == "yes"
    assert not list(saver.list(None))


def test_a_wrong_declaration_is_caught_where_it_shows():
    def build():
        numbers = itertools.count()
        draw = stepwise.read_only(lambda: next(numbers))
        return row(lambda state: {"a": draw()}, lambda state: {"b": draw()}).compile()

    with pytest.raises(AssertionError, match=r"differ in states\[2\]\['b'\]:\n  plain +1\n  wrapped +0"):
        assert_same(build, GIVEN)


def test_a_line_that_is_no_longer_printed_is_caught():
    def build():
        numbers = itertools.count()
        tell = stepwise.read_only(lambda: eval("print")(next(numbers)))
        return row(lambda state: tell(), lambda state: tell()).compile()

    with pytest.raises(AssertionError, match=r"printed lines\[1\]"):
        assert_same(build, GIVEN)


def test_a_graph_that_differs_from_itself_is_told_so():
    numbers = itertools.count()
    with pytest.raises(AssertionError, match="Two plain runs differ"):
        assert_same(row(lambda state: {"a": next(numbers)}).compile(), GIVEN)


def test_an_error_of_both_runs_is_raised():
    with pytest.raises(KeyError, match="missing"):
        assert_same(row(lambda state: state["missing"]).compile(), GIVEN)


def retrieve(state):
    return {"c": library.invoke("c")}


@pytest.mark.parametrize(("name", "spent"), {"steps": 4, "model_calls": 2, "reads": 1, "tokens": 28}.items())
def test_a_budget_holds_at_its_limit_and_fails_past_it(name, spent):
    graph = stepwise.wrap(row(say("a"), say("b"), retrieve, retrieve).compile())
    with budget(**{name: spent}) as traces:
        graph.invoke(GIVEN)
    assert len(traces) == 1
    over = pytest.raises(AssertionError, match=f"{name}: {spent}, over the budget of {spent - 1}")
    with over, budget(**{name: spent - 1}):
        graph.invoke(GIVEN)


def test_a_tool_budget_counts_each_call_that_was_made():
    @tool
    def shout(text: str) -> str:
        """Shout."""
        return text.upper()

    graph = stepwise.wrap(row(lambda state: {"a": [shout.invoke(text) for text in "ab"]}).compile())
    with pytest.raises(AssertionError, match=r"tool_calls: 2, over the budget of 1 \(shout: 2\)"), budget(tool_calls=1):
        graph.invoke(GIVEN)


@pytest.mark.parametrize("answer", ["yes", {"approved": True}])
def test_one_answer_is_not_taken_for_a_list_of_them(answer):
    graph = row(lambda state: {"a": interrupt("sure?")}).compile(checkpointer=InMemorySaver())
    with pytest.raises(TypeError, match=r"resume=\[answer\]"):
        assert_same(graph, GIVEN, resume=answer)
    assert assert_same(graph, GIVEN, resume=[answer])["a"] == answer


def test_a_budget_cannot_pass_by_seeing_nothing():
    with pytest.raises(AssertionError, match="No wrapped run"), budget(steps=1):
        row(say("a")).compile().invoke(GIVEN)
    with pytest.raises(ValueError, match="at least one of"), budget():
        pass


def test_the_manuals_example():
    from stepwise_pytest import assert_same, budget

    def test_it_behaves_the_same_wrapped():
        assert_same(builder.compile(), {"question": "why"}, read_only=["search"])

    def test_it_stays_small():
        with budget(steps=12, model_calls=4):
            stepwise.wrap(builder.compile()).invoke({"question": "why"})

    builder = row(say("a"), say("b"))
    test_it_behaves_the_same_wrapped()
    test_it_stays_small()
