"""Each HTTP client: a known read goes early, and any other request keeps its place."""

import json
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import aiohttp
import httpx
import httpx2
import pytest
import requests
from langchain_core.documents import Document
from langchain_core.retrievers import BaseRetriever

import stepwise
from stepwise.lookahead.record import GraphRecord
from tests.support.harness import asynchronous, two_ways
from tests.support.server import URL
from tests.support.steps import look, row, say, search_url

SEARCH, NOTES = f"{URL}/search", f"{URL}/notes"
session, client, client2 = requests.Session(), httpx.Client(), httpx2.Client(base_url=URL)


def urllib_get(query):
    request = urllib.request.Request(search_url(query), headers={"accept": "application/json"})
    with urllib.request.urlopen(request, timeout=10) as reply:
        return json.load(reply)


def requests_get(query):
    return requests.get(SEARCH, params={"q": query}, timeout=10).json()


def httpx_in_a_block(query):
    with httpx.Client() as fresh:
        return fresh.get(search_url(query)).json()


CLIENTS = {
    "urllib": (urllib_get, lambda text: urllib.request.urlopen(NOTES, text.encode()).close()),
    "requests": (requests_get, lambda text: requests.post(NOTES, text, timeout=10)),
    "requests_session": (
        lambda q: json.loads(session.get(search_url(q)).text),
        lambda t: session.post(NOTES, t),
    ),
    "httpx": (lambda q: httpx.get(SEARCH, params={"q": q}).json(), lambda t: client.post(NOTES, content=t)),
    "httpx_block": (httpx_in_a_block, lambda text: httpx.post(NOTES, content=text)),
    "httpx2": (
        lambda q: client2.get("/search", params={"q": q}).json(),
        lambda t: client2.post("/notes", content=t),
    ),
}
clients = pytest.mark.parametrize(("get", "post"), CLIENTS.values(), ids=CLIENTS)
getters = pytest.mark.parametrize("get", [get for get, _ in CLIENTS.values()], ids=CLIENTS)


def check_read_early_and_after_the_write(same, middle):
    seen = same(row(say("a"), middle), together="a b c", apart="a note d")
    assert seen.results[-1]["d"][-1] == "note this"
    assert sorted(seen.traffic.labels("read")) == ["b", "c", "d"]


@two_ways
@clients
def test_a_client(same, get, post):
    def step(state):
        before = {"b": get("b go"), "c": get("c go")}
        post("note this")
        return before | {"d": get("d go")}

    check_read_early_and_after_the_write(same, step)


@asynchronous
@pytest.mark.parametrize("library", [httpx, httpx2], ids=["httpx", "httpx2"])
def test_an_async_httpx_client(same, library):
    async def step(state):
        async with library.AsyncClient() as fresh:
            before = {key: (await fresh.get(search_url(f"{key} go"))).json() for key in "bc"}
            await fresh.post(NOTES, content="note this")
            return before | {"d": (await fresh.get(search_url("d go"))).json()}

    check_read_early_and_after_the_write(same, step)


@asynchronous
def test_aiohttp(same):
    async def get(fresh, query):
        async with fresh.get(SEARCH, params={"q": query}) as reply:
            return await reply.json()

    async def step(state):
        async with aiohttp.ClientSession() as fresh:
            before = {key: await get(fresh, f"{key} go") for key in "bc"}
            async with fresh.post(NOTES, data="note this") as reply:
                await reply.read()
            return before | {"d": await get(fresh, "d go")}

    check_read_early_and_after_the_write(same, step)


@getters
@pytest.mark.parametrize("way", ["invoke"])
def test_a_retrievers_reads_are_merged(same, get):
    class Web(BaseRetriever):
        def _get_relevant_documents(self, query, *, run_manager):
            return [Document(hit) for hit in get(query)]

    graph = row(say("a"), lambda s: {"b": Web().invoke("b go")}, lambda s: {"c": Web().invoke("b go")})
    assert same(graph, together="a b").traffic.labels("read") == ["b"]


