"""Under `max_cost` no call is sent once a run has spent that much."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import anthropic
import httpx
import openai
import pytest
from langchain_core.language_models import BaseChatModel
from langchain_core.vectorstores import InMemoryVectorStore

import stepwise
from stepwise.calls.context import current
from stepwise.calls.run_cost import RunCost
from stepwise.calls.spec import NO_ADAPTER
from stepwise.lookahead.scheduler import _drop_arguments
from stepwise.runtime.sync_async import SYNC, finish
from stepwise.trace.recorder import listen
from tests.gateway.calling import calls, decided, run
from tests.support.answers import USAGE
from tests.support.server import URL, server
from tests.support.steps import CLIENT, ask, chat, embeddings, graph_of, llm, row, say

# Each answer costs $1. With `short`, that is also the most that a call can cost.
OUT = [*USAGE.values()][1]
PRICES = {"prices": {"stand-in": {"input": 0, "output": 1e6 / OUT}}}
short = chat(max_tokens=OUT)
gpt, claude = openai.OpenAI(**CLIENT), anthropic.Anthropic(base_url=URL, api_key="k")
# An async connection belongs to one event loop, and each test has its own.
CLOSING = {"default_headers": {"connection": "close"}}
async_llm = chat(http_async_client=openai.DefaultAsyncHttpxClient(), **CLOSING)  # the default one is shared
async_claude = anthropic.AsyncAnthropic(base_url=URL, api_key="k", **CLOSING)
ASKED = {"model": "stand-in", "max_tokens": OUT, "messages": [{"role": "user", "content": "a q"}]}
over = pytest.raises(stepwise.StepwiseError, match=r"has spent .* max_cost")


@pytest.fixture(autouse=True)
def never_unread(monkeypatch):
    """A busy machine must not make a stream look abandoned."""
    monkeypatch.setattr("stepwise.calls.run_cost.UNREAD_S", 3600)


@pytest.fixture
def traffic():
    return server.expect()


def with_the_helper():
    with claude.messages.stream(**ASKED) as stream:
        return "".join(stream.text_stream)


async def with_the_async_helper():
    async with async_claude.messages.stream(**ASKED) as stream:
        return await stream.get_final_text()


async def astream():
    return [chunk async for chunk in async_llm.astream("a q")]


class Wrapper(BaseChatModel):
    model: str = "stand-in"
    _llm_type = property(lambda self: "wrapper")

    def _generate(self, messages, stop=None, run_manager=None):
        return llm._generate(messages)


WAYS = {
    "invoke": lambda: ask("a q"),
    "stream": lambda: list(llm.stream("a q")),
    "sdk": lambda: gpt.chat.completions.create(**ASKED),
    "sdk_stream": lambda: list(gpt.chat.completions.create(**ASKED, stream=True)),
    "sdk_raw": lambda: gpt.chat.completions.with_raw_response.create(**ASKED),
    "stream_helper": with_the_helper,
    "plain_http": lambda: httpx.post(f"{URL}/v1/chat/completions", json=ASKED, verify=False).json()["usage"],
    "wrapper": lambda: Wrapper().invoke("a q"),
}


@pytest.mark.parametrize("call", WAYS.values(), ids=WAYS)
def test_the_call_after_the_one_that_reaches_the_cap_is_refused(call, traffic):
    with stepwise.scope(max_cost=2.5), over:
        run(lambda: [call() for _ in range(5)], **PRICES)
    assert len(traffic.log) == 3


@pytest.mark.parametrize(
    "call", [lambda: async_llm.ainvoke("a q"), astream, with_the_async_helper], ids=["ainvoke", "astream", "helper"]
)
def test_concurrent_calls_wait_for_those_that_might_reach_the_cap(call, traffic):
    async def work():
        return await asyncio.gather(*(call() for _ in range(6)), return_exceptions=True)

    outcomes, _ = run(work, max_cost=2.5, **PRICES)
    assert (len(traffic.log), sum(isinstance(each, stepwise.StepwiseError) for each in outcomes)) == (3, 3)


def test_threads_overlap_as_far_as_the_cap_allows():
    def work():
        with ThreadPoolExecutor(6) as pool:
            return list(pool.map(short.invoke, ["a q"] * 6))

    traffic = server.expect(together="a a a")
    with over:
        run(work, max_cost=2.5, **PRICES)
    assert len(traffic.log) == 3 and traffic.meetings[0].met


@pytest.mark.parametrize("mode", ["on", "observe", "off"])
def test_it_holds_in_every_mode_across_subgraphs_and_starts_again_for_each_run(mode, traffic):
    inner = stepwise.wrap(row(say("b"), say("c")).compile(), max_cost=100, mode=mode)
    graph = stepwise.wrap(row(say("a"), inner).compile(), mode=mode, **PRICES)
    for _ in range(2):
        with over:
            graph.invoke({"question": "q"}, {"configurable": {"stepwise": {"max_cost": 1.5}}})
    assert traffic.labels() == ["a", "b", "a", "b"]


def test_a_subgraphs_own_cap_holds_with_stepwise_off(traffic):
    graph = row(row(say("a"), say("b")).compile(name="inner")).compile()
    with over:
        stepwise.wrap(graph, mode="off", graphs={"inner": {"max_cost": 0.5}}, **PRICES).invoke({"question": "q"})
    assert traffic.labels() == ["a"]


@pytest.mark.parametrize("way", ["invoke", "ainvoke"])
def test_a_call_goes_early_only_if_it_fits(way):
    graph = stepwise.wrap(row(*(say(key, model=short) for key in "abcde")).compile(), max_cost=2.5, **PRICES)
    traffic = server.expect(together="a b", linger="a b")
    with listen() as traces, over:
        graph.invoke({"question": "q"}) if way == "invoke" else asyncio.run(graph.ainvoke({"question": "q"}))
    assert sorted(traffic.labels()) == ["a", "b", "c"] and traffic.meetings[0].met
    assert [span.how for span in calls(traces[0])][:2] == ["direct", "early"]
    assert any("max_cost" in each.reason for each in decided(traces[0], "budget"))


def test_a_model_with_no_price_is_refused_even_as_a_fallback(traffic):
    endpoints = {name: {"kind": "openai", "url": f"{URL}/v1", "model": name} for name in ("stand-in", "unknown")}
    routes = [{"models": ["*"], "interactive": ["stand-in"], "degrade": ["unknown"]}]
    for name, options in [("stand-in", {}), ("unknown", {"endpoints": endpoints, "routes": routes, **PRICES})]:
        with pytest.raises(stepwise.StepwiseError, match=f"max_cost, and '{name}' has no known price"):
            run(lambda: ask("a q"), max_cost=5, **options)
    assert not traffic.log


def test_a_local_model_is_free_and_a_listed_one_needs_no_setting(traffic):
    near = {"near": {"kind": "openai", "url": f"{URL}/v1", "local": True}}
    run(lambda: [ask("a q"), ask("a q")], max_cost=1e-9, endpoints=near)
    with over:
        run(lambda: [chat(model="gpt-4o-mini").invoke("b q") for _ in range(2)], max_cost=1e-9)
    assert traffic.labels() == ["a", "a", "b"]


def test_a_reply_with_no_usage_is_charged_by_its_length_and_a_refusal_is_free(traffic):
    def work():
        with pytest.raises(openai.BadRequestError):
            ask("broken q")
        return [list(chat(stream_usage=False).stream("a q")) for _ in range(2)]

    with pytest.MonkeyPatch.context() as patch, over:
        patch.setattr("stepwise.trace.usage.from_report", lambda report: stepwise.trace.usage.NO_USAGE)
        run(work, max_cost=0.01, **PRICES)
    assert traffic.labels() == ["broken", "a"]


def test_an_embedding_inside_a_search_counts(traffic):
    store = InMemoryVectorStore(embeddings)
    prices = {embeddings.model: {"input": 1e6}}
    with over:
        run(lambda: [store.similarity_search(f"{word} q") for word in "ab"], max_cost=0.5, prices=prices)
    assert traffic.labels() == ["a"]


def test_a_call_does_not_wait_for_a_stream_that_its_own_thread_is_reading(traffic):
    def work():
        chunks = llm.stream("a q")
        return next(chunks), ask("b q"), list(chunks)

    run(work, max_cost=2.5, **PRICES)
    assert traffic.labels() == ["a", "b"]


def test_nor_for_one_that_nobody_reads(traffic, monkeypatch):
    def work():
        chunks = llm.stream("a q")
        with ThreadPoolExecutor(1) as pool:
            return next(chunks), pool.submit(ask, "b q").result()

    monkeypatch.setattr("stepwise.calls.run_cost.UNREAD_S", 0.01)
    run(work, max_cost=2.5, **PRICES)
    assert traffic.labels() == ["a", "b"]


def test_a_stream_that_is_read_after_its_arguments_were_freed_is_charged_by_its_usage():
    def work():
        events, step = gpt.chat.completions.create(**ASKED, stream=True, stream_options=usage), current.get().step
        _drop_arguments(step.calls)  # as at the end of a planned step
        assert step.calls[0].request.adapter is NO_ADAPTER and list(events)
        return step.run.task.cost(RunCost).spent

    usage, prices = {"include_usage": True}, {"stand-in": {"input": 1e6, "output": 0}}
    assert run(work, call_ahead=True, max_cost=1000, prices=prices)[0] == next(iter(USAGE.values()))


def test_a_thread_that_outlives_its_run_shares_its_cap(traffic):
    ended, errors = threading.Event(), []

    def later():
        ended.wait(60)
        with over:
            ask("b q")
        errors.append("refused")

    def step(state):
        threads.append(threading.Thread(target=later))
        threads[0].start()
        return {"a": ask("a q")}

    threads = []
    stepwise.wrap(graph_of("START one", one=step).compile(), max_cost=0.5, **PRICES).invoke({})
    ended.set()
    threads[0].join()
    assert errors and traffic.labels() == ["a"]


def test_an_early_call_must_fit_beside_those_in_flight():
    cost = RunCost(spent=1.0)
    real = finish(cost.reserve(SYNC, 1.0, 3.0, "model"))
    assert cost.reserve_early(1.5, 3.0) is None
    cost.settle(real, 0.25)
    assert cost.reserve_early(1.5, 3.0) and cost.spent == 1.25


def test_a_cap_of_nothing_sends_nothing_and_no_scope_lifts_it(traffic, monkeypatch):
    monkeypatch.setenv("STEPWISE_MAX_COST", "0")
    with stepwise.scope(max_cost=10), over:
        run(lambda: ask("a q"), **PRICES)
    assert not traffic.log


@pytest.mark.parametrize("amount", [-1, "1", True, float("nan"), float("inf")])
def test_a_cap_must_be_an_amount(amount):
    with pytest.raises(stepwise.StepwiseError, match="not an amount of US dollars"), stepwise.scope(max_cost=amount):
        pass


def test_anthropics_stream_helper_is_traced_with_its_tokens():
    for work in (with_the_helper, with_the_async_helper):
        (span,) = calls(run(work, call_ahead=True)[1])
        assert (span.name, span.output_tokens, span.status) == ("stand-in", OUT, "ok") and span.first_token_ms
