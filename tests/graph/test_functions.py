"""Runs of code that is no graph."""

import asyncio
import contextvars
import inspect
import threading
import time

import pytest

from stepwise import StepwiseError, extend, read_only, scope, wrap
from tests.support.server import URL, server
from tests.support.steps import aask, ask, row, say, search, write
from tests.support.watching import GIVEN, Recorder, on_loop, watch

chosen = contextvars.ContextVar("chosen", default=None)
look_up = read_only(search)
FAR = {"far": {"kind": "openai", "url": f"{URL}/v1"}}  # declared, and not as local


def outline(topic, *, parts="ab"):
    return [ask(f"{part} {topic}") for part in parts]


async def outline_async(topic, *, parts="ab"):
    return [await aask(f"{part} {topic}") for part in parts]


def called(function, *args, **kwargs):
    result = function(*args, **kwargs)
    return on_loop(result) if inspect.iscoroutine(result) else result


@pytest.mark.parametrize("function", [outline, outline_async])
def test_a_function_is_read_ahead_and_traced(function):
    expected, wrapped = called(function, "tides", parts="abc"), extend.wrap_function(function)
    traffic = server.expect(together="a b c")
    with extend.listen() as traces:
        assert called(wrapped, "tides", parts="abc") == expected
    assert traffic.meetings[0].met and len(traffic.log) == 3
    (trace,) = traces
    assert (trace.graph, [span.kind for span in trace.spans]) == (function.__name__, ["step", *["model"] * 3])
    assert trace.drawn == {function.__name__: f"{__file__}:{function.__code__.co_firstlineno}"}
    assert inspect.signature(wrapped) == inspect.signature(function)
    assert inspect.iscoroutinefunction(wrapped) == inspect.iscoroutinefunction(function)


def test_reads_are_merged_until_a_write():
    @extend.wrap_function
    def check():
        before = [look_up("a"), look_up("a")]
        write("note")
        return before, look_up("a")

    traffic = server.expect()
    before, after = check()
    assert traffic.labels() == ["a", "note", "a"]
    assert "note" in after and "note" not in before[1]


def nap(seconds):
    time.sleep(seconds)
    return "rested"


@pytest.mark.parametrize("options", [{}, {"read_only": ["nap"]}, {"harmless": ["nap"]}])
def test_a_function_that_could_run_early_as_a_step_just_runs(options):
    wrapped = extend.wrap_function(nap, **options)
    assert [wrapped(0.01) for _ in range(3)] == ["rested"] * 3


def test_a_method_keeps_its_callers_thread_context_and_objects():
    class Agent:
        @extend.wrap_function
        def act(self, log):
            chosen.set("tea")
            log.append(threading.current_thread())
            return log

    log = []
    assert Agent().act(log) is log
    assert (log, chosen.get()) == ([threading.current_thread()], "tea")


@pytest.mark.parametrize("error", [ValueError("no"), StopIteration(), KeyboardInterrupt()])
def test_an_exception_passes_untouched(error):
    def fail():
        raise error

    with extend.listen() as traces, pytest.raises(type(error)) as raised:
        extend.wrap_function(fail)()
    assert raised.value is error and not hasattr(error, "__notes__")
    assert traces[0].status == ("error" if isinstance(error, Exception) else "cancelled")


def test_cancelling_ends_the_run_and_its_early_calls():
    async def cancel():
        task = asyncio.create_task(extend.wrap_function(outline_async)("tides"))
        assert await asyncio.to_thread(traffic.wait, lambda: len(traffic.log) == 2)
        task.cancel()
        await asyncio.wait([task])

    traffic = server.expect(hold="a b")
    with extend.listen() as traces:
        on_loop(cancel())
    assert traces[0].status == "cancelled"
    assert traffic.wait(lambda: all(request.abandoned for request in traffic.log))


