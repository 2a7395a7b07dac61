"""Limits and status across processes, through SQLite and through a real Redis."""

import json
import os
import shutil
import socket
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from typer.testing import CliRunner

from stepwise.cli.app import app
from stepwise.gateway import loop
from stepwise.gateway.admission import shared_state
from stepwise.gateway.admission.backends import shared_state_for
from stepwise.gateway.admission.shares import Share
from stepwise.gateway.llama.launch import free_port
from stepwise.gateway.routing import metrics
from stepwise.gateway.routing.counters import EndpointSnapshot, all_counters
from stepwise.gateway.targets import key_of
from stepwise.settings import options as settings
from tests.gateway.crowd import admitted_or_queued, ask, eventually, fleet
from tests.support import forked

CALLER = """
import json, sys
from tests.gateway.crowd import Crowd
with Crowd() as crowd:
    jobs = [crowd.ask(json.loads(sys.argv[1]), "job", latency="background", tenant="acme") for _ in range(3)]
    print(sum(job.result()[0] == ["near"] for job in jobs))
"""
FORKER = """
import json, os, sys
from tests.gateway.crowd import ask
options = json.loads(sys.argv[1])
ask(options, "before")
if not os.fork():
    sys.exit(ask(options, "child")[0] != ["near"])  # which finalises all that it inherited
assert os.wait()[1] == 0 and ask(options, "after")[0] == ["near"]
"""


class Redis:
    def __init__(self):
        self.port = free_port()
        self.url = f"redis://:the-password@127.0.0.1:{self.port}/0"
        self.start()

    def start(self):
        flags = f"--bind 127.0.0.1 --port {self.port} --requirepass the-password --appendonly no --save".split()
        self._process = subprocess.Popen(["redis-server", *flags, ""], stdout=subprocess.DEVNULL)
        eventually(self._listens)

    def _listens(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            return True

    def kill(self):
        self._process.kill()
        self._process.wait()


@pytest.fixture
def redis():
    if not shutil.which("redis-server"):
        pytest.skip("redis-server is not on the PATH.")
    server = Redis()
    yield server
    server.kill()


@pytest.fixture(autouse=True)
def quiet_afterwards():
    """Or one test's last figures would be published, in vain, during the next."""
    yield
    eventually(lambda: not any(figures._publishing for figures in all_counters()))


@pytest.fixture(params=["sqlite", "redis"])
def book(request, monkeypatch, tmp_path):
    """The variables of another process. With Redis it has another home, as on another machine."""
    if request.param == "sqlite":
        return {}
    monkeypatch.setenv("STEPWISE_REDIS_URL", request.getfixturevalue("redis").url)
    return {"STEPWISE_HOME": str(tmp_path)}


def status(*flags):
    result = CliRunner().invoke(app, ["status", *flags])
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)["endpoints"] if "--json" in flags else result.stdout


def test_processes_share_slots_and_one_pre_empts_anothers_background_work(desk, crowd, book):
    near = desk("near", held={"job", "person"})
    options = fleet(near=(near, {"slots": 2, "local": True}))
    with ThreadPoolExecutor(1) as waiter:
        other = waiter.submit(forked.script, CALLER, json.dumps(options), **book)
        try:
            near.until(lambda: near.arrived)
            own = crowd.queue(options, "job", latency="background")
            eventually(lambda: [each["waiting"]["background"] for each in status("--json")] == [3])
            (seen,) = status("--json")
            assert (seen["state"], seen["slots"], seen["utilisation"]) == ("up", 2, 0.5)
            assert seen["tenants"] == [{"tenant": "acme", "waiting": 2}, {"tenant": None, "waiting": 1}]

            people = [crowd.ask(options, "person") for _ in range(2)]
            near.until(lambda: near.arrived.count("person") == 2 and near.dropped == ["job"])
        finally:
            near.release()
        assert int(other.result()) == 3 and own.result() and all(person.result() for person in people)
    eventually(lambda: status("--json")[0]["calls"]["served"]["background"] == 4)


def test_a_forked_child_leaves_its_parents_connections_working(desk, book):
    near = desk("near")
    command = [sys.executable, "-c", FORKER, json.dumps(fleet(near=(near, {"slots": 1})))]
    done = subprocess.run(command, env=os.environ | book, capture_output=True, text=True, timeout=30, check=True)
    assert near.arrived == ["before", "child", "after"] and not done.stderr


def test_a_limit_per_minute_outlasts_the_process_that_used_it(desk, book):
    near = desk("near")
    options = fleet(near=(near, {"requests_per_minute": 3, "reserve": 0}))
    forked.script(CALLER, json.dumps(options), **book)
    with pytest.raises(Exception, match="timed out waiting for a slot"):
        ask(options, "Hello", within="100ms")
    assert len(near.arrived) == 3


