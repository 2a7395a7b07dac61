"""langchain-mcp-adapters, against a real server on stdio and over HTTP."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import time
from contextvars import ContextVar
from pathlib import Path

import httpx
import psutil
import pytest
from langchain.agents import create_agent
from langchain_mcp_adapters.callbacks import Callbacks
from langchain_mcp_adapters.client import MultiServerMCPClient
from mcp import McpError
from stepwise_mcp import get_tools

import stepwise
from stepwise import StepwiseError
from tests.support.harness import compare
from tests.support.server import URL
from tests.support.steps import llm, row, say
from tests.support.watching import on_loop

SERVER = {
    "transport": "stdio",
    "command": sys.executable,
    "args": [str(Path(__file__).with_name("notes_server.py")), URL],
}


def load(client=None, **options):
    client = client or MultiServerMCPClient({"notes": dict(SERVER)})
    return {tool.name: tool for tool in on_loop(get_tools(client, **options))}


@pytest.fixture(scope="module")
def trusted():
    return load(trust=["notes"], keep_open=["notes"])


@pytest.fixture(scope="module")
def untrusted():
    return load(keep_open=["notes"])


def using(tool, key, **arguments):
    async def step(state):
        return {key: (await tool.ainvoke(arguments))[0]["text"]}

    return step


async def pid_of(tools, **arguments):
    return int((await tools["pid"].ainvoke(arguments))[0]["text"])


async def gone(pid):
    async with asyncio.timeout(20):
        while psutil.pid_exists(pid):
            await asyncio.sleep(0.02)


@pytest.mark.parametrize("way", ["ainvoke", "astream"])
def test_a_trusted_servers_reads_go_early_and_are_merged(same, trusted):
    search = trusted["search"]
    seen = same(row(say("a"), using(search, "b", query="b"), using(search, "c", query="b")), together="a b")
    assert seen.traffic.labels("read") == ["b"]


def test_its_other_tools_are_writes(trusted):
    search, note = trusted["search"], trusted["note"]
    graph = row(using(search, "a", query="a"), using(note, "b", text="note"), using(search, "c", query="a"))
    assert "note" in compare("ainvoke", graph, apart="a note a").results[-1]["c"]


def test_the_hint_of_a_server_that_is_not_trusted_is_ignored(untrusted):
    search = untrusted["search"]
    graph = row(say("a"), using(search, "b", query="b"), using(search, "c", query="b"))
    compare("ainvoke", graph, apart="a b b")


def test_an_agents_tool_starts_while_the_model_still_streams(trusted):
    agent, given = create_agent(llm, [trusted["search"]]), {"messages": [("user", "plan it")]}
    seen = compare("astream", agent, given=given, together="plan:end item")
    assert [span.how for span in seen.spans("tool")] == ["early"]


def test_without_keep_open_each_call_has_a_session_of_its_own():
    tools = load(trust=["notes"])
    assert on_loop(pid_of(tools)) != on_loop(pid_of(tools))


def test_a_session_outlives_tool_errors_and_cancellations_and_ends_with_its_loop(untrusted):
    async def use():
        pids = set(await asyncio.gather(*(pid_of(untrusted) for _ in range(5))))
        assert "as asked" in str(await untrusted["pid"].ainvoke({"then": "fail"}))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(pid_of(untrusted, then="hang"), 0.1)
        return pids | {await pid_of(untrusted)}

    (pid,) = asyncio.run(use())
    asyncio.run(gone(pid))


def test_a_server_that_dies_is_started_again_and_no_call_is_repeated(untrusted):
    async def use():
        first = await pid_of(untrusted)
        with pytest.raises(McpError, match="Connection closed"):
            await pid_of(untrusted, then="die")
        second = await pid_of(untrusted)
        os.kill(second, signal.SIGKILL)  # between two calls
        await gone(second)
        await asyncio.sleep(0.1)
        return {first, second, await pid_of(untrusted)}

    assert len(asyncio.run(use())) == 3


def test_an_idle_session_closes_and_a_server_that_cannot_start_says_why():
    connection = dict(SERVER)
    tools = load(MultiServerMCPClient({"notes": connection}), keep_open=["notes"], idle_s=0.05)
    on_loop(gone(on_loop(pid_of(tools))))
    connection["command"] = "no-such-program"
    with pytest.raises(FileNotFoundError):
        on_loop(pid_of(tools))


def test_the_clients_own_hooks_still_run_and_so_withdraw_the_trust(caplog):
    heard, headers = [], {}

    async def intercept(request, handler):
        heard.append(request.name)
        return await handler(request.override(headers=headers))

    async def on_progress(progress, total, message, context):
        heard.append((progress, context.tool_name))

    hooks = {"tool_interceptors": [intercept], "callbacks": Callbacks(on_progress=on_progress)}
    tools = load(MultiServerMCPClient({"notes": dict(SERVER)}, **hooks), trust=["notes"], keep_open=["notes"])
    assert "interceptors or callbacks" in caplog.text
    kept = on_loop(pid_of(tools))
    assert heard == ["pid", (1, "pid")]
    compare("ainvoke", row(say("a"), using(tools["search"], "b", query="b")), apart="a b")
    headers["authorization"] = "one user's"
    assert on_loop(pid_of(tools)) != kept


@pytest.fixture(scope="module")
def remote():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with subprocess.Popen([sys.executable, *SERVER["args"], str(port)]) as process:
        try:
            while process.poll() is None:
                with socket.socket() as probe:
                    if not probe.connect_ex(("127.0.0.1", port)):
                        break
                time.sleep(0.05)
            yield {"transport": "streamable_http", "url": f"http://127.0.0.1:{port}/mcp"}
        finally:
            process.kill()


async def whoami(tools):
    return (await tools["whoami"].ainvoke({}))[0]["text"]


def test_a_kept_session_follows_the_connections_credentials(remote):
    headers = {"authorization": "ann"}
    tools = load(MultiServerMCPClient({"notes": remote | {"headers": headers}}), keep_open=["notes"])

    async def use():
        first, kept = await whoami(tools), asyncio.all_tasks() - {asyncio.current_task()}
        headers["authorization"] = "bob"
        second = await whoami(tools)
        await asyncio.wait_for(asyncio.wait(kept), 20)  # the first session closes
        return first, second

    assert asyncio.run(use()) == ("ann", "bob")


user = ContextVar("user", default="the service")


class AsUser(httpx.Auth):
    def auth_flow(self, request):
        request.headers["authorization"] = user.get()
        yield request


def as_user(headers=None, timeout=None, auth=None):
    return httpx.AsyncClient(headers={"authorization": user.get()}, timeout=timeout)


@pytest.mark.parametrize("code", [{"auth": AsUser()}, {"httpx_client_factory": as_user}], ids=["auth", "factory"])
def test_credentials_that_the_users_code_chooses_are_each_callers_own(remote, code, caplog):
    tools = load(MultiServerMCPClient({"notes": remote | code}), trust=["notes"], keep_open=["notes"])

    async def step(state):
        heard = []
        for name in ("ann", "bob"):
            user.set(name)
            heard.append(await whoami(tools))
        return {"a": heard}

    assert compare("ainvoke", row(step)).results[-1]["a"] == ["ann", "bob"]
    assert "a session of its own" in caplog.text


def test_fixed_credentials_keep_the_session_and_the_trust(remote, caplog):
    connection = remote | {"auth": httpx.BasicAuth("ann", "secret")}
    tools = load(MultiServerMCPClient({"notes": connection}), trust=["notes"], keep_open=["notes"])
    compare("ainvoke", row(say("a"), using(tools["search"], "b", query="b")), together="a b")
    assert "stepwise:" not in caplog.text


def test_a_sessions_own_callback_withdraws_the_trust():
    async def on_log(message): ...

    connection = SERVER | {"session_kwargs": {"logging_callback": on_log}}
    tools = load(MultiServerMCPClient({"notes": connection}), trust=["notes"], keep_open=["notes"])
    compare("ainvoke", row(say("a"), using(tools["search"], "b", query="b")), apart="a b")


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"trust": ["note"]}, "servers are: notes"),
        ({"keep_open": "notes"}, "takes a list"),
        ({"idle_s": 0}, "positive"),
    ],
)
def test_bad_options_are_named(options, said):
    with pytest.raises(StepwiseError, match=said):
        load(**options)


def test_the_manuals_example():
    async def example(servers, model):
        import stepwise_mcp

        client = MultiServerMCPClient(servers)
        tools = await stepwise_mcp.get_tools(client, trust=["notes"], keep_open=["notes"])
        graph = stepwise.wrap(create_agent(model, tools))
        return await graph.ainvoke({"messages": [("user", "plan it")]})

    assert "hit 1" in on_loop(example({"notes": SERVER}, llm))["messages"][2].text
