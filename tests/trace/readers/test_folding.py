"""One call counts once, and what is guessed about dependencies errs towards the order seen."""

import json

import pytest

from stepwise.report.summary import summarise
from stepwise.trace import readers
from stepwise.trace.readers import infer
from tests.support.foreign import Item, genai, langsmith, otlp, otlp_document, otlp_span

RUN = Item(1, None, "chain", "run", 0, 1000)


def models(runs):
    (run,) = runs
    return [(span.name, span.input_tokens) for span in run.trace.spans if span.kind == "model"]


@pytest.mark.parametrize("layers", [2, 3, 4])
def test_a_call_that_each_layer_reports(write, read, layers):
    calls = [Item(2 + at, 1 + at, "llm", f"layer{at}", at * 5, 900 - at * 5, (100, 10)) for at in range(layers)]
    runs = read(write([RUN, *calls]))
    assert models(runs) == [(f"layer{layers - 1}", 100)]
    assert summarise(runs[0].trace).tokens.input == 100


@pytest.mark.parametrize(
    ("outer", "inner"), [((100, 10), (100, 10)), (None, (100, 10)), ((100, 10), None), (None, None)]
)
def test_a_call_that_two_instrumentations_report_side_by_side(read, outer, inner):
    first, second = Item(2, 1, "llm", "gpt", 0, 900, outer), Item(3, 1, "llm", "gpt-1", 3, 899, inner)
    spans = [otlp_span(item, genai(item)) for item in (RUN, first, second)]
    assert models(read(otlp_document(langchain=spans[:2], openai=spans[2:]))) == [("gpt-1", (outer or inner) and 100)]


def test_an_sdks_span_in_a_trace_of_its_own(read):
    items = [
        RUN,
        Item(2, 1, "llm", "gpt", 0, 900, (100, 10)),
        Item(3, None, "llm", "gpt-1", 3, 899, (100, 10), trace=2),
    ]
    spans = [otlp_span(item, genai(item)) for item in items]
    assert models(read(otlp_document(langchain=spans[:2], openai=spans[2:]))) == [("gpt-1", 100)]


def test_an_sdks_span_under_two_of_a_frameworks(read):
    calls = [Item(2 + at, 1 + at, "llm", f"layer{at}", at, 900, (100, 10)) for at in range(3)]
    spans = [otlp_span(item, genai(item)) for item in (RUN, *calls)]
    assert models(read(otlp_document(adk=spans[:3], openai=spans[3:]))) == [("layer2", 100)]


def test_equal_calls_at_once_are_still_two(write, read):
    calls = [Item(2, 1, "llm", "m", 0, 900, (100, 10)), Item(3, 1, "llm", "m", 1, 899, (100, 10))]
    assert summarise(read(write([RUN, *calls]))[0].trace).tokens.input == 200


def test_a_model_inside_a_tool_inside_a_model_is_another_call(write, read):
    outer, tool = Item(2, 1, "llm", "a", 0, 900, (100, 10)), Item(3, 2, "tool", "ask", 400, 900)
    summary = summarise(read(write([RUN, outer, tool, Item(4, 3, "llm", "b", 410, 890, (7, 1))]))[0].trace)
    assert summary.tokens.input == 107
    assert [(step.model_ms, step.tool_ms) for step in summary.steps] == [(400, 0), (0, 500)]


def test_an_agents_total_stands_where_its_calls_were_not_exported(write, read):
    items = [Item(1, None, "chain", "run", 0, 1000, (500, 50)), Item(2, 1, "llm", "m", 0, 100, (100, 10))]
    assert summarise(read(write(items))[0].trace).tokens.input == 500


def test_failed_requests_inside_a_call_are_its_retries(read):
    call = Item(2, 1, "llm", "m", 0, 900, (100, 10))
    spans = [otlp_span(item, genai(item)) for item in (RUN, call)]
    for number, (start, end, code) in enumerate([(0, 50, 429), (400, 900, 200)], 3):
        told = {"http.method": "POST", "http.url": "https://me:pw@api.example/v1", "http.status_code": code}
        spans.append(otlp_span(Item(number, 2, "", "POST", start, end), told) | {"kind": 3})
    _, span = read(otlp_document(app=spans))[0].trace.spans
    assert (span.retries, span.host) == (1, "api.example")


def test_framework_plumbing_is_folded(read):
    names = ["answer", "RunnableSequence", "ChatPromptTemplate"]
    chains = [Item(2 + at, 1 + at, "chain", name, 0, 900 if at < 2 else 1) for at, name in enumerate(names)]
    trace = read(langsmith([RUN, *chains, Item(5, 3, "llm", "m", 1, 900)]))[0].trace
    assert [(span.name, span.parent) for span in trace.spans] == [("answer", None), ("m", 1)]


CATS, DOGS = "cats sleep for most of the day", "dogs like to walk in the rain"


def floor(read, second_prompt, last_prompt, kind="llm"):
    calls = [
        Item(2, 1, kind, "m", 0, 400, None, "Tell me about cats", CATS),
        Item(3, 1, "llm", "m", 400, 800, None, second_prompt, DOGS),
        Item(4, 1, "llm", "m", 800, 1000, None, last_prompt, "done"),
    ]
    return summarise(read(otlp([RUN, *calls]))[0].trace).floor_ms


def test_a_call_that_quotes_nothing_of_an_answer_need_not_wait_for_it(read):
    assert floor(read, "Tell me about dogs", f"Compare {CATS} with {DOGS}") == 600


def test_a_large_export_is_searched_from_its_latest_run_or_the_one_picked(tmp_path, home, monkeypatch):
    monkeypatch.setattr(infer, "MAX_ALL_CHARACTERS", 1)
    texts = [("Tell me about cats", CATS), ("Tell me about dogs", DOGS), (f"Compare {CATS} with {DOGS}", "done")]
    items = [
        Item(at + 1, None, "llm", "m", run * 10 + at, run * 10 + at + 1, None, *text, trace=run)
        for run in (1, 2)
        for at, text in enumerate(texts)
    ]
    (path := tmp_path / "runs.json").write_text(json.dumps(otlp(items)))
    runs = readers.load(str(path), home) + readers.load(f"{path}#{1:032x}", home)
    assert [summarise(run.trace).floor_ms for run in runs] == [3, 2, 2]


def test_a_call_moves_with_the_retrieval_that_it_quotes(read):
    calls = [
        Item(2, 1, "llm", "m", 0, 400, None, "Tell me about cats", CATS),
        Item(3, 1, "retriever", "r", 400, 500, None, "dogs", "a file on hounds and terriers"),
        Item(4, 1, "llm", "m", 500, 800, None, "Sum up a file on hounds and terriers", DOGS),
        Item(5, 1, "llm", "m", 800, 1000, None, f"Compare {CATS} with {DOGS}", "done"),
    ]
    assert summarise(read(otlp([RUN, *calls]))[0].trace).floor_ms == 600


@pytest.mark.parametrize(
    ("second", "last", "kind"),
    [
        (f"Given that {CATS}, and dogs?", f"Compare {CATS} with {DOGS}", "llm"),
        ("Tell me about dogs", f"Shorten {DOGS}", "llm"),
        ("Tell me about dogs", f"Compare {CATS} with {DOGS}", "tool"),
        (None, None, "llm"),
    ],
    ids=["quoted", "it may have picked a branch", "it may have had an effect", "no prompts"],
)
def test_doubt_means_the_order_seen(read, second, last, kind):
    assert floor(read, second, last, kind) == 1000
