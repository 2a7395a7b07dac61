"""Calls in code that the scout cannot read go early once a few runs have shown them, and the run stays the same."""

import asyncio

import aiohttp
import httpx
import openai
import pytest
import requests

import stepwise
from stepwise import extend
from stepwise.lookahead import governor
from stepwise.lookahead.learner import memory, review
from stepwise.trace.decisions.learner import estimate_in
from tests.support.harness import compare, two_ways
from tests.support.learning import LEARNING, codes, early, prompt_learner, run, teach, unreadable  # noqa: F401
from tests.support.server import URL, server
from tests.support.steps import CLIENT, SEARCHES, Library, row, search

EACH = "lambda s: {'a': [ask(item + ' ' + s['question']) for item in s['items']]}"


def same(graph, way="invoke", options=LEARNING, **checks):
    return compare(way, graph, options=options, learn=3, watched=False, **checks)


@two_ways
def test_a_request_for_each_item(way):
    awaiting = "async def step(s): return {'a': [await aask(item + ' ' + s['question']) for item in s['items']]}"
    seen = same(row(unreadable(EACH if way == "invoke" else awaiting)), way, together="x y z")
    assert [span.how for span in seen.spans("model")] == ["direct", "early", "early"]
    assert all(span.input_tokens for span in seen.spans("model")) and "learned" in codes(seen)


def test_a_longer_list_than_any_example():
    graph = stepwise.wrap(row(unreadable(EACH)).compile(), learn=True)
    teach(graph)
    seen = run(graph, items=list("pqrst"), controls={"together": "p q r s t"})
    assert seen.traffic.meetings[0].met and len(seen.traffic.log) == 5


def test_across_steps():
    steps = [unreadable(f"lambda s: {{'{key}': ask('{key} ' + s['{need}'])}}") for key, need in ("ba", "cb")]
    first, last = (unreadable(f"lambda s: {{'{key}': ask('{key} ' + s['question'])}}") for key in "ad")
    same(row(first, *steps, last), together="a d", apart="a b c")


@pytest.mark.parametrize("way", ["invoke", "stream"])
def test_slots_from_an_earlier_reply(way):
    step = unreadable("lambda s: {'a': [ask(side + ' ' + a) for a in [ask('a ' + s['question'])] for side in 'bc']}")
    same(row(step), way, together="b c", apart="a b")


def test_a_request_for_each_item_of_a_structured_reply():
    plan = "llm.with_structured_output(Plan).invoke('plan ' + s['question']).topics"
    same(row(unreadable(f"lambda s: {{'a': [ask(topic) for topic in {plan}]}}")), together="item item item")


BODY = "{'model': 'stand-in', 'messages': [{'role': 'user', 'content': item + ' ' + s['question']}]}"
POSTS = {
    "openai": f"sdk.chat.completions.create(**{BODY}).choices[0].message.content",
    "openai stream": f"[chunk.id for chunk in sdk.chat.completions.create(**{BODY}, stream=True)]",
    "httpx": f"httpx.post(url, json={BODY}).json()",
    "requests": f"requests.post(url, json={BODY}).json()",
    "urllib": f"json.load(urlopen(url, json.dumps({BODY}).encode()))",
}


@pytest.mark.parametrize("client", POSTS)
def test_beneath_any_client(client):
    names = {"sdk": openai.OpenAI(**CLIENT), "httpx": httpx.Client(), "requests": requests}
    source = f"lambda s: {{'a': [{POSTS[client]} for item in s['items']]}}"
    same(row(unreadable(source, url=f"{URL}/v1/chat/completions", **names)), together="x y z")


def test_beneath_aiohttp():
    source = f"""async def step(s):
    async with aiohttp.ClientSession() as session:
        return {{'a': [await (await session.post(url, json={BODY})).json() for item in s['items']]}}"""
    same(row(unreadable(source, aiohttp=aiohttp, url=f"{URL}/v1/chat/completions")), "ainvoke", together="x y z")


def test_an_early_error_is_handed_over_once():
    catching = """def step(s):
    def attempt(item):
        try: return ask(item + ' ' + s['question'])
        except Exception as error: return type(error).__name__
    return {'a': [attempt(item) for item in s['items']]}"""
    seen = same(row(unreadable(catching)), together="x y z", failures={"y": [400]})
    assert seen.results[0]["a"][1].endswith("Error") and len(seen.traffic.log) == 3


