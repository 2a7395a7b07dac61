"""The wrapped graph keeps LangGraph's whole surface, and is still wrapped after each use of it."""

import json
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.config import get_stream_writer
from langgraph.graph.state import CompiledStateGraph
from langgraph.types import interrupt

import stepwise
from tests.support.harness import streamed, synchronous, two_ways
from tests.support.releases import needs_event_streaming
from tests.support.server import server
from tests.support.steps import ask, look, row, say
from tests.support.watching import GIVEN, comparable, on_loop, watch

THREAD = {"configurable": {"thread_id": "1"}}
THREE = row(say("a"), say("b"), look("c"), say("d", "b"))
MODES = ["values", "updates", "messages", "custom", "checkpoints", "tasks", "debug"]


def test_the_public_names():
    assert sorted(stepwise.__all__) == ["Job", "StepwiseError", "harmless", "read_only", "scope", "submit", "wrap"]
    assert all(callable(getattr(stepwise, name)) for name in stepwise.__all__)


@pytest.mark.parametrize("watched", [False, True])
def test_independent_steps_overlap(same, watched):
    seen = same(THREE, together="a b c", watched=watched)
    assert "early" in {decision.code for decision in seen.decisions(applied=True)}


def test_a_call_starts_as_soon_as_its_own_input_arrives(same):
    same(THREE, together="a d")


def test_a_true_chain_keeps_its_order(same):
    seen = same(row(say("a"), say("b", "a"), say("c", "b")), apart="a b c")
    assert not seen.decisions(applied=True)


def test_it_looks_like_the_graph():
    plain = THREE.compile(name="support")
    wrapped = stepwise.wrap(plain)
    assert type(wrapped) is CompiledStateGraph
    assert wrapped.get_name() == "support"
    assert wrapped.get_graph().draw_mermaid() == plain.get_graph().draw_mermaid()
    assert wrapped.get_input_jsonschema() == plain.get_input_jsonschema()


def test_the_original_graph_stays_plain(way):
    plain = THREE.compile()
    watch(stepwise.wrap(plain), way)
    seen = watch(plain, way, linger="a")
    assert (seen.traffic.peak, seen.traces) == (1, [])


@streamed
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("version", ["v1", "v2"])
def test_each_stream_mode_with_a_subgraph_called_inside_a_step(same, mode, version):
    inner = row(say("c"), say("d")).compile()

    def outer(state):
        found = inner.invoke({"question": state["question"]})
        get_stream_writer()({"progress": 1})
        return {"c": found["d"]}

    call = {"stream_mode": mode, "version": version}
    assert same(row(say("a"), say("b"), outer), call=call, watched=True, together="a b").events


async def collect(events):
    return [event async for event in events]


@pytest.mark.parametrize(
    "use",
    [
        pytest.param(lambda g: g.batch([GIVEN]), id="batch"),
        pytest.param(lambda g: on_loop(g.abatch([GIVEN])), id="abatch"),
        pytest.param(lambda g: list(g.batch_as_completed([GIVEN])), id="batch_as_completed"),
        pytest.param(lambda g: list(g.transform(iter([GIVEN]))), id="transform"),
        pytest.param(lambda g: (g | (lambda state: state["d"])).invoke(GIVEN), id="pipe"),
        pytest.param(lambda g: g.with_retry().invoke(GIVEN), id="with_retry"),
        pytest.param(lambda g: g.invoke(GIVEN, output_keys=["d"]), id="output_keys"),
        pytest.param(lambda g: g.invoke(GIVEN, version="v2"), id="invoke_v2"),
        pytest.param(lambda g: on_loop(collect(g.astream_events(GIVEN, version="v2"))), id="astream_events"),
        pytest.param(
            lambda g: g.stream_events(GIVEN, version="v3").output, id="stream_events_v3", marks=needs_event_streaming
        ),
    ],
)
def test_the_other_methods(use, declared_searches):
    server.expect()
    expected = comparable(use(THREE.compile()))
    traffic = server.expect(together="a b c")
    assert comparable(use(stepwise.wrap(THREE.compile()))) == expected
    assert traffic.meetings[0].met
    assert sorted(traffic.labels()) == list("abcd")