def test_without_redis_calls_go_on_under_local_limits_and_sharing_resumes(desk, crowd, redis, caplog, monkeypatch):
    monkeypatch.setattr(shared_state, "REST_S", 0.1)
    near = desk("near", service_s=0.02)
    options = fleet(near=(near, {"slots": 1}), shared={"redis_url": redis.url})
    ask(options, "before")
    redis.kill()
    assert all(job.result()[0] == ["near"] for job in [crowd.ask(options, "during") for _ in range(4)])
    assert near.most_busy == 1 and caplog.text.count("not being shared") == 1 and "the-password" not in caplog.text

    redis.start()
    monkeypatch.setenv("STEPWISE_REDIS_URL", redis.url)
    eventually(lambda: ask(options, "after") and status("--json"))


def test_a_ledger_that_cannot_be_written_costs_only_the_sharing(desk, home, caplog):
    (home / "limits").write_text("in the way")
    assert ask(fleet(near=(desk("near"), {"slots": 1})), "Hello")[0] == ["near"]
    assert "STEPWISE_HOME" in caplog.text


def test_nothing_is_written_where_traces_are_not(desk, home):
    ask(fleet(near=(desk(), {"slots": 1}), shared={"store_traces": False}), "Hello")
    assert not list(home.iterdir())


def test_the_terminal_and_the_metrics_give_the_same_figures(desk, crowd, monkeypatch):
    reader, near = InMemoryMetricReader(), desk("near", held={"first"})
    monkeypatch.setattr(metrics.metrics, "get_meter", MeterProvider([reader]).get_meter)
    metrics.register.__wrapped__()
    stable = {"classes": {"interactive": {"overload": "stable", "max_wait": "0s"}}}
    options = fleet(shared=stable, watched=(near, {"slots": 1}))
    crowd.ask(options, "first")
    near.until(lambda: near.arrived)
    crowd.queue(options, "job", latency="background", tenant="\x1b[31m[red]acme")
    assert crowd.ask(options, "second").exception()
    eventually(lambda: [each["calls"]["refused"]["interactive"] for each in status("--json")] == [1])

    page = status()
    assert "1 of 1 slots in use (100%)" in page and r"\x1b[31m[red]acme 1" in page
    rows = {line.split()[0]: line.split()[1:] for line in page.splitlines() if line.strip()}
    assert (rows["interactive"][:4], rows["background"][:2]) == (["1", "0", "0", "1"], ["0", "1"])
    points = {
        (metric.name, *map(point.attributes.get, ("stepwise.latency", "stepwise.outcome"))): point.value
        for metric in reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
        for point in metric.data.data_points
        if point.attributes["stepwise.endpoint"] == "watched"
    }
    assert (
        points["stepwise.calls", "interactive", "refused"] == points["stepwise.endpoint.utilization", None, None] == 1
    )
    assert points["stepwise.calls.waiting", "background", None] == points["stepwise.tenant.waiting", None, None] == 1
    near.release()
    eventually(lambda: not admitted_or_queued("running") and not admitted_or_queued("queue"))


def test_a_ledger_of_version_1_is_read(home):
    (home / "limits").mkdir()
    with closing(sqlite3.connect(home / "limits" / "ledger-v1.sqlite")) as database:
        database.executescript((Path(__file__).parent / "samples" / "ledger_v1.sql").read_text())

    def read(group):
        (text,) = loop.submit(shared_state_for(settings.load()).read(group)).result().values()
        return text

    share = Share.from_json(read("calls/near"), 1000.5)
    assert (share.everyone.calls, share.deferrable.minute, share.claim) == (2, {1000: (1, 90)}, (5, 999.0))
    assert not Share.from_json(read("calls/near"), time.time()).everyone.calls
    assert EndpointSnapshot.model_validate_json(read("status")).calls == {"served": {"interactive": 7}}
    assert json.loads(read("pin/thread")) == {"endpoint": "near", "version": "big-1"}


def test_a_refusal_does_not_rest_on_an_old_view_of_another_process(desk, crowd):
    near = desk("near")
    options = fleet(shared={"classes": {"interactive": {"overload": "stable"}}}, near=(near, {"slots": 2}))
    loaded = settings.load(**options)
    group = f"calls/{key_of('near', loaded.endpoints['near'])}"

    def publish(waiting):
        share = Share(at=time.time(), waiting=[0, waiting, 0, 0, 0, 0, 0])
        loop.submit(shared_state_for(loaded).write(group, "another", share.to_json(), 60)).result()

    publish(50)
    ask(options, "one")
    assert crowd.ask(options, "two").exception()
    publish(0)
    eventually(lambda: not crowd.ask(options, "three").exception())


def test_a_redis_url_that_its_client_rejects_costs_only_the_sharing(desk, caplog):
    url = f"redis://:the-password@127.0.0.1:{free_port()}/0?ssl=true"
    assert ask(fleet(near=(desk("near"), {"slots": 1}), shared={"redis_url": url}), "Hello")[0] == ["near"]
    assert "redis_url" in caplog.text and "the-password" not in caplog.text