class Wide(Library):
    _get_relevant_documents = unreadable(
        "lambda self, query, *, run_manager: [Document(search(side + ' ' + query)[0]) for side in 'xyz']"
    )


def test_reads_inside_one_retriever():
    wide = Wide()
    seen = same(row(lambda state: {"a": wide.invoke(state["question"])}), together="x y z")
    assert len(seen.traffic.log) == 3


def test_reads_stay_in_order_between_pieces_of_the_apps_unread_code():
    step = unreadable("lambda s: {'a': [search(item + ' ' + s['question']) for item in s['items']]}")
    same(row(step), options=LEARNING | {"read_only": [SEARCHES]}, apart="x y z")


def test_a_wrapped_function():
    function = unreadable("lambda question, items: [ask(item + ' ' + question) for item in items]")
    wrapped = extend.wrap_function(function, learn=True)
    for lesson in range(3):
        server.expect(unhurried=True)
        wrapped(f"lesson {lesson}", list("xyz"))
    traffic = server.expect(together="x y z")
    answers = wrapped("why", list("xyz"))
    assert traffic.meetings[0].met and answers == function("why", list("xyz"))


def test_another_frameworks_agent():
    runs, sdk = extend.Runs("agent", learn=True), openai.AsyncOpenAI(**CLIENT)

    async def agent(prompt):
        async with runs.begin([]):
            for side in "xyz":
                await sdk.chat.completions.create(model="m", messages=[{"role": "user", "content": f"{side} {prompt}"}])

    async def main():
        for prompt in ("one", "two", "three", "four"):
            traffic = server.expect(together="x y z" if prompt == "four" else ())
            await agent(prompt)
        await sdk.close()
        return traffic

    traffic = asyncio.run(main())
    assert traffic.meetings[0].met and len(traffic.log) == 3


def test_observe_mode_sends_nothing_and_says_what_it_would_have_saved():
    graph = stepwise.wrap(row(unreadable(EACH)).compile(), mode="observe")
    teach(graph)
    seen = run(graph, controls={"slow": "x y"})
    (estimate,) = filter(None, map(estimate_in, seen.decisions(applied=False)))
    assert seen.traffic.in_turn("xyz") and estimate[:3] == ("step1", 2, 0)
    assert 0 < estimate.saving_ms < seen.traces[0].total_ms


def test_only_the_named_steps_learn():
    other = unreadable("lambda s: {'b': [ask(item + item + ' ' + s['question']) for item in s['items']]}")
    same(row(unreadable(EACH), other), options={"learn": ["step2"]}, together="xx yy zz", apart="x y z xx")


def test_a_name_that_is_no_step_is_refused():
    with pytest.raises(stepwise.StepwiseError, match=r"'stpe1' names no step.*'step1'"):
        stepwise.wrap(row(search).compile(), learn=["stpe1"])


def test_a_shed_run_does_not_learn(monkeypatch):
    graph = stepwise.wrap(row(unreadable(EACH)).compile(), learn=True)
    teach(graph)
    monkeypatch.setattr(governor.GOVERNOR, "allows", lambda costs, **how: False)
    assert not early(run(graph))


def test_runs_that_gain_nothing_are_mostly_left_unwatched_until_one_gains(monkeypatch):
    monkeypatch.setattr(review, "PATIENCE", 1)
    monkeypatch.setattr(review, "MOST_EXAMPLES", 3)
    monkeypatch.setattr(review, "CYCLE", 5)
    graph = stepwise.wrap(row(unreadable(EACH)).compile(), learn=True)
    assert [*map(early, teach(graph, runs=7))] == [0, 0, 0, 0, 0, 2, 2]


def test_memory_stays_within_its_bound(monkeypatch):
    monkeypatch.setattr(memory, "MAX_BYTES", 40_000)
    graph = stepwise.wrap(row(unreadable(EACH)).compile(), learn=True)
    for tenant in range(6):
        with stepwise.scope(tenant=f"tenant {tenant}"):
            run(graph)
    with stepwise.scope(tenant="last"):
        teach(graph)
        assert early(run(graph)) == 2 and 20_000 < memory.MEMORY.bytes <= 40_000
