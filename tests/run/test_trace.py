"""What the trace of a real run holds. The server's delays are the only times relied on, as lower bounds."""

import logging
from collections import Counter

import pytest
from langchain_core.rate_limiters import InMemoryRateLimiter
from langchain_core.tools import tool
from opentelemetry import trace as otel
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import stepwise
from stepwise.trace import store
from tests.support import forked
from tests.support.answers import USAGE
from tests.support.harness import two_ways
from tests.support.modules import script_file
from tests.support.server import URL
from tests.support.steps import ask, chat, graph_of, library, row, say, search, write
from tests.support.stored import latest
from tests.support.traffic import SLOW_S
from tests.support.watching import watch

HELD_MS = SLOW_S * 1000 - 1
TWO = row(say("a"), say("b"))
KEY = "planted0secret0value"


def traced(builder, way, options=None, **controls):
    return watch(stepwise.wrap(builder.compile(name="support"), **options or {}), way, **controls)


def stored(home):
    return b"".join(path.read_bytes() for path in home.rglob("*") if path.is_file()).decode(errors="replace")


def test_steps_and_their_calls(way, home):
    seen = traced(TWO, way, together="a b", slow="a b")
    (trace,), steps = seen.traces, seen.spans("step")
    direct, early = sorted(seen.spans("model"), key=lambda span: span.asked_ms)
    assert (trace.graph, trace.status, [step.name for step in steps]) == ("support", "ok", ["step1", "step2"])
    assert [(direct.parent, direct.how), (early.parent, early.how)] == [
        (steps[0].id, "direct"),
        (steps[1].id, "early"),
    ]
    assert early.start_ms < direct.end_ms <= early.asked_ms <= early.got_ms <= trace.total_ms
    for call in direct, early:
        assert call.end_ms - call.start_ms >= HELD_MS
        assert [call.input_tokens, call.output_tokens, call.cached_tokens] == list(USAGE.values())
        assert (call.name, call.provider, call.host.split(":")[0]) == ("stand-in", "openai", "127.0.0.1")
        assert "steps.py:" in call.site
        assert call.first_token_ms >= HELD_MS if "stream" in way else call.first_token_ms is None
    assert latest(home).id == trace.id


def test_network_time_is_what_the_server_did_not_spend(way):
    seen = traced(TWO, way, together="a b", slow="a b", lag_s=0.05)
    assert len(seen.spans("model")) == 2
    for call in seen.spans("model"):
        assert 49 <= call.network_ms <= call.end_ms - call.start_ms - HELD_MS + 1


@two_ways
def test_network_time_is_never_guessed(way):
    first, second = traced(TWO, way, slow="a b", lag_s=None).spans("model")
    assert first.network_ms in (None, first.connect_ms)
    assert second.network_ms in (None, second.connect_ms)


@two_ways
def test_tools_and_retrievals_hold_the_calls_inside_them(way):
    @tool
    def send(text: str) -> str:
        """Send it."""
        write(text)
        return ask("b sent")

    graph = row(lambda state: {"a": library.invoke("book list")}, lambda state: {"b": send.invoke("note this")})
    seen = traced(graph, way, slow="book note")
    (retrieval,), (call,), (model,) = seen.spans("retrieval"), seen.spans("tool"), seen.spans("model")
    assert (call.name, model.parent) == ("send", call.id)
    assert [span.parent for span in seen.spans("http")] == [retrieval.id, call.id]
    assert all(span.got_ms - span.start_ms >= HELD_MS for span in (retrieval, call))
    assert sum(span.input_tokens or 0 for span in seen.traces[0].spans) == USAGE["input"]


@two_ways
def test_a_subgraphs_steps_are_children_of_its_step(way):
    outer, *inner = traced(row(TWO.compile()), way).spans("step")
    assert [step.parent for step in inner] == [outer.id] * 2


@two_ways
def test_the_wait_for_a_rate_limiter_is_queue_time(way):
    limiter = InMemoryRateLimiter(requests_per_second=10, check_every_n_seconds=0.01)
    (call,) = traced(row(say("a", model=chat(rate_limiter=limiter))), way).spans("model")
    assert call.queue_ms >= 99


@two_ways
def test_retries_and_errors(way):
    graph = row(say("a", model=chat(max_retries=3)), lambda state: ask(f"broken {state['a']}"))
    seen = traced(graph, way, failures={"a": [500, 500]})
    assert [(call.retries, call.status) for call in seen.spans("model")] == [(2, "ok"), (0, "error")]
    assert [step.error for step in seen.spans("step")] == [None, type(seen.error).__name__]


