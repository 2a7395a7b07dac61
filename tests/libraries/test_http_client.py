"""Requests that go straight through `http.client` are traced, counted as effects and restricted."""

import http.client
import json
import socket
from contextlib import closing

import pytest
import requests
import urllib3
from langchain_core.documents import Document
from langchain_core.retrievers import BaseRetriever

import stepwise
from stepwise.calls import writes
from stepwise.runtime.urls import server_of
from tests.support.harness import REPEATS, compare, each, two_ways, unseen
from tests.support.modules import load
from tests.support.server import URL, server
from tests.support.steps import SEARCHES, ask, look, row, say, write
from tests.support.watching import GIVEN

READS = {"read_only": [SEARCHES]}
CHAT = json.dumps({"model": "stand-in", "messages": [{"role": "user", "content": "a secret"}]})


def by_hand(path, body):
    connection = http.client.HTTPConnection("127.0.0.1", server.server_port)
    try:
        connection.request("POST", path, body)
        return connection.getresponse().read().decode()
    finally:
        connection.close()


def by_urllib3(path, body):
    return urllib3.request("POST", URL + path, body=body).data.decode()


def by_requests(path, body):
    """It has a tap of its own, above `http.client`."""
    return requests.post(URL + path, body).text


@two_ways
@each("post", by_hand, by_urllib3, by_requests)
def test_a_request_is_traced_once_and_keeps_its_place(same, post):
    seen = same(row(say("a"), lambda state: {"b": post("/notes", "note this")}, look("c")), apart="a note c")
    assert [(span.name.split()[0], span.host) for span in seen.spans("http")] == [
        ("POST", URL.removeprefix("http://")),
        ("GET", URL.removeprefix("http://")),
    ]


@each("post", by_hand, by_urllib3)
def test_a_forbidden_model_call_is_not_sent(post):
    graph = stepwise.wrap(row(lambda state: {"a": post("/v1/chat/completions", CHAT)}).compile())
    traffic = server.expect()
    with pytest.raises(stepwise.StepwiseError, match="local_only"), stepwise.scope(local_only=True):
        graph.invoke(GIVEN)
    assert traffic.log == []
    graph.invoke(GIVEN)
    assert traffic.labels() == ["a"]


def connect():
    return http.client.HTTPConnection("127.0.0.1", server.server_port, timeout=30)


def get(connection, query):
    connection.request("GET", f"/search?q={query}", headers={"Accept": "application/json"})
    response = connection.getresponse()
    return response.status, json.loads(response.read())


def test_reads_on_one_connection_go_early_and_are_sent_once():
    def step(state):
        with closing(connect()) as connection:
            found = [get(connection, label) for label in "abc"]
        return {"a": ask(f"d {found}")}

    seen = compare("invoke", row(step), options=READS, together="a b c")
    assert sorted(seen.traffic.labels("read")) == ["a", "b", "c"]


def test_a_connection_that_picks_its_own_address_is_not_replaced():
    def pinned(address, *args):
        return socket.create_connection(("127.0.0.1", server.server_port), *args)

    def step(state):
        connection = connect()
        connection._create_connection = pinned
        with closing(connection):
            return {"b": get(connection, "b")}

    compare("invoke", row(say("a"), step), options=READS, apart="a b")


def test_a_connection_whose_socket_is_used_sends_its_own_read(tmp_path):
    source = f"""
from {__name__} import connect, closing, get

def step(state):
    with closing(connect()) as connection:
        return {{"b": [get(connection, "b"), connection.{"sock"}.getpeername()]}}
"""
    compare("invoke", row(say("a"), load(tmp_path / "peer.py", source).step), options=READS, apart="a b")


def test_an_undeclared_read_keeps_its_place():
    compare("invoke", row(say("a"), lambda state: {"b": get(connect(), "b")}), apart="a b")


def test_a_post_holds_later_calls_though_its_response_is_never_asked_for():
    def step(state):
        connection = connect()
        connection.request("POST", "/notes", "note this")
        found = ask("b why")
        connection.getresponse().read()
        return {"b": found}

    compare("invoke", row(say("a"), step), options=READS, apart="a b")


def test_a_read_that_a_write_overtook_is_made_again():
    def step(state):
        return {"b": get(connect(), "b")}

    compare("invoke", row(look("a"), lambda state: write("note this"), step), options=READS, apart="note b")


