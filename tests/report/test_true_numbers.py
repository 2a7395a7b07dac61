"""The figures of a report against what really happened: first token, SQL, the checkpointer, slack and savings."""

import asyncio
import time

import pytest
import requests
import sqlalchemy
from langchain.agents import create_agent
from langchain.agents.middleware import after_agent, before_model
from langchain_core.documents import Document
from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from sqlalchemy.ext.asyncio import create_async_engine
from typing_extensions import TypedDict

import stepwise
from stepwise.report import headline
from stepwise.report.audit import audit
from stepwise.report.check import check
from stepwise.report.summary import summarise
from stepwise.settings.durations import Duration
from stepwise.settings.options import load
from stepwise.trace import recorder
from stepwise.trace.format import encode
from stepwise.trace.model import Decision
from stepwise.trace.served import Served
from tests.analysis.traces import Run, after, chain
from tests.report.test_terminal import shown
from tests.support.harness import invoked
from tests.support.server import server
from tests.support.steps import SEARCHES, State, aask, ask, llm, row, say, search_url
from tests.support.steps import look as look_up
from tests.support.traffic import SLOW_S
from tests.support.watching import GIVEN, on_loop, watch

HELLO = {"messages": ["agent hello"]}


@tool
def add(a: str) -> str:
    """It only computes."""
    return a + a


@before_model
def look(state, runtime):
    return None


@after_agent
def title(state, runtime):
    print(ask("title of this thread"))


def agent():
    return stepwise.wrap(create_agent(llm, [add], middleware=[look, title]))


async def all_events(graph):
    return [event async for event in graph.astream_events(HELLO)]


@pytest.mark.parametrize("how", ["stream", "astream_events"])
def test_the_first_token_is_the_first_text_that_the_caller_was_streamed(how):
    server.expect()
    with recorder.listen() as traces:
        list(agent().stream(HELLO, stream_mode="messages")) if how == "stream" else on_loop(all_events(agent()))
    _names_a_tool, reply, titling = (span for span in traces[0].spans if span.kind == "model")
    summary = summarise(traces[0])
    assert reply.asked_ms < summary.first_token_ms < summary.response_ms == reply.got_ms < titling.got_ms
    assert (summary.first_token_at, summary.answered_by) == ("caller", "model")


def test_tokens_after_the_first_pass_through_no_code_of_ours():
    outlets = []

    def step(state, config):
        (handler,) = config["callbacks"].handlers
        outlets.append(type(handler.stream).__module__)
        ask("a question")
        outlets.append(type(handler.stream).__module__)

    server.expect()
    list(stepwise.wrap(row(step).compile()).stream({"question": "q"}, stream_mode="messages"))
    assert [module.startswith("stepwise") for module in outlets] == [True, False]


def test_runs_that_share_a_handler_share_what_watches_for_their_first_tokens():
    """One watcher for each, nested, overflowed the stack of every event in a batch of some hundreds."""
    outlets, handlers, all_began = [], [], asyncio.Event()

    async def step(state, config):
        handlers.extend(config["callbacks"].handlers)
        outlets.append(handlers[0]._send)
        if len(outlets) == 3:
            all_began.set()
        await all_began.wait()
        return {"a": await aask("a question")}

    graph = stepwise.wrap(row(step).compile())

    async def staggered(given):
        async def one(turn):
            while len(outlets) < turn:
                await asyncio.sleep(0)
            await graph.ainvoke(given)

        await asyncio.gather(*map(one, range(3)))

    async def listen():
        return [event async for event in RunnableLambda(staggered).astream_events({"question": "q"})]

    server.expect()
    with recorder.listen() as traces:
        on_loop(listen())
    assert len(set(outlets)) == 1 and "_send" not in vars(handlers[0])
    assert [trace.first_token_ms is not None for trace in traces] == [True] * 3