@needs_event_streaming
def test_no_prompt_is_guessed_from_an_answer_that_event_streaming_turns_into_blocks():
    traffic = server.expect(together="a b", linger="a")
    graph = stepwise.wrap(row(say("a"), say("b"), say("d", "b")).compile())
    assert isinstance(graph.stream_events(GIVEN, version="v3").output["b"], list)
    assert traffic.meetings[0].met
    assert sorted(traffic.labels()) == list("abd")


@two_ways
@pytest.mark.parametrize(
    "derive",
    [
        pytest.param(lambda g: g.copy(), id="copy"),
        pytest.param(lambda g: g.with_config(tags=["mine"]).with_config(recursion_limit=50), id="with_config"),
        pytest.param(lambda g: g.copy({"checkpointer": InMemorySaver()}), id="new_checkpointer"),
        pytest.param(lambda g: stepwise.wrap(g), id="wrapped_twice"),
    ],
)
def test_a_derived_graph_is_wrapped_once_with_the_same_options(way, derive):
    graph = derive(stepwise.wrap(row(say("a"), say("b"), say("c"), say("d")).compile(), gates=["step3"]))
    seen = watch(graph, way, config=THREAD, together="a b", linger="a")
    assert seen.traffic.meetings[0].met
    assert seen.traffic.in_turn(["a", "d"])
    assert (len(seen.traces), len(seen.spans("model")), len(seen.traffic.log)) == (1, 4, 4)


@two_ways
@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
def test_each_durability(same, durability):
    same(THREE, watched=True, call={"durability": durability}, together="a b c")


@synchronous
def test_a_sqlite_checkpointer(same, tmp_path):
    connection = sqlite3.connect(tmp_path / "checkpoints.db", check_same_thread=False)
    saver = SqliteSaver(connection)
    same(THREE, wrap=lambda g: stepwise.wrap(g.copy({"checkpointer": saver})), watched=True, together="a b c")
    connection.close()


def test_an_edited_state_and_a_replayed_checkpoint_are_honoured():
    def story(wrap):
        graph = wrap(THREE.compile(checkpointer=InMemorySaver(), interrupt_before=["step2"]))
        graph.invoke(GIVEN, THREAD)
        edited = graph.update_state(THREAD, {"question": "how"})
        return graph.invoke(None, THREAD), graph.invoke(None, edited)

    server.expect()
    assert story(stepwise.wrap) == story(lambda graph: graph)


def test_a_resumed_run_calls_ahead(same):
    def approve(state):
        return {"b": [ask("b again"), interrupt("go on?")]}

    graph = row(say("a"), approve, say("c", "b"), say("d"))
    seen = same(graph, resume=["yes"], together=["a b", "c d"])
    assert [trace.status for trace in seen.traces] == ["paused", "ok"]


@pytest.mark.parametrize("way", ["invoke", "ainvoke"])
def test_a_first_run_imports_nothing_of_ours_and_no_library_of_the_reports(way):
    server.expect()
    app = Path(__file__).parents[1] / "support" / "first_run_app.py"
    command = [sys.executable, app, f"{server.url}/v1", way, "wrapped"]
    figures = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert [name for name in figures["imported"] if name.startswith("stepwise")] == []
    assert {"anthropic", "genai_prices", "networkx", "typer"}.isdisjoint(figures["loaded"])


def test_a_misspelt_endpoint_kind_is_refused_and_not_blamed_on_langgraph():
    endpoints = {"near": {"kind": "OpenAI", "url": "http://127.0.0.1:8080/v1"}}
    with pytest.raises(stepwise.StepwiseError, match=r"^Setting 'endpoints\.near\.kind': 'OpenAI' is not one of"):
        stepwise.wrap(THREE.compile(), endpoints=endpoints, strict=False)
