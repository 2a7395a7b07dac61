"""A run with no predictor takes shorter ways through the taps. Its trace and its restrictions must be the same."""

import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
from langchain_core.documents import Document
from langchain_core.retrievers import BaseRetriever
from langchain_openai import ChatOpenAI
from langchain_openai.chat_models import base

import stepwise
from stepwise.libraries import reply_conversion
from stepwise.libraries.http import wire
from tests.support.harness import two_ways
from tests.support.server import URL, server
from tests.support.steps import CLIENT, ask, chat, row, say, search_url
from tests.support.watching import GIVEN, watch

NO_PREDICTOR = dict.fromkeys(["call_ahead", "merge", "early_steps", "early_tools"], False)


def timed(way, *steps, **controls):
    return watch(stepwise.wrap(row(*steps).compile(), **NO_PREDICTOR), way, **controls)


class Fetcher(BaseRetriever):
    method: str = "GET"

    def _get_relevant_documents(self, query, *, run_manager):
        with httpx.Client() as client:
            reply = client.request(self.method, search_url(query) if self.method == "GET" else f"{URL}/notes")
        return [Document(reply.text)]

    async def _aget_relevant_documents(self, query, *, run_manager):
        async with httpx.AsyncClient() as client:
            return [Document((await client.get(search_url(query))).text)]


def find_and_ask(state):
    model = chat(max_retries=3, http_client=openai.DefaultHttpxClient(verify=False))
    return {"a": model.invoke(f"a {Fetcher().invoke('find it')[0].page_content}").content}


async def afind_and_ask(state):
    model = chat(max_retries=3, http_async_client=openai.DefaultAsyncHttpxClient(verify=False))
    return {"a": (await model.ainvoke(f"a {(await Fetcher().ainvoke('find it'))[0].page_content}")).content}


@pytest.mark.parametrize(("way", "step"), [("invoke", find_and_ask), ("ainvoke", afind_and_ask)])
def test_requests_are_timed_as_fully_on_the_short_way(way, step, monkeypatch):
    monkeypatch.delattr(wire, "exchange")  # the long way
    seen = timed(way, step, failures={"a": [500, 500]}, lag_s=0.02)
    (retrieval,), (request,), (model,) = map(seen.spans, ("retrieval", "http", "model"))
    assert seen.error is None and seen.traffic.labels() == ["find", "a", "a", "a"]
    assert (request.parent, request.name.split()[0], "test_only_timed.py:" in request.site) == (
        retrieval.id,
        "GET",
        True,
    )
    assert request.connect_ms > 0 and model.connect_ms > 0 and model.network_ms >= 19
    assert model.retries == 2 and 0 < model.retry_ms < model.end_ms - model.start_ms
    assert model.input_tokens and model.outline.key and model.outline.answer


def test_a_retrievers_post_is_still_a_side_effect():
    (request,) = timed("invoke", lambda state: {"a": len(Fetcher(method="POST").invoke("x"))}).spans("http")
    assert request.pattern.startswith("POST")


@two_ways
def test_a_restriction_that_a_step_enters_holds_after_a_call_that_had_none(way):
    def step(state):
        ask("a first")
        with stepwise.scope(local_only=True):
            ask("b second")

    seen = timed(way, step)
    assert seen.traffic.labels() == ["a"] and "local_only" in str(seen.error)


def test_every_prompt_of_a_long_run_is_outlined():
    spans = timed("invoke", lambda state: {"a": [ask(f"a {'x' * n}") for n in range(20)]}).spans("model")
    assert [span.outline.chars for span in spans] == list(range(2, 22))


def test_an_inner_graph_without_store_content_has_keyed_outlines():
    outer = stepwise.wrap(row(stepwise.wrap(row(say("a")).compile())).compile(), store_content=True)
    (span,) = watch(outer, "invoke").spans("model")
    assert span.content is None and span.outline.key


@pytest.mark.parametrize("step", [say("x"), lambda state: {"x": Fetcher().invoke("x go")}], ids=["model", "retriever"])
def test_a_refusal_is_repeated_if_another_runs_early_call_began_meanwhile(step):
    quiet = stepwise.wrap(row(step).compile(), **NO_PREDICTOR)
    eager = stepwise.wrap(row(say("a"), say("b")).compile())
    traffic = server.expect(failures={"x": [429]}, together="x a b")
    with ThreadPoolExecutor() as pool:
        refused = pool.submit(quiet.invoke, GIVEN)
        with traffic.changed:
            assert traffic.changed.wait_for(lambda: traffic.log, 10)
        eager.invoke(GIVEN)
        refused.result()
    assert [request.status for request in traffic.log if request.label == "x"] == [429, 200]


class Shelf(BaseRetriever):
    shelf: str

    def _get_relevant_documents(self, query, *, run_manager):
        return []


def test_two_retrievers_of_one_class_are_no_repeat():
    seen = timed("invoke", lambda state: {"a": [Shelf(shelf=name).invoke("go") for name in "aba"]})
    first, second, third = seen.spans("retrieval")
    assert (second.repeats, third.repeats) == (None, first.id)


@pytest.fixture
def converted_on(monkeypatch):
    """Whether each reply was converted on the thread of the event loop that asked for it."""
    threads, convert = [], base._convert_dict_to_message
    monkeypatch.setattr(reply_conversion, "_was_quick", {})
    monkeypatch.setattr(reply_conversion, "QUICK_S", 60)
    monkeypatch.setattr(base, "_convert_dict_to_message", lambda m: threads.append(threading.get_ident()) or convert(m))

    def run(model):
        async def step(state):
            answers = [(await model.ainvoke(f"a {n}")).content for n in range(3)]
            return {"a": answers, "b": [thread == threading.get_ident() for thread in threads[-3:]]}

        return timed("ainvoke", step).results[0]["b"]

    return run


def test_a_reply_is_converted_on_the_loop_once_that_has_been_quick(converted_on, monkeypatch):
    assert converted_on(chat()) == [False, True, True]
    monkeypatch.setattr(reply_conversion, "QUICK_S", 0)
    assert converted_on(chat()) == [True, False, False]


def test_but_never_for_a_class_of_the_apps(converted_on):
    class Own(ChatOpenAI):
        pass

    assert converted_on(Own(model="stand-in", **CLIENT)) == [False] * 3
