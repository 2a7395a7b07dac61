import json
import uuid

import pytest
from langchain_core.messages import AIMessage
from langgraph.types import Interrupt

from stepwise.cli import trial
from stepwise.cli.app import app
from stepwise.gateway.llama.launch import free_port
from stepwise.graph.compare import comparable, differences
from stepwise.graph.recording.format import Recording
from stepwise.trace import store
from tests.support.server import URL, server
from tests.support.steps import row, say
from tests.support.traffic import SLOW_S

APP = """
import os, uuid
import stepwise
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import StateGraph

calls = []

def steady(state):
    print("noise")
    calls.append(1)
    state["items"].append(len(calls))
    with open("effects", "a") as file:
        file.write("x")
    return {"items": state["items"], "id": str(uuid.uuid4())}

async def waits(state):
    return state

def build(*steps, **options):
    return StateGraph(dict).add_sequence(steps).set_entry_point(steps[0][0]).compile(**options)

wrapped = stepwise.wrap(build(("steady", steady), checkpointer=InMemorySaver()))
nested_async = build(("steady", steady), ("inner", build(("waits", waits))))
unsteady = build(("pid", lambda state: {"pid": os.getpid()}))
failing = build(("fail", lambda state: state["absent"]))
"""


@pytest.fixture
def compare(command, tmp_path):
    (tmp_path / "app.py").write_text(APP)
    (tmp_path / "in.json").write_text('{"items": []}')
    return lambda name, *flags: command("compare", f"app:{name}", "--input", "in.json", *flags)


@pytest.mark.parametrize("name", ["wrapped", "nested_async"])
def test_each_side_runs_once_from_a_fresh_start(compare, tmp_path, home, name):
    done = compare(name, "--json", "--speculate")
    report = json.loads(done.stdout)
    assert (done.returncode, report["equal"]) == (0, True)
    assert (tmp_path / "effects").read_text() == "xx"
    assert [(loaded.trace.id, loaded.trace.speculate) for loaded in store.runs(home)] == [(report["run"], True)]
    (loaded,) = store.runs(home)
    assert loaded.trace.measured_saving_ms == pytest.approx(report["plain_ms"] - report["wrapped_ms"], abs=0.01)


@pytest.mark.parametrize("use_async", [False, True])
def test_a_streamed_trial_has_a_first_token_and_its_warm_up_is_not_stored(monkeypatch, home, use_async):
    monkeypatch.setattr(trial, "load_graph", lambda target: row(row(say("a")).compile(), say("b", "a")).compile())
    recording = Recording(1, "app:graph", {"question": "why"}, use_async=use_async, stream=True)
    server.expect()
    result = trial.run(trial.TrialRequest(recording, {"mode": "on"}, "live", warm_up=1, plain_ms=0.0))
    assert store.flush(60)
    (loaded,) = store.runs(home)
    assert (loaded.trace.id, sorted(result.outcome["result"])) == (result.run, ["a", "b", "log", "question"])
    assert loaded.trace.first_token_ms < next(span.start_ms for span in loaded.trace.spans if span.name == "step2")


def test_a_difference_is_shown_and_exits_1(compare):
    done = compare("unsteady", "--live")
    assert done.returncode == 1
    assert "result.pid" in done.stdout


@pytest.mark.parametrize(("name", "message"), [("failing", "Both runs failed with KeyError"), ("x", "has no")])
def test_a_graph_that_cannot_run_is_an_error(compare, name, message):
    done = compare(name)
    assert done.returncode == 2
    assert message in done.stderr


def test_only_generated_ids_are_ignored():
    def outcome(order):
        fresh = uuid.uuid4().hex[:8]
        call = {"name": "find", "args": {"id": order}, "id": fresh}
        message = AIMessage("", id=fresh, tool_calls=[call], response_metadata={"created": fresh})
        return comparable({"messages": [message], "__interrupt__": [Interrupt("ok?", id=fresh)]})

    assert list(differences(outcome(1), outcome(1))) == []
    assert list(differences(outcome(1), outcome(2))) == [
        {"path": "messages[0].tool_calls[0].args.id", "plain": 1, "wrapped": 2}
    ]


CLIENTS = """
import asyncio, os
from dataclasses import dataclass
from urllib.request import urlopen
import aiohttp, httpx, requests
from langgraph.graph import StateGraph
from langgraph.runtime import Runtime

URL, KEY = os.environ["SERVICE"], {"x-api-key": os.environ["SERVICE_API_KEY"]}
CHAT = {"model": "m", "stream": True, "messages": [{"role": "user", "content": "streamed why"}]}

@dataclass
class Context:
    note: str

def blocking(state, config, runtime: Runtime[Context]):
    seen = [requests.get(f"{URL}/search?q=a", headers=KEY).json()]
    urlopen(f"{URL}/notes", data=f"{runtime.context.note} {config['configurable']['user']}".encode()).close()
    seen += [requests.get(f"{URL}/search?q=a").json(), httpx.get(f"{URL}/search?q=broken").status_code]
    seen += requests.post(f"{URL}/v1/chat/completions", json=CHAT, stream=True).iter_lines()
    try:
        httpx.get(os.environ["CLOSED"])
    except httpx.ConnectError:
        seen.append("refused")
    return {"seen": seen}

async def awaiting(state):
    async with httpx.AsyncClient() as client, client.stream("POST", f"{URL}/v1/chat/completions", json=CHAT) as reply:
        lines = [line async for line in reply.aiter_lines()]
    async with aiohttp.ClientSession() as session, session.post(f"{URL}/query", json={"q": "b"}) as reply:
        return {"seen": [*state["seen"], lines, await reply.json()]}

graph = StateGraph(dict, context_schema=Context).add_sequence([blocking, awaiting]).set_entry_point("blocking")
"""


def test_no_request_is_sent_twice_and_the_recording_serves_check_with_no_key(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    files = {
        "app.py": CLIENTS,
        "in.json": "{}",
        "config.json": '{"configurable": {"user": "ann"}}',
        "context.json": '{"note": "paid"}',
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    for name, value in {
        "SERVICE": URL,
        "SERVICE_API_KEY": "PLANTED0key",
        "CLOSED": f"http://127.0.0.1:{free_port()}",
    }.items():
        monkeypatch.setenv(name, value)
    traffic = server.expect(slow="b")
    flags = "--input in.json --config config.json --context context.json --record r.json --json"
    assert app(["compare", "app:graph", *flags.split()], standalone_mode=False) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["equal"], report["replay"]["replayed"], report["notes"]) == (True, 8, [])
    assert "PLANTED" not in (tmp_path / "r.json").read_text()

    monkeypatch.delenv("SERVICE_API_KEY")
    budget = f"--max-latency {SLOW_S}s --max-first-token 1h --max-steps 2"
    assert app(f"check --replay r.json {budget} --json".split(), standalone_mode=False) == 1
    printed = capsys.readouterr()
    results = json.loads(printed.out)["results"]
    assert [each["passed"] for each in results] == [False, True, True]  # so the replay kept the timings
    assert "compare --stream" in printed.err
    assert (traffic.labels(), traffic.notes) == (
        ["a", "paid", "a", "broken", "streamed", "streamed", "b"],
        ["paid ann"],
    )
