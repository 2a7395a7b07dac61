"""What tracing costs, by counting work. `tests/bench/scaling.py` has the times."""

import gc
import hashlib
import operator
import zlib
from collections import Counter
from types import SimpleNamespace
from typing import Annotated, TypedDict

import openai
import pytest
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langgraph.graph import END, START, StateGraph
from langgraph.types import Send

import stepwise
from stepwise.calls import keys
from stepwise.libraries.chat_models import ChatCall
from stepwise.libraries.http import wire
from stepwise.lookahead import run_budget, scheduler
from stepwise.lookahead.pauses import Pauses
from stepwise.lookahead.simulate.passes import Simulator
from stepwise.trace import outline
from tests.support.harness import invoked, two_ways
from tests.support.steps import State, aask, ask, chat, library, llm, row, say
from tests.support.watching import GIVEN, watch

NO_PREDICTOR = dict.fromkeys(["call_ahead", "merge", "early_steps", "early_tools"], False)


@pytest.fixture
def count(monkeypatch):
    """`count(owner, name)` counts the calls of that function, in the counter that it returns."""
    counts = Counter()

    def spy(owner, name):
        original = getattr(owner, name)

        def counting(*args, **kwargs):
            counts[name] += 1
            return original(*args, **kwargs)

        monkeypatch.setattr(owner, name, counting)
        return counts

    return spy


def find_and_answer(state):
    return {"b": ask(f"b {library.invoke('find ' + state['a'])[0].page_content}")}


@two_ways
def test_a_run_with_no_predictor_works_out_no_key_destination_or_copy(way, count):
    graph = stepwise.wrap(row(say("a"), find_and_answer).compile())
    for owner, name in [(keys._Freezer, "freeze"), (ChatCall, "destinations"), (ChatCall, "copy")]:
        count(owner, name)
    counts = count(wire, "destination_of")
    first, _ = (watch(graph, way, unhurried=True) for _ in range(2))
    assert len(counts) == 4
    counts.clear()

    resting = watch(graph, way)

    assert "resting" in [decision.code for decision in resting.decisions(applied=False)]
    assert not counts
    assert resting.results == first.results
    assert list(map(traced, resting.traces[0].spans)) == list(map(traced, first.traces[0].spans))


def traced(span):
    return span.kind, span.name, span.parent, span.host, span.input_tokens, span.output_tokens, span.outline


def ask_each(state):
    labels = ["a", "b", "c", "d", "e"] if state["question"] == "why" else ["a"]
    return {"a": [ask(f"{label} go") for label in labels]}


def asked(graph, question, way="invoke", **options):
    return watch(graph, way, GIVEN | {"question": question}, **options)


def rested(seen):
    return not seen.traces[0].scout_ms


@two_ways
def test_a_step_that_does_more_than_the_scout_saw_ends_its_rest_for_longer_than_before(way):
    graph = stepwise.wrap(row(ask_each).compile())
    for _ in range(2):
        asked(graph, "one", way, unhurried=True)
    missed = asked(graph, "why", way)
    assert missed.traffic.labels() == list("abcde") and rested(missed)
    assert not any(rested(asked(graph, "one", way, unhurried=True)) for _ in range(3))
    assert asked(graph, "why", way, together="a b c d e").traffic.meetings[0].met


def find_each(state):
    return {"c": [library.invoke(f"c {n * (state['question'] != 'why')}")[0].page_content for n in range(2)]}


def test_so_does_a_repeated_retrieval():
    graph = stepwise.wrap(row(find_each).compile(), call_ahead=False)
    for _ in range(2):
        asked(graph, "one", unhurried=True)
    graph.channels.record.rest.fruitless = 2
    assert [len(asked(graph, "why", unhurried=True).traffic.labels()) for _ in range(2)] == [2, 1]


