"""Look-ahead is shed where the process is short of CPU, least useful first, and comes back when there is room."""

import threading
import time
from contextlib import contextmanager

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

import stepwise
from stepwise.lookahead import governor, metrics, pauses, record
from stepwise.lookahead.governor import GOVERNOR, Costs, pays
from stepwise.runtime import clock
from tests.support.steps import ask, look, row, say
from tests.support.watching import GIVEN, watch

pytestmark = pytest.mark.governed
TWO = row(say("a"), say("b"))
CHAIN = row(say("a"), say("b", "a"))


@contextmanager
def other_runs(count, demand):
    seats = [GOVERNOR.enter(Costs(demand=demand)) for _ in range(count)]
    yield
    for seat in seats:
        GOVERNOR.leave(seat, spent_s=0, saved_s=0, predicted=False, finished=False)


def codes(seen):
    return {one.code for trace in seen.traces for one in trace.decisions}


def test_a_saturated_process_sheds_and_says_so_and_then_comes_back(monkeypatch):
    reader = InMemoryMetricReader()
    monkeypatch.setattr(metrics.metrics, "get_meter", MeterProvider([reader]).get_meter)
    metrics.install.cache_clear()
    graph = stepwise.wrap(TWO.compile())
    with other_runs(50, demand=0.02):
        seen = watch(graph, "invoke", linger="a")
        [scope] = reader.get_metrics_data().resource_metrics[0].scope_metrics
    figures = {each.name: each.data.data_points[0].value for each in scope.metrics}
    assert seen.traffic.in_turn(["a", "b"]) and codes(seen) == {"shed"} and not seen.traces[0].scout_ms
    assert (figures["stepwise.lookahead.shed"], figures["stepwise.lookahead.load"]) == (1, pytest.approx(1))
    assert watch(graph, "invoke", together="a b").traffic.meetings[0].met


def test_a_shed_run_is_the_same_and_is_timed_and_priced_but_not_outlined(same):
    with other_runs(50, demand=0.02):
        seen = same(row(look("a"), say("b", "a"), look("c")))
    calls = [span for span in seen.traces[0].spans if span.kind != "step"]
    [model] = [span for span in calls if span.kind == "model"]
    assert codes(seen) == {"shed"} and model.input_tokens and model.site and model.outline is None
    assert sum(span.kind == "http" and span.end_ms > span.start_ms for span in calls) == 2


def test_a_run_that_begins_in_a_surge_gets_its_look_ahead_once_that_is_over():
    def ends_the_surge(state):
        clock.skip(60)

    for _ in range(5):
        GOVERNOR.enter(Costs(demand=0.0, plain_cpu_s=20))
    graph = stepwise.wrap(row(say("a"), say("b"), ends_the_surge, say("c"), say("d")).compile())
    try:
        seen = watch(graph, "invoke", linger="a", together="c d")
    finally:
        clock.skip(-60)
    assert seen.traffic.in_turn(["a", "b"]) and seen.traffic.meetings[0].met


def test_a_graph_of_one_step_is_not_put_off_for_a_few_arrivals():
    for _ in range(5):
        GOVERNOR.enter(Costs(demand=0.0, plain_cpu_s=20))
    graph = stepwise.wrap(row(lambda state: {"a": [ask("a go"), ask("b go")]}).compile())
    assert GOVERNOR.surging() and watch(graph, "invoke", together="a b").traffic.meetings[0].met


def test_a_run_that_was_put_off_stays_so_on_a_busy_process_where_it_would_need_the_scout_in_place_of_its_plan():
    def ends_the_surge(state):
        clock.skip(60)

    for _ in range(5):
        GOVERNOR.enter(Costs(demand=0.12, plain_cpu_s=20))
    graph = stepwise.wrap(row(say("a"), ends_the_surge, say("c"), say("d")).compile())
    graph.channels.record = record.GraphRecord()
    graph.channels.record.costs = Costs(spent_s=0.03, saved_s=2.0, samples=99)
    try:
        seen = watch(graph, "invoke", linger="c")
    finally:
        clock.skip(-60)
    assert seen.traffic.in_turn(["a", "c", "d"]) and codes(seen) == {"shed"} and not seen.traces[0].scout_ms


def test_a_process_that_gets_half_a_core_is_saturated_by_half_the_work_until_that_is_long_past():
    with other_runs(25, demand=0.02):
        assert not GOVERNOR.saturated()
        for _ in range(200):
            cpu_s, now = GOVERNOR.core_share.mark()
            GOVERNOR.core_share.computed_since((cpu_s - 0.01, now - 0.02))
        assert GOVERNOR.saturated() and GOVERNOR.load() == pytest.approx(1, rel=0.1)
        clock.skip(300)
        try:
            assert not GOVERNOR.saturated()
        finally:
            clock.skip(-300)