def test_a_refused_connection_raises_where_it_would():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        port = unused.getsockname()[1]

        def step(state):
            connection = http.client.HTTPConnection("127.0.0.1", port)
            try:
                connection.request("GET", "/search?q=b")
            except ConnectionRefusedError:
                return {"b": "refused"}
            return {"b": connection.getresponse().read()}

        compare("invoke", row(say("a"), step), options={"read_only": [f"GET http://127.0.0.1:{port}/*"]}, linger="a")


# Code in another file uses `connection.sock`. In this one that name would keep every read from going early.

LIBRARY = """
import select, socket

def peer(connection):
    return connection.SOCK and connection.SOCK.getpeername()

def is_open(connection):
    return connection.SOCK is not None

def wait(connection):
    connection.SOCK.settimeout(20)
    poll = select.poll()  # `select.select` refuses the high descriptors that a long test run reaches
    poll.register(connection.SOCK, select.POLLIN)
    return bool(poll.poll(20_000))

def plug_in(connection, port):
    connection.SOCK = socket.create_connection(("127.0.0.1", port))
"""


@pytest.fixture
def library(tmp_path):
    return load(tmp_path / "library.py", LIBRARY.replace("SOCK", "sock"))


def test_the_socket_is_there_after_a_read_that_went_early(library):
    def step(state):
        with closing(connect()) as connection:
            return {"b": [get(connection, "b"), library.peer(connection)]}

    seen = compare("invoke", row(say("a"), step), options=READS, together="a b")
    assert seen.traffic.labels("read") == ["b"]


def test_code_that_waits_on_the_socket_has_its_read_sent_there(library):
    def step(state):
        with closing(connect()) as connection:
            connection.request("GET", "/search?q=b")
            return {"b": [library.wait(connection), connection.getresponse().read()]}

    options = READS | {"harmless": ["*.wait"]}
    compare("invoke", row(say("a"), step), options=options, together="a b", extra=REPEATS)


def test_the_socket_is_there_after_a_read_that_was_merged(library):
    peer = stepwise.harmless(library.peer)

    class Web(BaseRetriever):
        def _get_relevant_documents(self, query, *, run_manager):
            with closing(connect()) as connection:
                return [Document(repr([get(connection, query), peer(connection)]))]

    graph = row(say("a"), lambda state: {"b": Web().invoke("b")}, lambda state: {"c": Web().invoke("b")})
    assert compare("invoke", graph, options=READS, together="a b").traffic.labels("read") == ["b"]


def test_a_request_does_not_depend_on_a_socket_that_only_the_scout_lacks(library):
    def step(state):
        with closing(connect()) as connection:
            connection.request("GET", "/search?q=b")
            return {"b": [ask(f"c {library.is_open(connection)}"), connection.getresponse().read()]}

    compare("invoke", row(say("a"), step), options=READS, linger="a")


def test_a_socket_that_the_app_plugged_in_is_not_gone_round(library):
    with socket.create_server(("127.0.0.1", 0)) as named:
        port, kept = named.getsockname()[1], []

        def graph():
            kept.append(connection := http.client.HTTPConnection("127.0.0.1", port, timeout=1))
            library.plug_in(connection, server.server_port)
            return row(say("a"), lambda state: {"b": get(connection, "b")})

        compare("invoke", graph, options={"read_only": [f"GET http://127.0.0.1:{port}/*"]}, apart="a b")
        for connection in kept:
            connection.close()


def test_a_connection_that_outlives_its_run_still_goes_early_and_can_be_closed():
    with closing(connect()) as connection:
        graph = row(say("a"), lambda state: {"b": [get(connection, label) for label in state["items"]]})
        compare("invoke", graph, options=READS, learn=1, together="a x y z")
    assert vars(connection)["sock"] is None


def test_a_connection_that_made_a_stale_read_again_takes_later_early_answers():
    note = unseen(lambda: writes.note(server_of(URL)))  # as a write by another thread does

    def step(state):
        with closing(connect()) as connection:
            connection.request("GET", "/search?q=b")
            note()
            found = connection.getresponse().read()
            write("note this")
            return {"b": [found, ask("c why"), get(connection, "d")]}

    seen = compare("invoke", row(say("a"), step), options=READS, together=["a b", "c d"], extra=REPEATS)
    assert seen.traffic.labels("read") == ["b", "b", "d"]
