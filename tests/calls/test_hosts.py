"""What timing alone suggests of a host is soon forgotten, unless it is seen again."""

from types import SimpleNamespace

import pytest

from stepwise.calls import hosts


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, busy=False)
    monkeypatch.setattr(
        hosts, "time", SimpleNamespace(monotonic=lambda: clock.now, process_time=lambda: clock.now * clock.busy)
    )
    return clock


def serve_in_turn(host, clock):
    for departure in [host.depart() for _ in range(3)]:
        clock.now += 1
        host.arrive(departure, "model", 10)


def narrowed_for(host, clock):
    began = clock.now
    while not host.room(8):
        clock.now += 1
    return clock.now - began


def test_a_queue_that_is_seen_again_narrows_the_host_for_longer(clock):
    host, spells = hosts.Host(), []
    for _ in range(6):
        serve_in_turn(host, clock)
        spells.append(narrowed_for(host, clock))
    assert spells == [10, 30, 90, 270, 300, 300]
    clock.now += 301
    serve_in_turn(host, clock)
    assert narrowed_for(host, clock) == 10


def test_a_delay_that_this_process_spent_computing_is_no_queue(clock):
    host, clock.busy = hosts.Host(), True
    serve_in_turn(host, clock)
    assert host.room(8) == 8


def test_a_host_that_served_two_calls_at_once_is_only_slow(clock):
    host, clock.now = hosts.Host(), 1
    departures = host.depart(), host.depart()
    clock.now += 1
    for departure in departures:
        host.arrive(departure, "model", 10)
    serve_in_turn(host, clock)
    assert host.room(8) == 8
