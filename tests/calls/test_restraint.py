"""The real run never pays for an early call."""

import sqlite3
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

import stepwise
from stepwise.runtime import threads
from tests.support.harness import two_ways
from tests.support.server import another_endpoint, server
from tests.support.steps import chat, graph_of, look, row, say, write
from tests.support.watching import GIVEN, on_loop, watch


@pytest.fixture
def model():
    return chat(base_url=another_endpoint())


def wrapped_beside_plain(builder, way, **controls):
    """The plain run meets a healthy server, and the wrapped run meets the controls."""
    plain = watch(builder.compile(), way)
    seen = watch(stepwise.wrap(builder.compile()), way, **controls)
    assert (seen.error, seen.results, seen.events) == (None, plain.results, plain.events)
    return seen


@pytest.mark.parametrize("kind", ["model", "read"])
def test_an_early_calls_error_is_handed_over_and_the_call_is_not_sent_again(same, model, kind):
    graph = row(say("a", model=model), say("b", model=model) if kind == "model" else look("b"))
    seen = same(graph, failures={"b": [500]}, together="a b", linger="a", raises=Exception)
    assert [request.status for request in seen.traffic.log if request.label == "b"] == [500]


@two_ways
def test_nothing_more_goes_early_past_an_early_call_that_failed(same, model):
    graph = row(
        say("a", model=model), lambda state: {"b": model.invoke("broken go").content}, say("c", "a", model=model)
    )
    assert "c" not in same(graph, together="a broken", linger="a", raises=Exception).traffic.labels()


@two_ways
def test_an_early_call_that_times_out_is_not_made_again(same):
    impatient = chat(timeout=0.5)
    graph = row(say("a", model=impatient), say("b", model=impatient))
    seen = same(graph, hold="b", raises=openai.APITimeoutError)
    assert seen.traffic.labels().count("b") == 1


@two_ways
@pytest.mark.parametrize("refused", "ab")
def test_a_refusal_is_repeated_once_and_after_its_retry_after(way, model, refused):
    graph = stepwise.wrap(row(say("a", model=model), say("b", model=model)).compile())
    seen = watch(graph, way, failures={refused: [429] * 3}, together="a b", linger="a", retry_after_ms=300)
    first, repeat = (request for request in seen.traffic.log if request.label == refused)
    assert seen.error.status_code == 429
    assert repeat.at - first.at >= 0.3


@two_ways
@pytest.mark.parametrize("refused", "ab")
def test_a_refusal_is_not_repeated_past_the_calls_timeout(way, refused):
    model = chat(base_url=another_endpoint(), timeout=20)
    graph = stepwise.wrap(row(say("a", model=model), say("b", model=model)).compile())
    seen = watch(graph, way, failures={refused: [429]}, together="a b", linger="a", retry_after_ms=30_000)
    assert (seen.error.status_code, seen.traffic.labels().count(refused)) == (429, 1)


@two_ways
@pytest.mark.parametrize("status", [429, 503])
def test_a_write_that_is_refused_beside_early_calls_is_sent_once(way, declared_searches, status):
    builder = graph_of("START one two, START order", one=say("a"), two=look("b"), order=lambda state: write("note 1"))
    graph = stepwise.wrap(builder.compile(), speculate=True, harmless=["write"])
    seen = watch(graph, way, failures={"note": [status]}, together="b note")
    assert (seen.error.status, seen.traffic.labels("write")) == (status, ["note"])


def test_a_refused_call_does_not_wait_for_another_runs_early_call(model):
    traffic = server.expect(linger="a", hold="b", failures={"c": [429]})
    slow = stepwise.wrap(row(say("a", model=model), say("b", model=model)).compile())
    with ThreadPoolExecutor() as pool:
        pool.submit(slow.invoke, GIVEN)
        assert traffic.wait(lambda: len(traffic.log) == 2 and [each.label for each in traffic.flying] == ["b"])
        assert stepwise.wrap(row(say("c", model=model)).compile()).invoke(GIVEN)["c"]
        assert [request.label for request in traffic.flying] == ["b"]
        traffic.close()


@pytest.mark.parametrize("way", ["invoke"])
def test_read_only_code_that_cannot_run_on_another_thread_is_run_in_its_turn(same):
    @stepwise.read_only
    def count(database):
        return database.execute("select 1").fetchone()[0]

    database = sqlite3.connect(":memory:")
    seen = same(row(say("a"), lambda state: {"b": count(database)}), linger="a")
    assert (seen.results[-1]["b"], [span.how for span in seen.spans("function")]) == (1, ["direct", "wasted"])


