"""Sync model calls are sent one at a time, the soonest needed first, and none waits long for one that is blocked."""

import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import openai
import pytest
from langchain_openai.chat_models import base

import stepwise
from stepwise.calls import send_order
from stepwise.calls.send_order import SendOrder
from stepwise.libraries.http import httpx_tap
from tests.support.harness import compare
from tests.support.steps import chat, look, row, say
from tests.support.traffic import PATIENCE_S
from tests.support.watching import watch


@pytest.fixture
def patient(monkeypatch):
    """No call gives up waiting within a test's time."""
    monkeypatch.setattr(send_order, "CHECK_S", 30)


def test_the_call_of_the_earliest_superstep_goes_next(patient):
    order, sent = SendOrder(), []

    def send(superstep):
        order.wait(call := object(), superstep)
        sent.append(superstep)
        order.give_way(call)

    order.go_first("real")
    with ThreadPoolExecutor(4) as pool:
        pool.map(send, [3, 1, 4, 2])
        while len(order._waiting) < 4:
            time.sleep(0.001)
        order.give_way("another")
        assert len(order._waiting) == 4
        order.give_way("real")
    assert sent == [1, 2, 3, 4]


@pytest.mark.parametrize(("cpu_s", "checks"), [(0, 1), (1, send_order.MOST_CHECKS)], ids=["idle", "busy"])
def test_a_call_that_is_blocked_holds_the_others_back_only_briefly(monkeypatch, cpu_s, checks):
    readings = []
    clock = SimpleNamespace(process_time=lambda: readings.append(1) or len(readings) * cpu_s)
    monkeypatch.setattr(send_order, "time", clock)
    order = SendOrder()
    order.go_first("blocked")
    order.wait("next", 1)
    assert len(readings) == 2 * checks


def test_one_request_is_built_at_a_time_and_all_are_then_in_flight_together(patient, monkeypatch):
    convert, building, overlapped = base._convert_message_to_dict, threading.Lock(), []

    def slowly(message):
        overlapped.append(building.locked())
        with building:
            time.sleep(0.02)  # lets any other thread in
        return convert(message)

    monkeypatch.setattr(base, "_convert_message_to_dict", slowly)
    graph = stepwise.wrap(row(*map(say, "abcd")).compile())
    for question in "first", "second":  # with a plan, no early call can start just before the real run's
        watch(graph, "invoke", {"question": question}, unhurried=True)
    overlapped.clear()
    assert watch(graph, "invoke", {"question": "third"}, together="a b c d").traffic.meetings[0].met
    assert overlapped and not any(overlapped)


@pytest.mark.usefixtures("declared_searches")
def test_only_a_read_that_nobody_waits_for_is_reported_in_order(monkeypatch):
    wait, queued = SendOrder.wait, []
    monkeypatch.setattr(
        SendOrder, "wait", lambda self, call, superstep: queued.append(call) or wait(self, call, superstep)
    )
    compare("invoke", row(look("a"), look("b")), slow="a")
    assert [(entry.early, entry.request.kind) for entry in queued] == [(True, "http")]


def test_connections_to_a_remote_host_are_opened_together(patient, monkeypatch):
    monkeypatch.setattr(httpx_tap, "is_loopback", lambda host: False)
    connect, connecting = socket.create_connection, threading.Barrier(3, timeout=PATIENCE_S)
    model = chat(http_client=openai.DefaultHttpxClient(verify=False))
    graph = row(lambda state: {"a": [model.invoke(f"a {n}").content for n in range(3)]})
    with monkeypatch.context() as patch:
        patch.setattr(socket, "create_connection", lambda *args, **kw: (connecting.wait(), connect(*args, **kw))[1])
        assert watch(stepwise.wrap(graph.compile()), "invoke").error is None
