"""Under another tracer, a wrapped run is reported exactly as a plain one is, and its calls still go early."""

import json
from pathlib import Path

import pytest

from tests.support import forked
from tests.support.server import server

needs = pytest.mark.needs
RUNS = ["plain-invoke", "plain-stream", "wrapped-invoke", "wrapped-stream"]
STEPS = ["one", "two", "three", "four"]


def report_of(tracer):
    done = forked.file(Path(__file__).with_name("traced.py"), tracer)
    assert done.returncode == 0, done.stderr
    assert "stepwise:" not in done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize(
    ("tracer", "calls_seen"),
    [
        ("langsmith", 4),
        ("langsmith_otel", 4),
        pytest.param("langfuse", 3, marks=needs("langfuse")),
        pytest.param("openinference", 3, marks=needs("openinference")),
        pytest.param("openinference_sdk", 4, marks=needs("openinference")),
    ],
)
def test_each_call_is_reported_once(tracer, calls_seen):
    traffic = server.expect(together=[f"{run}-one {run}-two {run}-three" for run in RUNS[2:]])
    report = report_of(tracer)
    assert report["wrapped"] == report["plain"]
    assert sum(counts for _, _, counts in report["wrapped"]) == calls_seen * 2  # invoked, then streamed
    assert sorted(traffic.labels()) == sorted(f"{run}-{step}" for run in RUNS for step in STEPS)
    assert [meeting.met for meeting in traffic.meetings] == [True, True]


@needs("openinference")
def test_our_own_spans_can_be_asked_for_beside_another_tracers(monkeypatch):
    monkeypatch.setenv("STEPWISE_OTEL_SPANS", "true")
    report = report_of("openinference")
    assert [name for name, *_ in report["wrapped"]].count("chat stand-in") == 8
