"""The real run never pays for an early call."""

import pytest

import stepwise
from tests.support.harness import two_ways
from tests.support.server import another_endpoint
from tests.support.steps import chat, look, row, say
from tests.support.watching import watch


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
def test_an_early_call_that_fails_is_forgotten(way, model, kind):
    graph = row(say("a", model=model), say("b", model=model) if kind == "model" else look("b"))
    seen = wrapped_beside_plain(graph, way, failures={"b": [500]}, together="a b", linger="a")
    assert [request.status for request in seen.traffic.log if request.label == "b"] == [500, 200]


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
    runs = [wrapped_beside_plain(graph, way, refuse_over=1, linger="a b") for _ in range(2)]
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
    monkeypatch.setattr("tests.support.traffic.LINGER_S", 0.4)  # well above the noise of a busy machine
    builder = row(say("a", model=model), say("b", "a", model=model), *(say(key, model=model) for key in "cd"))
    graph = stepwise.wrap(builder.compile())
    runs = [watch(graph, way, one_slot=True, linger="a b c d") for _ in range(3)]
    assert runs[-1].traffic.labels()[:2] == ["a", "b"]