def test_check_holds_the_first_token_to_a_budget_and_an_unstreamed_run_to_its_total():
    streamed, whole = chain(10), chain(10)
    streamed.trace.first_token_ms = 30
    budget = {"max_first_token": Duration("50ms")}
    results = [check([run.trace], load(), budget).results[0] for run in (streamed, whole)]
    assert [(each.value, each.passed) for each in results] == [(30, True), (100, False)]


def test_an_agents_idle_hooks_are_folded_and_its_tool_step_is_named():
    (trace,) = watch(agent(), "invoke", HELLO).traces
    for span in trace.spans:  # however busy the machine
        if span.name == "look.before_model":
            span.end_ms = span.got_ms = span.start_ms
    run = Run()
    run.trace = trace
    rows = [line[2:].split("  ")[0] for line in shown(run).partition("step (ms)")[2].splitlines()[1:6]]
    assert rows == ["model", "tools: add", "model", "title.after_agent", "(2 middleware hooks)"]
    assert len(summarise(trace).steps) == 6
    assert [each.step for each in audit([trace]) if each.code == "nobody-waits"] == ["title.after_agent"]


def slow_database(engine):
    sqlalchemy.event.listen(
        engine, "connect", lambda raw, _: raw.create_function("pause", 1, lambda _: time.sleep(0.03))
    )


QUERY = sqlalchemy.text("select pause(:secret) as hidden_column")


def test_sql_has_its_own_time_and_leaves_no_text():
    engine = sqlalchemy.create_engine("sqlite://")
    slow_database(engine)

    @tool
    def orders(customer: str) -> str:
        """It queries."""
        with engine.connect() as connection:
            return str(connection.execute(QUERY, {"secret": customer}).scalar())

    def direct(state):
        with engine.connect() as connection:
            connection.execute(QUERY, {"secret": "dana-4417"})

    graph = stepwise.wrap(row(direct, lambda state: {"a": orders.invoke("dana-4417")}).compile())
    (trace,) = watch(graph, "invoke").traces
    summary = summarise(trace)
    assert [30 <= step.sql_ms <= step.end_ms - step.start_ms for step in summary.steps] == [True, True]
    assert summary.split.sql_ms == pytest.approx(sum(step.sql_ms for step in summary.steps))
    assert sum(ms or 0 for _, ms in headline.shares(summary)) == pytest.approx(summary.total_ms)
    assert not any(word in encode(trace) for word in (b"dana", b"hidden_column", b"pause("))


def test_async_sql_side_by_side_counts_no_time_twice(tmp_path):
    engine = create_async_engine(f"sqlite+aiosqlite:///{tmp_path}/db", poolclass=sqlalchemy.NullPool)
    slow_database(engine.sync_engine)

    async def query():
        async with engine.connect() as connection:
            await connection.execute(QUERY, {"secret": 1})

    async def step(state):
        await asyncio.gather(query(), query(), query())

    (span,) = watch(stepwise.wrap(row(step).compile()), "ainvoke").spans("step")
    assert 30 <= span.sql_ms <= span.end_ms - span.start_ms


class SlowSaver(InMemorySaver):
    def get_tuple(self, config):
        time.sleep(0.03)
        return super().get_tuple(config)

    def put(self, *args, **kwargs):
        time.sleep(0.01)
        return super().put(*args, **kwargs)


@invoked
def test_the_checkpointer_has_its_own_time_with_its_load(way):
    graph = stepwise.wrap(row(lambda state: {"a": 1}).compile(checkpointer=SlowSaver()))
    (trace,) = watch(graph, way, config={"configurable": {"thread_id": 7}}, call={"durability": "sync"}).traces
    assert trace.spans[0].start_ms >= 30
    assert 40 <= summarise(trace).split.checkpointer_ms <= trace.total_ms


def test_a_save_beside_a_step_costs_the_run_nothing():
    run = Run(checkpointing=[(0, 300), (320, 400), (410, 500)])
    run.asking("a", 300, 410)
    run.trace.total_ms = 500
    summary = summarise(run.trace)
    assert (summary.split.checkpointer_ms, summary.split.model_ms, summary.split.self_ms) == (390, 110, 0)
    assert headline.lead(summary)[0] == "Speed up the checkpointer first: 390 ms, 78% of the run."