def test_runs_that_take_the_place_of_others_are_no_surge():
    costs = Costs(demand=0.0, plain_cpu_s=0.1)
    seats = [GOVERNOR.enter(costs) for _ in range(10)]
    assert GOVERNOR.surging()
    clock.skip(1)
    try:
        for seat in seats:
            GOVERNOR.leave(seat, spent_s=0, saved_s=0, predicted=False, finished=False)
        seats = [GOVERNOR.enter(costs) for _ in range(10)]
        assert not GOVERNOR.surging()
    finally:
        clock.skip(-1)


def test_a_few_runs_that_come_together_by_chance_are_not_shed_but_a_burst_is():
    costs = Costs(demand=0.0, plain_cpu_s=20, spent_s=0.03, saved_s=2.0, samples=99)
    with other_runs(12, demand=0.05):
        clock.skip(600)
        try:
            allowed = [GOVERNOR.enter(costs) and GOVERNOR.allows(costs, probing=False) for _ in range(10)]
        finally:
            clock.skip(-600)
    assert allowed == [True] * 9 + [False]


@pytest.mark.parametrize(("cores", "allowed"), [(0.8, True), (1.5, False)])
def test_a_busy_process_sheds_once_its_arrivals_need_more_than_its_core(cores, allowed):
    costs, gap_s = Costs(demand=0.06, plain_cpu_s=20 * cores, spent_s=0.03, saved_s=2.0, samples=99), 20
    try:
        for _ in range(10):
            clock.skip(gap_s)
            GOVERNOR.enter(costs)
        assert GOVERNOR.allows(costs, probing=False) == allowed
    finally:
        clock.skip(-10 * gap_s)


def test_one_costly_run_counts_for_little_and_many_count_in_full():
    costs, seen = Costs(spent_s=0.03, saved_s=2.0, samples=99), []
    for _ in range(20):
        GOVERNOR.leave(GOVERNOR.enter(costs), spent_s=1.0, saved_s=2.0, predicted=True, finished=True, planned=True)
        seen.append(costs.spent_s)
    assert seen[0] < 0.06 and seen[-1] == pytest.approx(1, rel=0.01)


def test_the_least_useful_graph_is_shed_first():
    useful, marginal = Costs(spent_s=0.03, saved_s=2.0), Costs(spent_s=0.1, saved_s=0.4)
    verdicts = [(pays(useful, load), pays(marginal, load)) for load in (0.0, 0.6, 0.9)]
    assert verdicts == [(True, True), (True, False), (False, False)]


def test_look_ahead_is_shed_where_it_would_fill_the_cpu_though_it_saves_much():
    cheap, dear = (Costs(plain_cpu_s=0.05, spent_s=spent_s, saved_s=2.0) for spent_s in (0.002, 0.015))
    verdicts = [(pays(cheap, load), pays(dear, load)) for load in (0.55, 0.7)]
    assert verdicts == [(True, True), (True, False)]


def test_a_run_loses_its_look_ahead_when_the_process_fills_up_meanwhile():
    def crowd(state):
        seats.extend(GOVERNOR.enter(Costs(demand=0.1)) for _ in range(10))

    seats = []
    seen = watch(stepwise.wrap(row(crowd, say("a"), say("b")).compile()), "invoke", linger="a")
    assert seen.traffic.in_turn(["a", "b"]) and "shed" in codes(seen)


def test_but_the_reads_that_it_has_started_are_not_made_again(declared_searches, monkeypatch):
    monkeypatch.setattr(pauses, "ALLOWANCE_S", 30)  # a step that begins unanalysed makes them stale

    @stepwise.harmless
    def crowd():
        for _ in range(10):
            GOVERNOR.enter(Costs(demand=0.1))

    graph = stepwise.wrap(row(say("a"), lambda state: crowd(), say("b"), look("c"), look("d", "b")).compile())
    seen = watch(graph, "invoke", together="a c")
    assert "shed" in codes(seen) and sorted(seen.traffic.labels()) == ["a", "b", "c", "d"]


def test_a_graph_with_nothing_to_gain_is_no_longer_analysed_though_it_is_built_anew():
    runs = [watch(stepwise.wrap(CHAIN.compile()), "invoke", unhurried=True) for _ in range(4)]
    assert [bool(seen.traces[0].scout_ms) for seen in runs] == [True, True, False, False]
    assert codes(runs[-1]) == {"resting"}


