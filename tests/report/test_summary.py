import json

from stepwise.analysis.tree import OUTSIDE
from stepwise.report.steps import TokenCounts
from stepwise.report.summary import summarise
from stepwise.trace.model import Decision
from tests.analysis.traces import Run, after, diamond, observed


def timings(step):
    return step.model_ms, step.network_ms, step.tool_ms, step.queue_ms, step.self_ms


def test_the_json_has_the_documented_shape():
    report = json.loads(summarise(diamond().trace).to_json())
    assert (report["total_ms"], report["floor_ms"], report["saved_ms"]) == (400, 400, 100)
    assert report["tokens"] == {"input": 30, "output": 1, "cached": 8}
    assert [(leg["name"], leg["ms"]) for leg in report["critical_path"]] == [("right", 300), ("join", 100)]
    fields = ("name", "model_ms", "network_ms", "tool_ms", "queue_ms", "self_ms")
    assert [report["steps"][1][field] for field in fields] == ["right", 270, 30, 0, 0, 0]


def test_a_run_that_speculates_is_not_told_to():
    trace, fixes = diamond().trace, ["stepwise.wrap(graph, speculate=True)", "another"]
    trace.decisions = [Decision("undecided", False, "left", "a branch", fix=fix) for fix in fixes]
    assert [decision.fix for decision in summarise(trace).decisions] == fixes
    trace.speculate = True
    assert [decision.fix for decision in summarise(trace).decisions] == [None, "another"]


def test_observe_mode_reports_what_each_mode_would_save():
    estimates = summarise(observed().trace).estimates
    assert (estimates.on_saves_ms, estimates.speculate_saves_ms) == (100, 200)


def test_what_was_not_measured_is_null_and_what_did_not_happen_is_zero():
    run = Run()
    step = run.step("two calls", 0, 100)
    run.add("model", "m", step, 0, 40, network_ms=10)
    run.add("model", "m", step, 40, 90, retries=2, first_token_ms=7)
    run.step("none", 100, 105)
    calls, none = summarise(run.trace).steps
    assert (timings(calls), calls.tokens) == ((90, None, 0, 0, 10), TokenCounts(None, None, None))
    assert (calls.retries, calls.first_token_ms) == (2, 7)
    assert (timings(none), none.tokens) == ((0, 0, 0, 0, 5), TokenCounts(0, 0, 0))


def test_a_retriever_counts_its_inner_read_once_whether_direct_early_or_merged():
    run = Run()
    first = run.add("http", "GET", run.add("retrieval", "r", run.step("a", 0, 52), 0, 52), 1, 51)
    early = run.add("retrieval", "r", run.step("b", 52, 64), 52, 64)
    run.add("http", "GET", early, 53, 63, (3, 63), how="early", needs=after())
    merged = run.add("retrieval", "r", run.step("c", 64, 66), 64, 66)
    run.add("http", "GET", merged, 65, 65, how="merged", needs=after(first))
    assert [step.tool_ms for step in summarise(run.trace).steps] == [52, 62, 2]


def test_a_subgraph_inside_a_tool_has_its_own_rows():
    run = Run()
    tool = run.add("tool", "delegate", run.step("tools", 0, 110), 2, 108, input_tokens=50)
    run.add("model", "m", run.step("inner", 4, 104, tool), 5, 103, network_ms=8, input_tokens=50)
    summary = summarise(run.trace)
    outer, inner = summary.steps
    assert (timings(outer), timings(inner)) == ((0, 0, 6, 0, 4), (90, 8, 0, 0, 2))
    assert (inner.depth, inner.parent) == (1, outer.id)
    assert (outer.tokens.input, inner.tokens.input, summary.tokens.input) == (0, 50, 50)


def test_a_model_that_wraps_another_is_counted_once():
    run = Run()
    outer = run.asking("a", 0, 100, input_tokens=9)
    run.add("model", "inner", outer, 1, 99, input_tokens=9)
    summary = summarise(run.trace)
    assert (summary.steps[0].model_ms, summary.tokens.input) == (100, 9)


def test_wasted_calls_are_counted_apart():
    run = diamond()
    run.add("model", "m", run.trace.spans[0], None, None, (0, 50), how="wasted", input_tokens=7)
    summary = summarise(run.trace)
    assert (summary.wasted.calls, summary.wasted.tokens.input, summary.tokens.input) == (1, 7, 30)
    assert summary.steps[0].model_ms == 90
    run.add("model", "m", run.trace.spans[0], None, None, (0, 50), how="wasted", status="cancelled")
    assert (summary.wasted.uncounted_calls, summarise(run.trace).wasted.uncounted_calls) == (0, 1)


def test_a_call_outside_every_step_is_not_lost():
    run = Run()
    run.add("model", "router", None, 0, 30)
    assert [(step.name, step.model_ms) for step in summarise(run.trace).steps] == [(OUTSIDE, 30)]


def test_broken_parents_and_clocks_give_warnings_and_every_step():
    run = Run()
    first, second, orphan = run.step("a", 0, 10), run.step("b", 2, 8), run.step("c", 20, 15)
    first.parent, second.parent, orphan.parent = second.id, first.id, 99
    summary = summarise(run.trace)
    assert [step.name for step in summary.steps] == ["a", "b", "c"]
    assert len(summary.warnings) == 2


def test_very_deep_nesting_is_read():
    run, parent = Run(), None
    for _ in range(3000):
        parent = run.step("s", 0, 10, parent)
    assert len(summarise(run.trace).steps) == 3000