@two_ways
@pytest.mark.parametrize("store_content", [False, True])
def test_prompts_and_answers_are_stored_only_on_request(way, home, store_content):
    graph = row(say("a"), lambda state: {"b": search(f"b {state['question']}")})
    seen = traced(graph, way, {"store_content": store_content}, given={"question": "private0matter"})
    answer = seen.results[-1]["a"].split()[1]
    assert "step1" in stored(home)
    assert ["private0matter" in stored(home), answer in stored(home)] == [store_content] * 2


def test_nothing_reaches_the_disk_when_asked(home):
    assert traced(TWO, "invoke", {"store_traces": False, "speculate": True}).traces
    assert not list(home.iterdir())


@pytest.fixture
def exported(monkeypatch):
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(otel, "_TRACER_PROVIDER", provider)  # the public setter works only once
    return exporter


@two_ways
@pytest.mark.parametrize("store_content", [False, True])
def test_a_key_reaches_no_trace_file_or_log(way, home, caplog, exported, store_content):
    with_a_key = chat(api_key=KEY, default_headers={"x-token": KEY}, default_query={"key": KEY})
    in_the_address = chat(base_url=URL.replace("//", f"//user:{KEY}@") + "/v1")

    def fail(state):
        raise PermissionError(f"refused key {KEY}")

    graph = row(
        say("a", model=with_a_key),
        say("b", model=in_the_address),
        lambda s: {"c": search("c go", api_key=KEY)},
        fail,
    )
    config = {"configurable": {"api_key": KEY, "thread_id": KEY}, "metadata": {"token": KEY}}
    with caplog.at_level(logging.DEBUG, "stepwise"):
        seen = traced(graph, way, {"store_content": store_content}, config=config, slow="a")
    assert isinstance(seen.error, PermissionError)
    spans = [span.to_json() for span in exported.get_finished_spans()]
    assert spans and "step3" in stored(home)
    ours = [record.getMessage() for record in caplog.records if record.name.startswith("stepwise")]
    assert KEY not in f"{stored(home)} {seen.traces} {spans} {ours}"


def test_a_users_spans_nest_under_their_steps_in_one_trace(way, exported):
    provider = otel.get_tracer_provider()
    tracer = provider.get_tracer("app")

    def spanned(key):
        def step(state):
            with tracer.start_as_current_span(f"mine {key}"):
                return say(key)(state)

        return step

    graph = graph_of("START left last, START right", left=spanned("a"), right=spanned("b"), last=spanned("c"))
    with tracer.start_as_current_span("request"):
        traced(graph, way, slow="a")
    spans = exported.get_finished_spans()
    names = {span.context.span_id: span.name for span in spans}
    mine = [(span.name, names[span.parent.span_id]) for span in spans if span.name.startswith("mine")]
    assert sorted(mine) == [("mine a", "left"), ("mine b", "right"), ("mine c", "last")]
    assert len({span.context.trace_id for span in spans}) == 1
    assert Counter(span.attributes.get("gen_ai.usage.input_tokens") for span in spans)[USAGE["input"]] == 3
    assert otel.get_tracer_provider() is provider


def test_a_pause_is_no_error_and_is_linked_to_its_resumption_in_another_process(tmp_path, home):
    script = """
        from langgraph.checkpoint.sqlite import SqliteSaver
        from langgraph.types import Command, interrupt

        with SqliteSaver.from_conn_string(sys.argv[1]) as saver:
            builder = counting(1).add_node("ask", lambda s: {"n": interrupt("?")}).add_edge("step0", "ask")
            given = Command(resume=5) if sys.argv[2] == "resume" else {"n": 0}
            stepwise.wrap(builder.compile(saver)).invoke(given, {"configurable": {"thread_id": "1"}})
    """
    for leg in "start", "resume":
        assert forked.file(script_file(tmp_path, script), tmp_path / "checkpoints.db", leg).stderr == ""
    resumed = latest(home)
    paused = store.find_paused(home, resumed)
    assert [(paused.status, paused.resumed), (resumed.status, resumed.resumed)] == [
        ("paused", False),
        ("ok", True),
    ]
    assert [(span.status, span.error) for span in paused.spans] == [("ok", None), ("paused", None)]


def test_a_stalled_exporter_blocks_no_run_and_its_drops_are_counted(tmp_path):
    script = """
        import threading
        from opentelemetry import trace
        from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

        released, dropped = threading.Event(), []

        class Stalled(SpanProcessor):
            def on_end(self, span):
                released.wait()
                dropped.append(span.attributes.get("stepwise.dropped_exports", 0))

        trace.set_tracer_provider(TracerProvider(active_span_processor=Stalled()))
        graph = stepwise.wrap(counting(20).compile())
        for _ in range(150):
            graph.invoke({"n": 0})
        released.set()
        store.flush()
        graph.invoke({"n": 0})
        store.flush()
        print(len(dropped), dropped[-1])
    """
    exported, dropped = map(int, forked.file(script_file(tmp_path, script)).stdout.split())
    assert dropped > 0
    assert exported + dropped == 151 * 21