@two_ways
@pytest.mark.parametrize("nested", [False, True])
def test_a_rare_branch_that_gains_wakes_the_scout_each_time(way, nested):
    builder = StateGraph(State).add_node("usual", say("a")).add_sequence([("rare", say("b")), ("then", say("c"))])
    builder.add_edge(START, "usual")
    builder.add_conditional_edges("usual", lambda state: "rare" if state["question"] == "why" else END)
    if nested:  # with a router that makes a call, in the step that holds the subgraph
        builder = row(builder.compile()).add_conditional_edges(
            "step1", lambda state: ask(f"d {state.get('c', state['a'])}") and END
        )
    graph = stepwise.wrap(builder.compile())
    for _ in range(2):
        for _ in range(2):
            asked(graph, "one", way, unhurried=True)
        assert rested(asked(graph, "one", way))
        seen = asked(graph, "why", way, together="b c")
        assert seen.traffic.meetings[0].met and sorted(seen.traffic.labels()) == [*"abc", *"d" * nested]


def test_the_scout_never_rests_in_a_run_that_can_wait_for_pools():
    graph = stepwise.wrap(row(say("a"), say("b", "a")).compile(), pooling=False)
    with stepwise.scope(latency="background"):
        assert not any(rested(watch(graph, "invoke", unhurried=True)) for _ in range(3))


def test_a_run_with_no_predictor_frees_each_steps_calls_as_it_ends():
    alive = []

    def count_calls(state):
        alive.append(sum(type(each) is ChatCall and "freed" in str(each.messages) for each in gc.get_objects()))

    graph = row(lambda state: {"a": ask("freed soon")}, count_calls).compile()
    watch(stepwise.wrap(graph, **NO_PREDICTOR), "invoke")
    assert alive == [0]


def look_twice(state):
    first = library.invoke("find it")
    return {"a": first + library.invoke("find it") if state["question"] == "why" else first}


def test_a_run_with_no_predictor_still_marks_a_repeated_read():
    graph = stepwise.wrap(row(look_twice).compile(), **NO_PREDICTOR)
    first, second = watch(graph, "invoke").spans("http")
    assert (first.repeats, second.repeats) == (None, first.id)


def key_of_call(messages, model=llm):
    return ChatCall(model, messages, None, {}, streamed=False).key(None)


def history(turns):
    text = "Some words. " * 100
    return [(HumanMessage, AIMessage)[turn % 2](f"{turn} {text}") for turn in range(turns)]


def test_a_history_is_not_hashed_again_on_the_next_turn(monkeypatch):
    messages, hashed = history(800), []
    messages.append(ToolMessage([{"type": "text", "text": "found " * 20_000}], tool_call_id="1"))
    key_of_call(messages)
    spy = SimpleNamespace(blake2b=lambda data, **options: hashed.append(len(data)) or hashlib.blake2b(data, **options))
    monkeypatch.setattr(keys, "hashlib", spy)
    key_of_call([*messages, HumanMessage("And then?")])
    assert 0 < sum(hashed) < 100 * len(messages)  # each has 1,200 characters


@pytest.mark.parametrize(
    "change",
    [
        lambda messages: setattr(messages[3], "content", messages[3].content.replace("Some", "Same", 1)),
        lambda messages: setattr(messages[3], "name", ""),
        lambda messages: messages[3].tool_calls.append({"name": "f", "args": {}, "id": "1"}),
        lambda messages: messages[2].additional_kwargs.update(audio={"id": "1"}),
        lambda messages: messages[-1].content[0].update(text="x" * 999 + "y"),
        lambda messages: messages.insert(0, messages.pop(2)),
    ],
    ids=["text", "name", "tool call", "additional_kwargs", "block", "order"],
)
def test_a_history_that_is_changed_in_place_gets_a_new_key(change):
    messages = [*history(6), HumanMessage([{"type": "text", "text": "x" * 1000}])]
    before = key_of_call(messages)
    change(messages)
    assert key_of_call(messages) != before


