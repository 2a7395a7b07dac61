"""The gateway's own HTTP client: TLS, proxies, timeouts, large bodies and connections that the server has closed."""

import asyncio
import base64
import gc
import shutil
import socket
import ssl
import subprocess
import warnings
from contextlib import asynccontextmanager, suppress

import httpcore2
import httpx2
import pytest

from stepwise.gateway import client, loop, singletons
from stepwise.gateway.bodies import read_all
from stepwise.gateway.sockets import AsyncioBackend


@pytest.fixture(autouse=True)
def fresh_pools(monkeypatch):
    """So that the environment's certificates and proxy are read again. The gateway loop stays the same."""
    loop.soon(lambda: None)
    renewed = client._pool, httpx2.create_ssl_context
    kept = {key: value for key, value in singletons._shared.items() if key[0] not in renewed}
    monkeypatch.setattr(singletons, "_shared", kept)
    client._connection.cache_clear()
    yield
    client._connection.cache_clear()


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    if not shutil.which("openssl"):
        pytest.skip("openssl is not on the PATH.")
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -keyout -"
    names = ["-addext", "subjectAltName=IP:127.0.0.1,DNS:model.test"]
    pem, tls = tmp_path_factory.mktemp("tls") / "loopback.pem", ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    pem.write_bytes(subprocess.run([*make.split(), *names], check=True, capture_output=True).stdout)
    tls.load_cert_chain(pem)
    return str(pem), tls


@asynccontextmanager
async def serving(handle, tls=None):
    """Gives the address of a server on loopback, and the list of its connections."""
    connections = []

    async def accept(reader, writer):
        connections.append(writer)
        with suppress(OSError, asyncio.IncompleteReadError):
            await handle(reader, writer)

    server = await asyncio.start_server(accept, "127.0.0.1", 0, ssl=tls)
    try:
        yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}", connections
    finally:
        server.close()
        for writer in connections:
            writer.close()


async def echo(reader, writer):
    while True:
        head = await reader.readuntil(b"\r\n\r\n")
        body = await reader.readexactly(int(head.split(b"content-length: ")[1].split()[0]))
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))


async def post(url, body=b"Hello", timeout_s=30):
    return await read_all((await client.fetch(url, {}, body, timeout_s, local=False, connection="lasting")).body)


def on_the_loop(test):
    loop.submit(test()).result(60)


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_connection_carries_large_bodies_and_is_reused_until_the_server_closes_it(scheme, certificate, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", certificate[0])
    large = bytes(range(256)) * 40_000

    @on_the_loop
    async def _():
        async with serving(echo, certificate[1] if scheme == "https" else None) as (address, connections):
            url = f"{scheme}://{address}/"
            assert await post(url, large) == large and await post(url) == b"Hello" and len(connections) == 1
            connections[0].write(b"HTTP/1.1 408 Request Timeout\r\nContent-Length: 0\r\n\r\n")
            connections[0].close()
            (idle,) = client._connection(url, False, client.KEEP_WARM_S)[2].connections
            while not idle._connection._network_stream.get_extra_info("is_readable"):
                await asyncio.sleep(0.005)
            assert await post(url) == b"Hello" and len(connections) == 2


def test_a_certificate_that_is_not_trusted_stops_the_request(certificate):
    @on_the_loop
    async def _():
        async with serving(echo, certificate[1]) as (address, connections):
            with pytest.raises(client.NOT_SENT, match="certificate"):
                await post(f"https://{address}/")
            assert not connections


def test_a_remote_endpoint_is_reached_through_the_environments_proxy(certificate, monkeypatch):
    heads = []

    async def tunnel(reader, writer):
        """It plays the endpoint too, so no name is looked up."""
        heads.append(await reader.readuntil(b"\r\n\r\n"))
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await writer.start_tls(certificate[1])
        await echo(reader, writer)

    @on_the_loop
    async def _():
        async with serving(tunnel) as (address, _):
            monkeypatch.setenv("SSL_CERT_FILE", certificate[0])
            monkeypatch.setenv("https_proxy", f"http://user:word@{address}")
            monkeypatch.setenv("no_proxy", "other.test")
            assert await post("https://model.test/") == b"Hello"

    assert heads[0].startswith(b"CONNECT model.test:443") and base64.b64encode(b"user:word") in heads[0]


def test_a_silent_server_is_a_timeout_and_is_hung_up_on():
    @on_the_loop
    async def _():
        hung_up = asyncio.Event()

        async def silent(reader, writer):
            await reader.read()
            hung_up.set()

        async with serving(silent) as (address, _):
            with pytest.raises(httpcore2.ReadTimeout):
                await post(f"http://{address}/", timeout_s=0.5)
            await hung_up.wait()


def test_a_call_that_is_cancelled_while_it_connects_leaves_no_socket_open():
    async def connect(port):
        await (await AsyncioBackend().connect_tcp("127.0.0.1", port, 30)).aclose()

    async def cancel_at_each_moment(port):
        for turns in range(20):
            task = asyncio.create_task(connect(port))
            for _ in range(turns):
                await asyncio.sleep(0)
            task.cancel()
            while others := asyncio.all_tasks() - {asyncio.current_task()}:
                await asyncio.wait(others)

    gc.collect()  # what earlier tests left
    with socket.create_server(("127.0.0.1", 0)) as server, warnings.catch_warnings(record=True) as unclosed:
        warnings.simplefilter("always", ResourceWarning)
        asyncio.run(cancel_at_each_moment(port := server.getsockname()[1]))
        gc.collect()
    assert [each.message for each in unclosed if str(port) in str(each.message)] == []
