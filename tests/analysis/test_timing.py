import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stepwise.analysis.dag import build, replay
from stepwise.analysis.timing import timing
from stepwise.analysis.tree import build_tree
from stepwise.report.summary import summarise
from stepwise.trace.model import Needs, Span
from stepwise.trace.served import Served
from tests.analysis.traces import Run, after, chain, diamond, observed


def times(run):
    return timing(build_tree(run.trace))


def test_early_calls_are_put_back_in_line_for_the_plain_time():
    found = times(diamond())
    assert (found.floor_ms, found.plain_ms, found.on_ms) == (400, 500, None)
    assert list(found.critical_path.items()) == [(4, 300), (6, 100)]


@pytest.mark.parametrize(("measured_ms", "saved_ms"), [(None, 100), (150, 100), (60, 60), (-20, 0)])
def test_the_saving_is_at_most_what_compare_measured(measured_ms, saved_ms):
    trace = diamond().trace
    trace.measured_saving_ms = measured_ms
    assert summarise(trace).saved_ms == saved_ms


def test_an_observed_run_estimates_both_modes():
    found = times(observed())
    assert (found.plain_ms, found.floor_ms, found.on_ms, found.speculate_ms) == (500, 400, 400, 300)


@pytest.mark.parametrize(("pooled", "plain_ms"), [(None, 450), (2, 400)])
def test_a_wait_that_calls_shared_is_not_counted_as_saved(pooled, plain_ms):
    run = diamond()
    run.trace.spans[3].served = Served(held_ms=50, pooled=pooled)
    assert times(run).plain_ms == plain_ms


def test_a_true_chain_has_no_slack():
    found = times(chain(12))
    assert found.floor_ms == found.plain_ms == 120


def test_since_holds_a_call_until_the_real_run_reaches_that_span():
    run = Run(mode="observe")
    run.asking("first", 0, 100)
    gate = run.step("gate", 100, 150)
    run.asking("last", 150, 350, needs=after(since=gate))
    assert times(run).floor_ms == 300


def test_a_step_waits_for_every_parallel_step_before_it():
    run = Run(mode="observe")
    run.asking("warm", 0, 100)
    run.asking("fixed", 100, 250)
    run.asking("free", 100, 300, needs=after())
    run.step("join", 300, 310)
    assert times(run).floor_ms == 260


def test_calls_gathered_in_one_step_stay_side_by_side_in_the_plain_time():
    run = Run()
    run.step("before", 0, 50)
    step = run.step("gather", 50, 100)
    for _ in range(3):
        run.add("model", "m", step, 50, 100, (0, 100), how="early", needs=after())
    assert times(run).plain_ms == 150


def test_a_merged_read_would_have_cost_what_it_shared():
    run = Run()
    first = run.add("retrieval", "r", run.step("a", 0, 80), 0, 80)
    run.add("retrieval", "r", run.step("b", 80, 81), 80, 80, how="merged", needs=after(first))
    assert (times(run).floor_ms, times(run).plain_ms) == (81, 161)


def test_a_read_inside_a_retriever_is_replayed_too():
    run = Run()
    run.asking("a", 0, 100)
    retriever = run.add("retrieval", "r", run.step("b", 100, 102), 100, 102)
    run.add("http", "GET", retriever, 101, 101, (0, 60), how="early", needs=after())
    assert times(run).plain_ms == 162


def test_queueing_is_left_out_of_the_floor_only():
    run = Run(mode="observe")
    run.asking("limited", 0, 140, (40, 140), queue_ms=40)
    found = times(run)
    assert (found.floor_ms, found.on_ms) == (100, 140)


def test_a_tool_started_during_the_stream_that_it_needs_keeps_its_start():
    run = Run()
    model = run.asking("agent", 0, 100)
    run.add("tool", "t", run.step("tools", 100, 160), 100, 160, (60, 160), how="early", needs=after(model))
    assert (times(run).floor_ms, times(run).plain_ms) == (160, 200)


def test_a_wasted_call_is_on_no_path():
    run = chain(2)
    run.add("model", "m", None, None, None, (0, 900), how="wasted")
    assert times(run).floor_ms == 20


@pytest.mark.parametrize("overlap", [0, 500])
def test_the_dag_is_linear_in_spans(overlap):
    run = Run()
    for index in range(1000):
        run.asking("s", index, index + 1 + overlap)
    graph = build(build_tree(run.trace), "needs")
    assert len(graph.edges) < 5 * len(run.trace.spans)


moments = st.integers(-2, 12).map(float)
ids = st.integers(0, 9)
needs = st.none() | st.builds(Needs, st.lists(ids, max_size=3), st.none() | ids)
spans = st.builds(
    Span,
    id=st.just(0),
    parent=st.none() | ids,
    kind=st.sampled_from(["step", "model", "tool"]),
    name=st.just("s"),
    start_ms=moments,
    end_ms=moments,
    asked_ms=st.none() | moments,
    got_ms=st.none() | moments,
    how=st.sampled_from(["direct", "early", "merged", "wasted"]),
    needs=needs,
    needs_guessing=needs,
    queue_ms=moments,
)


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(st.lists(spans, max_size=8), st.sampled_from(["needs", "guessing"]))
def test_any_spans_give_a_dag_no_longer_than_the_run(found, starts):
    trace = Run(total_ms=10, spans=found).trace
    for number, span in enumerate(found, 1):
        span.id = number
    graph = build(build_tree(trace), starts)
    result = replay(graph)
    assert min(result.reached) == 0, "a moment on a cycle is never reached"
    assert sum(result.path.values()) == result.total_ms <= 10
    assert summarise(trace).saved_ms >= 0


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(st.lists(spans, max_size=8))
def test_a_run_with_nothing_early_replays_to_its_own_length(found):
    for number, span in enumerate(found, 1):
        span.id, span.how = number, "direct"
    assert replay(build(build_tree(Run(total_ms=10, spans=found).trace), "asked")).total_ms == 10


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(st.lists(spans, max_size=8))
def test_a_replay_of_the_run_as_it_ran_gives_back_every_time(found):
    for number, span in enumerate(found, 1):
        span.id = number
    tree = build_tree(Run(total_ms=10, spans=found).trace)
    graph = build(tree, "ran")
    reached = replay(graph).reached
    for node in list(tree.root.walk())[1:]:
        assert [reached[moment] for moment in graph.moments[node.span.id]] == [
            node.asked,
            node.start,
            node.end,
            node.got,
        ]


def test_no_call_starts_before_the_graph_has():
    run = Run(mode="observe")
    run.asking("one", 90, 190, needs=after())
    run.asking("two", 190, 290, needs=after())
    found = timing(build_tree(run.trace))
    assert (found.floor_ms, found.on_ms) == (190, 190)


def test_the_critical_path_follows_the_data_though_collecting_the_answers_took_longer():
    run = Run()
    first = run.asking("first", 0, 100, needs=after())
    for at in range(100, 400, 50):
        run.asking("collect", at + 50, at + 50, (0, 90), how="early", needs=after())
    last = run.asking("last", 400, 400, (100, 300), how="early", needs=after(first))
    assert (times(run).floor_ms, times(run).critical_path) == (400, {first.id: 100, last.id: 200})
