"""Restrictions fail closed: no way of making a call from a step gets round them."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import stepwise
from stepwise.graph.run import Run
from stepwise.serving.relay import Serving
from tests.support.harness import GUESSING, each, two_ways
from tests.support.server import URL
from tests.support.steps import ask, graph_of, row, say
from tests.support.watching import watch


@pytest.fixture(autouse=True)
def remote(monkeypatch):
    """The stand-in plays a remote host."""
    monkeypatch.setattr(Serving, "allows", lambda self, host, scope: False)


def refused(prompt):
    try:
        ask(prompt)
    except stepwise.StepwiseError:
        return True
    return False


def directly():
    return refused("secret")


def in_a_thread():
    found = []
    thread = threading.Thread(target=lambda: found.append(refused("secret")))
    thread.start()
    thread.join()
    return found[0]


def in_a_pool():
    with ThreadPoolExecutor() as pool:
        return pool.submit(refused, "secret").result()


calls = each("call", directly, in_a_thread, in_a_pool)


@calls
@pytest.mark.parametrize("mode", ["on", "off"])
def test_a_runs_constraint_holds_in_its_threads(call, mode):
    graph = stepwise.wrap(row(lambda state: {"a": call()}).compile(), local_only=True, mode=mode)
    seen = watch(graph, "invoke")
    assert (seen.results[-1]["a"], seen.traffic.labels()) == (True, [])


@calls
@two_ways
def test_a_scope_that_a_step_enters_holds_for_its_calls(call, way):
    def step(state):
        with stepwise.scope(local_only=True):
            held = call()
        return {"b": held, "c": ask("c public")}

    seen = watch(stepwise.wrap(row(say("a"), step).compile(), **GUESSING), way, linger="a")
    assert (seen.results[-1]["b"], sorted(seen.traffic.labels())) == (True, ["a", "c"])


@two_ways
def test_the_settings_of_a_graph_hold_for_a_subgraph_that_is_not_wrapped(way):
    inner = row(lambda state: {"b": refused("secret")}).compile(name="private")
    graph = stepwise.wrap(row(say("a"), inner).compile(), graphs={"private": {"local_only": True}})
    seen = watch(graph, way, linger="a")
    assert (seen.results[-1]["b"], seen.traffic.labels()) == (True, ["a"])


def test_a_step_that_is_still_running_when_its_sibling_fails_keeps_the_constraint(monkeypatch):
    began, stopped, found = threading.Event(), threading.Event(), []
    stop = Run.stop
    monkeypatch.setattr(Run, "stop", lambda run: (stop(run), stopped.set()))

    def fails(state):
        began.wait(5)
        raise ValueError("it failed")

    def goes_on(state):
        began.set()
        stopped.wait(1)  # LangGraph sometimes waits for this step before it leaves the loop
        found.append(refused("secret"))

    graph = graph_of("START fails, START goes_on", fails=fails, goes_on=goes_on).compile()
    seen = watch(stepwise.wrap(graph, local_only=True), "invoke")
    assert (type(seen.error), found, seen.traffic.labels()) == (ValueError, [True], [])


def test_settings_for_a_misspelt_step_are_refused():
    with pytest.raises(stepwise.StepwiseError, match=r"\[steps\] entry 'stepp1' .* Did you mean 'step1'"):
        stepwise.wrap(row(say("a")).compile(), steps={"stepp1": {"local_only": True}})


def test_a_client_that_no_route_can_catch_is_not_called_early():
    keys = {"region_name": "us-east-1", "aws_access_key_id": "test", "aws_secret_access_key": "test"}
    aws = pytest.importorskip("langchain_aws")  # it does not go with the oldest LangChain that is tested
    bedrock = aws.ChatBedrockConverse(model="amazon.nova-lite-v1:0", endpoint_url=URL, **keys)
    steps = row(say("a"), say("c"), say("b", model=bedrock))
    seen = watch(
        stepwise.wrap(steps.compile(), steps={"step3": {"local_only": True}}), "invoke", together="a c", linger="a c"
    )
    assert (type(seen.error), sorted(seen.traffic.labels())) == (stepwise.StepwiseError, ["a", "c"])
