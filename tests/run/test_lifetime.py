"""What belongs to one run: its context, its table and its early calls."""

import asyncio
import contextvars
import gc
import sys
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from langgraph.config import get_config
from langgraph.types import interrupt
from openai import BadRequestError

import stepwise
from stepwise.trace import recorder
from tests.support.harness import asynchronous, invoked
from tests.support.server import server
from tests.support.steps import aask, ask, library, llm, row, say, search
from tests.support.watching import GIVEN, on_loop, watch

user = contextvars.ContextVar("user")


@stepwise.read_only
def whose():
    return search(f"b {user.get()} {get_config()['configurable']['team']}")[0]


@invoked
def test_each_early_call_has_the_context_of_its_own_run(way):
    graph = stepwise.wrap(row(say("a"), lambda state: {"b": whose()}).compile())

    def start(name, invoke):
        user.set(name)
        return invoke(GIVEN, {"configurable": {"team": name.upper()}})

    async def arun(name):
        return await start(name, graph.ainvoke)

    async def both():
        return await asyncio.gather(arun("ada"), arun("bob"))

    traffic = server.expect(together="a a b b")
    with ThreadPoolExecutor() as pool:
        results = on_loop(both()) if way == "ainvoke" else pool.map(start, ["ada", "bob"], [graph.invoke] * 2)
    assert [result["b"] for result in results] == ["hit 1 for b ada ADA", "hit 1 for b bob BOB"]
    assert traffic.meetings[0].met
    assert len(traffic.log) == 4


def test_the_callers_stream_loop_is_outside_the_run():
    graph = stepwise.wrap(row(say("a"), say("b")).compile())
    traffic = server.expect()
    with recorder.listen() as traces:
        for _ in graph.stream(GIVEN):
            library.invoke("mine again")
    assert traffic.labels("read") == ["mine", "mine"]
    assert {span.kind for span in traces[0].spans} == {"step", "model"}


def awaiting(key):
    async def step(state):
        return {key: await aask(f"{key} {state['question']}")}

    return step


def leave_stream(graph, traffic):
    stream = graph.stream(GIVEN, stream_mode="updates")
    next(stream)
    stream.close()


async def leave_astream(graph, traffic):
    stream = graph.astream(GIVEN, stream_mode="updates")
    await anext(stream)
    await stream.aclose()


async def cancel_ainvoke(graph, traffic):
    running = asyncio.create_task(graph.ainvoke(GIVEN))
    await asyncio.to_thread(traffic.wait, lambda: traffic.meetings[0].met)
    running.cancel()
    await asyncio.gather(running, return_exceptions=True)


def threads_in_a_model_call():
    stacks = [traceback.walk_stack(frame) for frame in sys._current_frames().values()]
    return [stack for stack in stacks if any("openai" in frame.f_code.co_filename for frame, _ in stack)]


async def nothing_is_left(traffic):
    """The loop keeps turning meanwhile, as cancelled tasks need it to unwind."""

    def hung_up():
        return all(request.abandoned for request in traffic.log if request.label in traffic.hold)

    done = await asyncio.to_thread(traffic.wait, lambda: hung_up() and not threads_in_a_model_call())
    return done and asyncio.all_tasks() == {asyncio.current_task()}


@pytest.mark.parametrize(
    ("leave", "step"),
    [(leave_stream, say), (leave_astream, say), (leave_astream, awaiting), (cancel_ainvoke, awaiting)],
)
def test_a_run_that_is_left_cancels_its_early_calls(leave, step):
    graph = stepwise.wrap(row(step("a"), step("b"), step("c")).compile())
    traffic = server.expect(together="a b c", hold="b c")
    with recorder.listen() as traces:
        if coroutine := leave(graph, traffic):
            on_loop(coroutine)
    assert traffic.meetings[0].met
    assert on_loop(nothing_is_left(traffic))
    assert [trace.status for trace in traces] == ["cancelled"]
    assert [span.status for span in traces[0].spans if span.how in ("early", "wasted")] == ["cancelled"] * 2


def test_a_failed_run_cancels_its_early_calls_and_hides_them_from_callbacks(same):
    graph = row(lambda state: {"a": ask("broken prompt")}, say("b"))
    seen = same(graph, raises=BadRequestError, extra=1, together="broken b", hold="b", watched=True)
    assert on_loop(nothing_is_left(seen.traffic))
    assert (seen.traces[0].status, seen.traces[0].error) == ("error", type(seen.error).__name__)
    assert sorted(span.how for span in seen.spans("model")) == ["direct", "wasted"]


def book(state):
    return {"log": [library.invoke("book list")[0].page_content]}


@pytest.mark.parametrize("first_run_fails", [False, True])
def test_a_second_run_takes_nothing_from_the_first(way, first_run_fails):
    graph = stepwise.wrap(row(say("a"), say("b"), book).compile())
    first = watch(graph, way, together="a b book", linger="a", failures={"a": [500] * first_run_fails})
    assert (first.error is not None) == first_run_fails
    assert sorted(watch(graph, way).traffic.labels()) == ["a", "b", "book"]


def test_the_table_is_dropped_at_a_pause(same):
    seen = same(row(book, lambda state: {"a": interrupt("go on?")}, book), resume=["yes"])
    assert [request.leg for request in seen.traffic.log] == [0, 1]


@pytest.mark.parametrize(("options", "together"), [({"call_ahead": False, "merge": False}, ""), ({}, "a b")])
def test_a_context_that_outlives_its_stream_keeps_none_of_the_chunks(options, together, monkeypatch):
    """A timer or a connection keeps the context that it was made in. Chunks held there would slow the collector."""
    contexts, chunks, convert = [], [], type(llm)._convert_chunk_to_generation_chunk

    def converting(*args):
        contexts.append(contextvars.copy_context())
        chunks.append(weakref.ref(chunk := convert(*args)))
        return chunk

    monkeypatch.setattr(type(llm), "_convert_chunk_to_generation_chunk", converting)
    graph = stepwise.wrap(row(say("a"), say("b")).compile(), early_steps=False, early_tools=False, **options)
    server.expect(together=together)
    with recorder.listen() as traces:
        list(graph.stream(GIVEN, stream_mode="messages"))
    gc.collect()
    assert any(span.how == "early" for span in traces[0].spans) == bool(together)
    assert chunks and not any(chunk() for chunk in chunks)


@asynchronous
def test_no_file_is_opened_on_the_event_loop(way):
    """LangGraph Server fails a run that blocks its loop. Imports are exempt there too."""
    opened, listening = [], [True]

    def listen(event, arguments):
        if listening and event in ("open", "os.mkdir", "os.scandir") and asyncio._get_running_loop():
            files = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe())]
            ours = any(file.startswith(stepwise.__path__[0]) for file in files)
            if ours and not any("importlib" in file for file in files):
                opened.append(arguments[0])

    graph = row(awaiting("a"), awaiting("b")).compile()
    watch(graph, way)  # the clients load their own files once
    graph = stepwise.wrap(graph)
    sys.addaudithook(listen)
    seen = watch(graph, way, together="a b")
    listening.clear()
    assert seen.traffic.meetings[0].met
    assert not opened