@two_ways
def test_a_reply_taken_early_is_whole(same):
    def step(state):
        reply = requests.get(search_url("b go"), timeout=10)
        return {"b": [reply.status_code, reply.url, reply.headers["content-type"], reply.content, reply.ok]}

    same(row(say("a"), step), together="a b")


@two_ways
def test_an_error_status_raises_in_its_turn(same):
    same(row(say("a"), look("broken")), raises=urllib.error.HTTPError, together="a broken")


@two_ways
def test_a_client_with_a_hook_runs_it_once_and_in_its_turn(same):
    hooked = httpx.Client(event_hooks={"request": [lambda request: print("sending")]})
    graph = row(say("a"), say("c"), lambda s: print("before"), lambda s: {"b": hooked.get(search_url("b go")).json()})
    assert same(graph, together="a c", linger="a").printed == "before\nsending\n"


@two_ways
def test_an_unredirected_header_is_sent_early_too(same):
    def step(state):
        request = urllib.request.Request(search_url("b go"))
        request.add_unredirected_header("Authorization", "Bearer ann")
        with urllib.request.urlopen(request) as reply:
            return {"b": json.load(reply)}

    assert all("Bearer ann" in each.key for each in same(row(say("a"), step), linger="a").traffic.log[1:])


@pytest.fixture
def feed():
    """A reply of two lines, whose second comes only once the reader has seen the first.

    `/feed/moved` redirects to one that states its length.
    """
    seen = threading.Event()

    class Feed(BaseHTTPRequestHandler):
        def do_GET(self):
            if self.path == "/feed/moved":
                self.wfile.write(b"HTTP/1.0 302 Found\r\nlocation: /sized\r\ncontent-length: 0\r\n\r\n")
                return
            self.send_response_only(200)
            self.send_header("content-type", "application/json")
            if self.path == "/sized":
                self.send_header("content-length", str(len("first\nin time\n")))
            self.end_headers()
            self.wfile.write(b"first\n")
            self.wfile.write(b"in time\n" if seen.wait(3) else b"too late\n")

    with ThreadingHTTPServer(("127.0.0.1", 0), Feed) as feeding:
        threading.Thread(target=feeding.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{feeding.server_port}/feed", seen
        feeding.shutdown()


def httpx_lines(url):
    with httpx.stream("GET", url, follow_redirects=True) as reply:
        yield from reply.iter_lines()


def requests_lines(url):
    return map(bytes.decode, requests.get(url, stream=True, timeout=10).iter_lines(chunk_size=1))


def urllib_lines(url):
    return map(bytes.decode, urllib.request.urlopen(url))


@pytest.mark.parametrize("lines", [httpx_lines, requests_lines, urllib_lines])
def test_a_known_read_that_the_code_streams_is_not_buffered(feed, lines):
    url, seen = feed

    class Following(BaseRetriever):
        def _get_relevant_documents(self, query, *, run_manager):
            return [seen.set() or Document(line.strip()) for line in lines(url)]

    graph = stepwise.wrap(row(lambda state: {"a": Following().invoke("")}).compile())
    assert graph.invoke({})["a"][-1].page_content == "in time"


def test_a_streamed_read_is_not_buffered_where_its_redirect_woke_the_scout(feed):
    url, seen = feed

    class Following(BaseRetriever):
        def _get_relevant_documents(self, query, *, run_manager):
            return [seen.set() or Document(line) for line in httpx_lines(f"{url}/moved")]

    graph = stepwise.wrap(row(lambda state: {"a": Following().invoke("")}).compile())
    graph.channels.record = record = GraphRecord()
    record.fruitless = 2
    record.calls.update(dict.fromkeys(graph.nodes, 0))
    assert graph.invoke({})["a"][-1].page_content == "in time"


@two_ways
def test_an_early_reply_still_tells_which_address_it_came_from(same):
    def peer(state):
        connection = client.get(search_url("b")).extensions["network_stream"]
        return {"b": connection.get_extra_info("server_addr")[0]}

    assert "127.0.0.1" in str(same(row(say("a"), peer), together="a b").results)
