"""Several calls in one step. Each case asks about three items."""

import asyncio
import random
import time
from concurrent.futures import ThreadPoolExecutor, as_completed

import pytest
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import PromptTemplate

from tests.support.harness import asynchronous, each, two_ways
from tests.support.steps import Plan, aask, ask, judge, library, llm, row, say, write

ALL = "item item item"


def a_loop(items):
    answers = []
    for item in items:
        answers.append(ask(f"item {item}"))
    return answers


def a_while_loop(items):
    left, answers = list(items), {}
    while left:
        item = left.pop()
        answers[item] = ask(f"item {item}")
    return answers


def a_comprehension(items):
    return {number: ask(f"item {item}") for number, item in enumerate(items)}


def a_generator_in_a_join(items):
    return "\n".join(ask(f"item {item}") for item in items)


def a_map(items):
    return list(map(ask, [f"item {item}" for item in items]))


def a_filter_by_verdict(items):
    kept = []
    for item in items:
        if not judge.invoke(f"item {item}").fine:
            print("dropped", item)
            continue
        kept.append(item)
    return kept


def deep_helpers(items, depth=4):
    return deep_helpers(items, depth - 1) if depth else a_loop(items)


def a_retry_loop(items):
    def patiently(prompt):
        for attempt in range(3):
            try:
                return ask(prompt)
            except Exception:
                if attempt == 2:
                    raise
                time.sleep(0.001 * 2**attempt)

    return [patiently(f"item {item}") for item in items]


def a_batch(items):
    chain = PromptTemplate.from_template("item {item}") | llm | StrOutputParser()
    return chain.batch([{"item": item} for item in items])


def a_pool_map(items):
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(ask, [f"item {item}" for item in items]))


def a_pool_of_futures(items):
    with ThreadPoolExecutor() as pool:
        futures = [pool.submit(ask, f"item {item}") for item in items]
        return sorted(future.result() for future in as_completed(futures))


def around(case):
    return row(say("a"), lambda state: {"b": case(state["items"])}, say("c"))


@each(
    "case",
    a_loop,
    a_while_loop,
    a_comprehension,
    a_generator_in_a_join,
    a_map,
    a_filter_by_verdict,
    deep_helpers,
    a_retry_loop,
)
@two_ways
def test_one_call_for_each_item(same, case):
    same(around(case), together=f"a {ALL} c")


def test_the_first_step_is_read_too(same):
    same(row(lambda state: {"a": a_loop(state["items"])}), together=ALL)


@each("case", a_batch, a_pool_map, a_pool_of_futures)
def test_calls_that_the_step_itself_runs_at_once(same, case):
    same(around(case), parallel=True, together=f"a {ALL} c")


async def awaited_in_turn(items):
    return [await aask(f"item {item}") for item in items]


async def gathered(items):
    return await asyncio.gather(*(aask(f"item {item}") for item in items))


async def a_task_group(items):
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(aask(f"item {item}")) for item in items]
    return [task.result() for task in tasks]


async def an_abatch(items):
    return [reply.content for reply in await llm.abatch([f"item {item}" for item in items])]


async def astreamed(items):
    return [chunk.content for item in items async for chunk in llm.astream(f"item {item}")]


async def in_a_thread(items):
    return await asyncio.to_thread(a_loop, items)


@asynchronous
@each("case", awaited_in_turn, gathered, a_task_group, an_abatch, astreamed, in_a_thread)
def test_async_calls(same, case):
    async def step(state):
        return {"b": await case(state["items"])}

    same(row(say("a"), step, say("c")), parallel=True, together=f"a {ALL} c")


def test_items_that_arrive_within_the_step(same):
    def research(state):
        topics = llm.with_structured_output(Plan).invoke("plan it").topics
        return {"a": [ask(f"sum {library.invoke(topic)[0].page_content}") for topic in topics]}

    same(row(research), together=[ALL, "sum sum sum"])


@pytest.mark.parametrize("warm", [False, True])
def test_a_hand_written_cache(same, warm):
    def build():
        cache = {"y": "known"} if warm else {}

        def cached(item):
            if item not in cache:
                cache[item] = ask(f"item {item}")
            return cache[item]

        return around(lambda items: [cached(item) for item in [*items, "x"]])

    same(build, together="a c" + " item" * (3 - warm))


def test_a_retry_after_a_failure_is_really_sent(same):
    same(row(lambda state: {"a": a_retry_loop(["x"])}, say("b")), failures={"item": [500]}, together="item b")


def each_prompt_needs_the_last_answer(items):
    summary = ""
    for item in items:
        summary = ask(f"item {item} {summary}")
    return summary


def the_results_so_far_feed_the_next_prompt(items):
    answers = []
    for item in items:
        answers.append(ask(f"item {item} {answers}"))
    return answers


def a_write_in_each_lap(items):
    for item in items:
        write(ask(f"item {item}"))


@two_ways
@each("case", each_prompt_needs_the_last_answer, the_results_so_far_feed_the_next_prompt, a_write_in_each_lap)
def test_where_each_call_must_wait_nothing_goes_early(same, case):
    same(around(case), together="a item", apart=ALL)


def test_a_list_that_is_taken_over_from_the_real_run_gets_the_pending_answer(same):
    def step(state):
        answers = []
        for item in state["items"]:
            stamp = " " * bool(time.time()) if item == "y" else ""  # the scout cannot foresee this call
            answers.append(ask(f"item {item} {answers}{stamp}"))
        return {"a": answers}

    same(row(step), apart=ALL)


def a_break_on_an_answer(items):
    for item in items:
        if judge.invoke(f"item {item}").fine:
            break
    return item


def a_short_circuit(items):
    return any(judge.invoke(f"item {item}").fine for item in items)


def a_generator_read_once(items):
    return next(ask(f"item {item}") for item in items)


@two_ways
@each("case", a_break_on_an_answer, a_short_circuit, a_generator_read_once)
def test_items_that_may_not_be_reached_are_not_asked_about(same, case):
    assert same(around(case), together="a item", linger="item").traffic.labels().count("item") == 1


@two_ways
def test_the_scout_resumes_from_real_values_within_a_step(same):
    def build():
        dice = random.Random(7)

        def step(state):
            drawn = [dice.random() for _ in state["items"]]
            return {"b": a_loop(drawn)}

        return row(say("a"), step)

    same(build, together=ALL)