@pytest.mark.parametrize(
    "change",
    [
        lambda client: setattr(client, "api_key", "another"),
        lambda client: client._custom_headers.update({"x-team": "blue"}),
        lambda client: client._custom_query.update(team="blue"),
        lambda client: setattr(client, "base_url", "http://127.0.0.1:9/v1"),
        lambda client: client._client.headers.update({"x-team": "blue"}),
        lambda client: client._client.cookies.set("session", "blue"),
        lambda client: setattr(client._client, "auth", ("user", "password")),
        lambda client: setattr(client._client, "params", {"team": "blue"}),
    ],
    ids=["key", "header", "query", "URL", "HTTP header", "cookie", "login", "HTTP query"],
)
def test_a_client_that_is_changed_in_place_gets_a_new_key_and_destination(change):
    model = chat(default_headers={"x-app": "1"}, http_client=openai.DefaultHttpxClient(verify=False))

    def identity():
        call = ChatCall(model, history(1), None, {}, streamed=False)
        return call.key(None), call.destinations()

    before = identity()
    change(model.root_client)
    assert all(map(operator.ne, identity(), before))


def test_an_outline_reads_only_what_a_turn_adds(monkeypatch):
    turns = [(message.type, message.content) for message in history(800)]
    outliner, read = outline.Outliner(), []
    outliner.outline(outline.question_of(turns[:-2], {}), None)
    monkeypatch.setattr(outline, "crc32", lambda data, *start: read.append(len(data)) or zlib.crc32(data, *start))
    outliner.outline(outline.question_of(turns, {}), None)
    assert 0 < sum(read) < 3 * len(turns[0][1])


def test_an_outline_is_the_same_whatever_came_before_it():
    turns = [(message.type, message.content) for message in history(30)]
    edited = [*turns[:5], ("ai", turns[5][1].replace("Some", "Same")), *turns[6:]]
    outliner = outline.Outliner()
    for messages in [turns[:4], turns[:7], turns[:14], turns, edited, turns[:9], turns]:
        question = outline.question_of(messages, {})
        assert outliner.outline(question, None) == question.outline()


class Fan(TypedDict):
    width: int
    log: Annotated[list, operator.add]


async def leaf(number):
    return {"log": [await aask(f"leaf {number}")]}


def test_a_wide_fan_out_does_not_check_every_sibling_at_each_call(count, monkeypatch):
    monkeypatch.setattr(scheduler, "WIDE_SUPERSTEP", 8)
    count(Pauses, "limit_s")
    counts = count(Simulator, "analyse_running")
    builder = StateGraph(Fan).add_node(leaf)
    builder.add_conditional_edges(START, lambda state: [Send("leaf", number) for number in range(state["width"])])
    seen = watch(stepwise.wrap(builder.compile()), "ainvoke", {"width": 12})
    assert len(seen.spans("model")) == 12
    assert counts["analyse_running"] <= 2 and counts["limit_s"] <= 1  # for the step that sends them


def ask_in_turn(state):
    answer = "start"
    for _ in range(6):
        answer = ask(f"next {answer}")
    return {"a": answer}


@invoked
def test_the_scout_stops_in_a_long_run_that_it_does_not_speed_up(same, monkeypatch):
    for name, value in {"FEWEST_CALLS": 3, "FREE_SHARE": 0, "SHARE_OF_RUN": 0}.items():
        monkeypatch.setattr(run_budget, name, value)
    seen = same(row(ask_in_turn), unhurried=True)
    assert any("cost this run more" in decision.reason for decision in seen.decisions(applied=False))


def test_tools_and_their_calls_are_walked_once_and_a_change_in_place_is_seen(count):
    tools = [{"name": f"t{n}", "parameters": {"properties": {"a": {}, "b": {}}}} for n in range(50)]
    messages = [AIMessage("", tool_calls=[{"name": "t0", "args": {"a": [n]}, "id": "1"}]) for n in range(10)]

    def key():
        return ChatCall(llm, messages, None, {"tools": tools}, streamed=False).key(None)

    found, counts = [key()], count(keys._Freezer, "freeze")
    assert key() == found[0]
    assert counts["freeze"] < len(tools)
    messages[0].tool_calls[0]["args"]["a"][0] = False
    found.append(key())
    tools[0]["parameters"]["properties"] = {"b": {}, "a": {}}
    assert len({*found, key()}) == 3
