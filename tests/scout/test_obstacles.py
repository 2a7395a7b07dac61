"""What may go early: each thing that can stand between the real run and a call.

    a ─ b ─ the obstacle ─ c (model) ─ d (read) ─ e (model)

`b` is a witness: once it overlaps `a`, the scout is known to be predicting.
"""

import io
import json
import logging
import os
import sqlite3
import time
import types
import warnings
from contextlib import closing

import langsmith
import pytest
import requests
from langgraph.types import interrupt
from opentelemetry import trace
from tqdm import tqdm

import stepwise
from tests.support.harness import GUESSING, each, two_ways
from tests.support.server import URL
from tests.support.steps import ask, chat, decide, llm, look, row, say, search_url, write

pytestmark = two_ways
log, tracer = logging.getLogger(__name__), trace.get_tracer(__name__)
memory, record = {"all": []}, types.SimpleNamespace()


@pytest.fixture(params=[False, True], ids=["default", "speculate"])
def speculate(request):
    return request.param


@pytest.fixture
def across(same, speculate):
    def run(obstacle, options=None, **expected):
        graph = row(decide("a"), say("b"), obstacle, say("c"), look("d"), say("e"))
        return same(graph, options=(GUESSING if speculate else {}) | (options or {}), **expected)

    return run


def pure_code(state):
    return {"f": json.dumps(sorted(state["items"], reverse=True)) + state["b"].upper()}


def printing(state):
    print("so far:", state["b"], flush=True)


def logging_and_warning(state):
    log.info("so far: %s", state["b"])
    warnings.warn("still going", ResourceWarning, stacklevel=1)


@langsmith.traceable
def tracing(state):
    with tracer.start_as_current_span("work") as span:
        span.set_attribute("answer", state["b"])


def a_progress_bar(state):
    return {"f": [item.upper() for item in tqdm(state["items"])]}


def building_a_client(state):
    return {"f": chat(temperature=0.5).model_name}


@stepwise.harmless
def beep():
    os.write(2, b".")


def a_harmless_call(state):
    beep()


def a_store_into_a_container(state):
    memory["last"] = state["b"]
    memory["all"].append(state["b"])


def a_store_into_an_attribute(state):
    record.last = state["b"]


def a_branch_whose_sides_pass(state):
    if state["a"]:
        print("fine")
        return {"f": 1}
    return {"f": 2}


def a_loop_whose_body_passes(state):
    for word in state["b"].split():
        print(word)


def a_status_check_on_a_used_reply(state):
    reply = requests.get(search_url("page one"), timeout=10)
    reply.raise_for_status()
    if reply.status_code != 200:
        raise ValueError("no page")
    return {"f": reply.json()}


def a_sleep_on_the_error_path_of_a_retry(state):
    for _ in range(3):
        try:
            return {"f": ask("attempt now")}
        except Exception:
            time.sleep(1)


@each(
    "obstacle",
    pure_code,
    printing,
    logging_and_warning,
    tracing,
    a_progress_bar,
    building_a_client,
    a_harmless_call,
    a_store_into_a_container,
    a_store_into_an_attribute,
    a_branch_whose_sides_pass,
    a_loop_whose_body_passes,
    a_status_check_on_a_used_reply,
    a_sleep_on_the_error_path_of_a_retry,
)
def test_calls_pass(across, obstacle):
    across(obstacle, together="a b c d e")


def an_http_write(state):
    write("note this")


def a_file_write(state):
    with open(os.devnull, "w") as file:
        file.write("note this")


def a_database_write(state):
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.execute("create table notes (text)")


def a_write_on_one_side_of_a_branch(state):
    if state["a"]:
        write("note this")


def a_get_that_is_not_declared(state):
    return {"f": requests.get(f"{URL}/ping?q=ping", timeout=10).json()}


@each(
    "obstacle",
    an_http_write,
    a_file_write,
    a_database_write,
    a_write_on_one_side_of_a_branch,
    a_get_that_is_not_declared,
)
def test_reads_wait_for_an_effect_and_model_calls_pass_only_on_a_guess(across, speculate, obstacle):
    if speculate:
        across(obstacle, together="a b c e", apart="a d")
    else:
        waits = {"apart": ["a c", "a d", "a e"], "declined": "effect not-understood"}
        across(obstacle, together=["a b", "c d e"], **waits)


responses = chat(use_responses_api=True)
MAIL = {"type": "mcp", "server_label": "mail", "server_url": search_url("mail"), "require_approval": "never"}


@pytest.mark.parametrize(
    "model",
    [
        pytest.param(responses.bind_tools([MAIL]), id="provider_side_tool"),
        pytest.param(responses.bind(previous_response_id="resp_1"), id="previous_response"),
        pytest.param(responses.bind(conversation="conv_1"), id="stored_conversation"),
        pytest.param(chat(extra_body={"thread": {"type": "create"}}), id="anthropic_thread"),
        pytest.param(llm.bind(web_search_options={}), id="search_with_default_options"),
    ],
)
def test_a_model_call_that_is_an_effect_never_goes_early(across, model):
    across(say("f", model=model), together="a b", apart=["a f", "f d"], declined="stateful-request")


def test_a_get_that_is_not_declared_never_goes_early(across):
    across(a_get_that_is_not_declared, together="a b", apart="a ping d")


def test_a_raise_on_a_pending_answer(across, speculate):
    def insist(state):
        if not state["a"]:
            raise ValueError("refused")

    if speculate:
        across(insist, learn=5, together="a b c d e")
    else:
        across(insist, together=["a b", "c d e"], apart=["a c", "a d"], declined="undecided")


def test_a_known_raise_ends_the_pass(across):
    def fail(state):
        raise KeyError(state["question"])

    across(fail, raises=KeyError, together="a b", linger="a")


@pytest.mark.parametrize(
    ("obstacle", "options", "code"),
    [
        pytest.param(lambda s: time.sleep(0.001), {}, "sleep", id="sleep"),
        pytest.param(lambda s: {"f": input()}, {}, "interrupt", id="input"),
        pytest.param(pure_code, {"gates": ["step3"]}, "gate", id="gate"),
    ],
)
def test_everything_waits(across, monkeypatch, obstacle, options, code):
    monkeypatch.setattr("sys.stdin", io.StringIO("yes\nyes\n"))
    across(obstacle, options, together=["a b", "c d e"], apart=["a c", "a d", "a e"], declined=code)


def test_everything_waits_for_an_interrupt(across):
    paused = {"resume": ["yes"], "linger": "a", "declined": "interrupt"}
    across(lambda state: {"f": interrupt("go on?")}, together=["a b", "c d e"], **paused)


@pytest.mark.parametrize("known", [True, False])
def test_a_stored_value_is_unknown_unless_the_scout_knows_it(same, known):
    def build():
        shared = {"topic": "stale"}

        def store(state):
            shared["topic"] = state["question" if known else "a"]

        return row(say("a"), store, lambda state: {"b": llm.invoke(f"b {shared['topic']}").content})

    same(build, **{"together" if known else "apart": "a b"})