@two_ways
def test_an_error_that_read_only_code_raises_is_its_answer(same):
    attempts = []

    @stepwise.read_only
    def look_up(name):
        attempts.append(name)
        raise LookupError(name)

    same(row(say("a"), lambda state: {"b": look_up("x")}), raises=LookupError, linger="a")
    assert attempts == ["x", "x"]  # once plain, once wrapped


@pytest.mark.parametrize("way", ["invoke", "ainvoke"])
def test_a_run_finishes_when_the_system_has_no_thread_for_us(same, monkeypatch):
    def refuse(work):
        raise threads.NoThread

    for pool in (threads.CALLS, threads.SCOUTS):
        monkeypatch.setattr(pool, "submit", refuse)
    same(row(say("a"), say("b"), look("c")))


@pytest.mark.parametrize("method", ["batch", "abatch", "batch_as_completed"])
def test_the_runs_of_a_batch_share_its_max_concurrency(method):
    graph = stepwise.wrap(row(*map(say, "abc")).compile())
    traffic = server.expect(slow="a b c")
    result = getattr(graph, method)([GIVEN] * 4, {"max_concurrency": 3})
    assert len(on_loop(result) if method == "abatch" else list(result)) == 4
    assert traffic.peak <= 3


@pytest.mark.parametrize("status", [429, 503])
@two_ways
def test_a_refusal_while_early_calls_are_in_flight_is_repeated_unseen(way, model, status):
    graph = row(say("a", model=model), say("b", model=model))
    seen = wrapped_beside_plain(graph, way, failures={"a": [status]}, together="a b", linger="b")
    _, repeat = (request for request in seen.traffic.log if request.label == "a")
    (early,) = (request for request in seen.traffic.log if request.label == "b")
    assert early.answered < repeat.arrived
    assert "refused" in {decision.code for decision in seen.traces[0].decisions}


@two_ways
def test_a_refusal_that_we_did_not_cause_reaches_the_user(same, model):
    graph = row(say("a", model=model), say("b", "a", model=model))
    assert same(graph, failures={"a": [429]}, raises=Exception).error.status_code == 429


def test_a_provider_that_takes_one_at_a_time_changes_no_answer_and_is_spared(way, model):
    def forgiving(key):
        def step(state):
            try:
                return say(key, model=model)(state)
            except Exception:
                return {key: "default"}

        return step

    graph = row(*map(forgiving, "abcd"))
    runs = [wrapped_beside_plain(graph, way, refuse_over=1, slow="a b") for _ in range(2)]
    first, second = ([request.status for request in seen.traffic.log].count(429) for seen in runs)
    assert second < first


@two_ways
def test_early_calls_keep_to_the_cap_for_a_host(same, model):
    graph = row(*(say(key, model=model) for key in "abcdef"))
    seen = same(graph, options={"max_calls_per_host": 2}, together="a b", linger="a b c d")
    assert seen.traffic.peak <= 3  # the real run's own call is never held back


@two_ways
def test_a_real_call_does_not_queue_behind_early_ones(same, model):
    graph = row(say("a", model=model), say("b", "a", model=model), *(say(key, model=model) for key in "cde"))
    same(graph, options={"max_calls_per_host": 2}, together="b c", linger="a")


@two_ways
def test_the_critical_path_goes_first_when_capacity_is_short(same, model):
    leaves = [say(key, model=model) for key in "abc"]
    chain = [say("d", model=model), say("e", "d", model=model), say("f", "e", model=model)]
    seen = same(row(*leaves, *chain), options={"max_calls_per_host": 2}, together="a d", linger="a b c d")
    assert seen.traffic.labels().index("d") < seen.traffic.labels().index("c")


@pytest.mark.paced
@two_ways
def test_on_a_server_with_one_slot_early_calls_stop_cutting_in(way, model, monkeypatch):
    """A server shows that it has one slot only by how it serves, so the first runs may learn it."""
    monkeypatch.setattr("tests.support.traffic.SLOW_S", 0.4)  # well above the noise of a busy machine
    builder = row(say("a", model=model), say("b", "a", model=model), *(say(key, model=model) for key in "cd"))
    graph = stepwise.wrap(builder.compile())
    runs = [watch(graph, way, one_slot=True, slow="a b c d") for _ in range(3)]
    assert runs[-1].traffic.labels()[:2] == ["a", "b"]