def test_a_call_that_the_scout_started_late_is_not_put_down_to_own_code():
    run = Run()
    run.asking("first", 0, 900, needs=after())
    run.asking("second", 900, 1000, (880, 1000), how="early", needs=after())
    split = summarise(run.trace).split
    assert (split.model_ms, split.self_ms) == (1000, 0)


def test_slack_is_unknown_where_code_was_not_understood():
    run = Run(decisions=[Decision("not-understood", False, "b", "it uses a Redis client", "app.py:3")])
    run.asking("b", 100, 200, needs=after(run.asking("a", 0, 100)))
    text = " ".join(shown(run).split())
    assert "is unknown: some code in b was not understood" in text
    assert "No slack" not in text


def test_the_floor_is_by_data_alone():
    run = Run()
    run.asking("a", 0, 100, needs=after())
    run.asking("held by an effect", 100, 200, uses=after())
    assert (summarise(run.trace).floor_ms, summarise(run.trace).unknown_dependencies) == (100, 0)


def three_at_once(*calls, **fields):
    """Three steps in a row, whose calls all began at 0. Each is given as its length and its fields."""
    run, reached = Run(**fields), 0
    for ms, told in calls:
        how = "early" if reached else "direct"
        run.asking("s", reached, max(ms, reached), (0, ms), how=how, needs=after(), **told)
        reached = max(ms, reached)
    return summarise(run.trace).estimates.plain_ms


def checks_its_reply(state):
    reply = requests.get(search_url(f"a {state['question']}"), timeout=10)
    reply.raise_for_status()
    return {"a": reply.json()}


def test_a_check_is_no_data_dependency_in_a_run_that_follows_a_plan():
    graph = stepwise.wrap(row(checks_its_reply, look_up("b"), say("c"), say("d")).compile(), read_only=[SEARCHES])
    runs = [watch(graph, "invoke", GIVEN | {"question": str(n)}, together="c d") for n in range(4)]
    assert "planned" in [each.code for each in runs[-1].traces[0].decisions]
    first, second = runs[-1].spans("http")
    assert (second.needs.after, second.uses.after) == ([first.id], [])


class Rewriter(BaseRetriever):
    def _get_relevant_documents(self, query, *, run_manager):
        return [Document(ask(query))]


def test_a_model_call_inside_a_retriever_is_model_time():
    seen = watch(stepwise.wrap(row(lambda state: {"a": Rewriter().invoke("a go")}).compile()), "invoke", slow="a")
    (step,) = summarise(seen.traces[0]).steps
    assert step.model_ms + (step.network_ms or 0) >= 1000 * SLOW_S - 1 and step.tool_ms < step.model_ms


def test_no_time_that_calling_ahead_added_counts_as_saved():
    alike = [(ms, {"server_ms": 100, "network_ms": ms / 12}) for ms in (120, 150, 190)]
    assert three_at_once(*alike) == 330  # the client was busy
    assert three_at_once(*alike, scout_ms=30) == 300
    assert three_at_once(*[(ms, {"output_tokens": 5}) for ms in (100, 100, 160)]) == 300  # the server slowed
    assert three_at_once(*[(ms, {"output_tokens": ms}) for ms in (100, 100, 160)]) == 360  # it had more to write
    assert three_at_once(*[(300, {"served": Served(prefill_ms=50)})] * 3) == pytest.approx(300)  # one processor


def test_nor_does_a_busy_clients_delay_where_the_server_reports_no_time():
    held_up = [(ms, {"output_tokens": 5}) for ms in (200, 300, 320)]
    assert three_at_once(*held_up, scout_ms=120) == 3 * 200 - 120
    assert three_at_once(*held_up) == 200 + 250 + 270  # with no scout at work, most of that was the server's own
    stalled = [(ms, {"output_tokens": 5}) for ms in (200, 300, 301)]  # two were let go together
    assert three_at_once(*stalled) == 3 * 200