def test_a_graph_inside_joins_the_run_and_its_callbacks_hear_nothing_more():
    graph, plain, wrapped = row(say("a"), say("b")).compile(), Recorder(), Recorder()
    expected = graph.invoke(GIVEN, {"callbacks": [plain]})

    @extend.wrap_function
    def serve():
        return graph.invoke(GIVEN, {"callbacks": [wrapped]})

    traffic = server.expect(together="a b")
    with extend.listen() as traces:
        assert serve() == expected
    assert [event[0] for event in wrapped.events] == [event[0] for event in plain.events]
    assert traffic.meetings[0].met and len(traces) == 1


def test_inside_a_graph_it_keeps_its_own_options():
    def graph(function):
        return wrap(row(say("c"), lambda state: {"a": function("tides")}).compile())

    seen = watch(graph(extend.wrap_function(outline)), "invoke", together="a b")
    assert seen.error is None and seen.traffic.meetings[0].met and len(seen.traces) == 1
    seen = watch(graph(extend.wrap_function(outline, call_ahead=False)), "invoke", linger="c a")
    assert seen.error is None and seen.traffic.in_turn("cab")


def test_off_records_nothing_and_a_scope_still_holds():
    wrapped = extend.wrap_function(outline, mode="off", endpoints=FAR)
    with extend.listen() as traces:
        assert wrapped("tides") == outline("tides")
    assert not traces
    with scope(local_only=True), pytest.raises(StepwiseError, match="local_only"):
        wrapped("tides")


def test_a_scope_holds_for_a_coroutine_that_a_plain_function_returns():
    wrapped = extend.wrap_function(lambda topic: outline_async(topic), endpoints=FAR)
    assert called(wrapped, "tides") == outline("tides")
    with scope(local_only=True), pytest.raises(StepwiseError, match="local_only"):
        called(wrapped, "tides")


def test_the_settings_can_confine_a_function_by_its_name():
    with pytest.raises(StepwiseError, match="local_only"):
        extend.wrap_function(outline, endpoints=FAR, graphs={"outline": {"local_only": True}})("tides")


def test_what_cannot_be_wrapped_is_named():
    def words():
        yield "a"

    with pytest.raises(StepwiseError, match="A generator cannot"):
        extend.wrap_function(words)
    with pytest.raises(StepwiseError, match="Did you mean 'speculate'"):
        extend.wrap_function(outline, speculat=True)


class Framework:
    def use(self, tool, argument):
        return tool(argument)


extend.tap(Framework, "use", lambda a: extend.Call(kind="tool", name="use", code=a["tool"], key=a["argument"]))


def audit():
    """Stands for a hook."""


def twice(query):
    return [look_up(query), look_up(query)]


@pytest.mark.parametrize(
    ("tools", "hooks", "options", "labels"),
    [
        ([look_up, look_up], [], {}, "a"),
        ([look_up, len, look_up], [], {}, "aa"),
        ([look_up, len, look_up], [], {"harmless": ["len"]}, "a"),
        ([look_up, look_up], [audit], {}, "aa"),
        ([look_up, look_up], [audit], {"harmless": ["audit"]}, "a"),
        ([look_up, look_up], [], {"merge": False}, "aa"),
        ([read_only(ask)] * 2, [], {}, "aa"),
        ([twice], [], {}, "aa"),
    ],
)
def test_another_frameworks_tools_merge_only_where_every_effect_is_seen(tools, hooks, options, labels):
    async def run():
        async with extend.Runs("agent", **options).begin(hooks):
            return [Framework().use(tool, "a") for tool in tools]

    traffic = server.expect()
    with extend.listen() as traces:
        answers = on_loop(run())
    assert traffic.labels() == list(labels)
    assert answers == [tool("a") for tool in tools]
    assert any("audit" in (decision.fix or "") for decision in traces[0].decisions) == bool(hooks and not options)


def test_arguments_that_differ_from_run_to_run_are_no_fault():
    wrapped = extend.wrap_function(outline)
    for topic in ("moons", "winds", "waves"):
        server.expect(unhurried=True)
        wrapped(topic)
    traffic = server.expect(together="a b")
    wrapped("tides")
    assert traffic.meetings[0].met and len(traffic.log) == 2