def test_a_resting_graph_is_traced_briefly_only_while_the_process_is_saturated():
    graph = stepwise.wrap(CHAIN.compile())
    for _ in range(2):
        watch(graph, "invoke", unhurried=True)
    with other_runs(50, demand=0.02):
        brief = watch(graph, "invoke")
    full = watch(graph, "invoke")
    assert (codes(brief), codes(full)) == ({"shed"}, {"resting"}) and brief.results == full.results
    assert [span.input_tokens for span in brief.spans("model")] == [span.input_tokens for span in full.spans("model")]
    assert [bool(span.outline) for seen in (brief, full) for span in seen.spans("model")] == [False, False, True, True]


def test_the_steps_after_all_that_gains_are_no_longer_evaluated_until_one_does_more(tmp_path, monkeypatch):
    def last(state):
        now = time.time()  # so that its first call never goes early
        return {"c": [ask(f"c{item} {now}") for item in state["items"]]}

    def first(state):  # it uses a file, so there is no plan
        return {"a": ask(f"a {tmp_path.exists()}")}

    monkeypatch.setattr(governor, "pays", lambda costs, load: True)
    graph = stepwise.wrap(row(first, say("b"), last).compile())
    runs = [watch(graph, "invoke", GIVEN | {"items": [1]}, together="a b") for _ in range(4)]
    assert graph.channels.record.tails == ({"step3"},) * 3 and "varies" not in codes(runs[-1])
    assert watch(graph, "invoke", GIVEN | {"items": [1, 2, 3]}, together="c2 c3").traffic.meetings[0].met


@pytest.mark.parametrize(("fewest", "to_pay"), [(1, 3), (3, 1)])
def test_observe_analyses_a_sample(monkeypatch, fewest, to_pay):
    monkeypatch.setattr(record, "FEWEST_RUNS_BETWEEN_LOOKS", fewest)
    monkeypatch.setattr(record, "CHEAP_TO_OBSERVE_S", 0)
    monkeypatch.setattr(record.GraphRecord, "_runs_to_pay", lambda self, share: to_pay)
    graph = stepwise.wrap(TWO.compile(), mode="observe")
    runs = [watch(graph, "invoke", unhurried=True) for _ in range(7)]
    assert [bool(seen.traces[0].scout_ms) for seen in runs] == [True, True, True, False, False, True, False]
    assert all(len(seen.spans("model")) == 2 for seen in runs)


@pytest.mark.parametrize(("samples", "due"), [(3, False), (4, True)])
def test_and_every_run_only_once_that_is_known_to_be_cheap(samples, due):
    observed = record.GraphRecord()
    observed.runs, observed.last_look, observed.costs = 9, 8, Costs(spent_s=0.001, plain_cpu_s=0.1, samples=samples)
    assert observed.sample_is_due() == due


def test_runs_that_only_the_learner_watches_do_not_make_observing_look_cheap(monkeypatch):
    monkeypatch.setattr(record, "CHEAP_TO_OBSERVE_S", 60)
    graph = stepwise.wrap(TWO.compile(), mode="observe")
    runs = [watch(graph, "invoke", unhurried=True) for _ in range(7)]
    assert [bool(seen.traces[0].scout_ms) for seen in runs] == [True] * 3 + [False] * 4


def test_a_sample_that_a_surge_puts_off_is_not_taken_again_by_the_runs_after_it(monkeypatch):
    monkeypatch.setattr(record, "OBSERVED_AT_FIRST", 0)
    graph = stepwise.wrap(TWO.compile(), mode="observe")
    graph.channels.record = record.GraphRecord()
    graph.channels.record.runs = record.FEWEST_RUNS_BETWEEN_LOOKS
    for _ in range(5):
        GOVERNOR.enter(Costs(demand=0.0, plain_cpu_s=20))
    assert codes(watch(graph, "invoke")) == {"shed"} and not graph.channels.record.sample_is_due()


def test_no_run_and_no_early_call_has_a_thread_of_its_own(monkeypatch):
    monkeypatch.setattr(governor, "pays", lambda costs, load: True)
    monkeypatch.setattr("stepwise.runtime.threads.IDLE_S", 60)
    graph, started, start = stepwise.wrap(TWO.compile()), [], threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", lambda thread: (started.append(thread.name), start(thread))[1])
    for run in range(12):
        assert watch(graph, "invoke", GIVEN | {"question": str(run)}, together="a b").traffic.meetings[0].met
    assert started.count("stepwise call") <= 2 and started.count("stepwise scout") <= 4