@pytest.mark.parametrize("steps", [True, False])
def test_what_the_code_runs_side_by_side_is_not_counted_as_saved(steps):
    run = Run()
    run.asking("first", 0, 100, needs=after())
    step = None if steps else run.step("gather", 100, 106)
    for at in (100, 102, 104):  # their answers were ready, so each ended before the next began
        own = run.step("branch", at, at + 1, queue_ms=at - 99.5) if steps else step
        run.add("model", "m", own, at, at + 1, (0, 100), how="early", needs=after(), concurrent=not steps)
    assert summarise(run.trace).estimates.plain_ms == pytest.approx(200, abs=6)


class Reply(TypedDict):
    c: str


@pytest.mark.parametrize(
    ("last", "found"),
    [
        (lambda state: {"c": ask("c " + state["a"])}, ["step2"]),
        (lambda state: {"c": ask("c " + state["a"] + state.get("b"))}, []),
        (lambda state: {"c": ask(f"c {state}")}, []),
    ],
    ids=["unread", "read", "whole state"],
)
def test_audit_finds_an_answer_that_never_reaches_the_output(last, found):
    steps = [("step1", lambda s: {"a": ask("a " + s["question"])}), ("step2", lambda s: {"b": ask("b " + s["a"])})]
    builder = StateGraph(State, output_schema=Reply).add_sequence([*steps, ("step3", last)]).add_edge(START, "step1")
    traces = watch(stepwise.wrap(builder.compile()), "invoke").traces
    assert [each.step for each in audit(traces) if each.code == "nobody-waits"] == found


def test_a_router_that_reads_an_answer_uses_it():
    builder = StateGraph(State, output_schema=Reply).add_node("one", lambda s: {"a": ask("a " + s["question"])})
    builder.add_node("two", lambda s: {"c": "done"}).add_edge(START, "one")
    builder.add_conditional_edges("two", lambda s: "__end__" if s["a"] else "one").add_edge("one", "two")
    assert [span.gave for span in watch(stepwise.wrap(builder.compile()), "invoke").spans("step")] == ["state", None]


def test_audit_proposes_no_budget_that_its_own_runs_fail():
    runs = [chain(3) for _ in range(30)] + [chain(90), chain(200)]
    for run in runs:
        run.trace.graph = "LangGraph"
    runs[-1].trace.drawn, runs[-1].trace.latency = {"another graph": None}, "background"
    traces = [run.trace for run in runs]
    (fix,) = (each.fix for each in audit(traces) if each.code == "no-budget")
    budget = {"max_latency": Duration(fix.rpartition(" = ")[2].strip('"')), "percentile": 100}
    assert check(traces, load(), budget).passed


def test_a_call_that_went_early_is_never_listed_as_declined():
    run = Run()
    first = run.asking("a", 0, 100, needs=after())
    run.asking("early", 100, 150, (50, 150), how="early", needs=after(first), site="app.py:2")
    run.asking("late", 150, 250, needs=after(first), site="app.py:2")
    run.trace.decisions = [Decision("needs-answer", False, step, "it waits", "app.py:2") for step in ("early", "late")]
    assert [each.step for each in summarise(run.trace).decisions] == ["late"]


def test_a_failed_run_opens_with_its_failure():
    (trace,) = watch(stepwise.wrap(row(say("a"), say("broken", "a")).compile()), "invoke").traces
    sentence, site = headline.lead(summarise(trace))
    assert sentence.startswith("Failed in step2, in its call of stand-in, after ")
    assert sentence.endswith(f": {trace.error}.")
    assert "steps.py:" in site


def test_an_error_that_was_caught_is_not_the_failure():
    run = Run(status="error", error="KeyError")
    step = run.step("a", 0, 100, status="error", error="KeyError")
    run.add("tool", "t", step, 0, 10, status="error", error="Timeout")
    run.add("tool", "t", step, 10, 90)
    assert headline.lead(summarise(run.trace))[0] == "Failed in a, after 100 ms: KeyError."
