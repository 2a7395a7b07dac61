"""The cache of retrievals and embeddings across runs."""

import json
import os
import time
import uuid
from pathlib import Path
from urllib.request import urlopen

import httpx
import pytest
import requests
from langchain_core.documents import Document
from langchain_core.retrievers import BaseRetriever
from langchain_openai import OpenAIEmbeddings

import stepwise
from stepwise.gateway import loop
from stepwise.gateway.cache import values
from stepwise.libraries.http.wire import Reply
from stepwise.report.summary import summarise
from tests.gateway.calling import decided, run
from tests.support import forked
from tests.support.server import URL, server

ON = {"cache_retrievals": "10m", "cache_embeddings": "1d"}
KEY = "the-search-services-key"
FETCH = {
    "requests": lambda url: requests.get(url, timeout=10).json(),
    "httpx": lambda url: httpx.get(url).json(),
    "urllib": lambda url: json.loads(urlopen(url).read()),
}


class Search(BaseRetriever):
    url: str = URL
    client: str = "requests"

    def _get_relevant_documents(self, query, *, run_manager):
        hits = FETCH[self.client](f"{self.url}/search?q={query}&api_key={KEY}")
        return [Document(hit, metadata={"rank": (1, None)}) for hit in hits]


class Direct(BaseRetriever):
    """Stands for one that asks a database or an SDK. Each real call gives another answer."""

    index: str = "main"
    odd: bool = False

    def _get_relevant_documents(self, query, *, run_manager):
        return [Document(uuid.uuid4().hex, id="7", metadata={"where": {1} if self.odd else (1, b"2")})]


def embeddings(url=URL, **options):
    return OpenAIEmbeddings(base_url=f"{url}/v1", **{"api_key": KEY, "check_embedding_ctx_length": False} | options)


def command(*arguments):
    loop.drain()
    done = forked.command("cache", *arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def traffic():
    return server.expect()


@pytest.mark.parametrize("client", FETCH)
@pytest.mark.parametrize("call_ahead", [False, True])
def test_a_retrievers_read_is_made_once_across_runs(traffic, client, call_ahead, home):
    search = Search(client=client)
    first, _ = run(lambda: search.invoke("a"), **ON, call_ahead=call_ahead)
    second, trace = run(lambda: search.invoke("a"), **ON, call_ahead=call_ahead)

    assert first == second and traffic.labels("read") == ["a"]
    assert summarise(trace).serving.cached_calls == 1 and decided(trace, "cache.hit")
    loop.drain()
    assert not [file for file in home.rglob("*") if file.is_file() and KEY.encode() in file.read_bytes()]


def test_embeddings_are_cached_by_text_model_and_key(traffic):
    async def work():
        others = [embeddings(model="other"), embeddings(api_key="another-key")]
        return [await model.aembed_query(text) for model in [embeddings(), *others] for text in "ab"]

    assert run(work, **ON)[0] == run(work, **ON)[0] and traffic.labels("embed") == list("ababab")


@pytest.mark.parametrize("options", [{}, {"cache_embeddings": "1d"}, ON | {"mode": "observe"}])
def test_it_is_off_unless_asked_for(traffic, options):
    for _ in range(2):
        run(lambda: Search().invoke("a"), **options)
    assert traffic.labels("read") == ["a", "a"]


def test_entries_expire(traffic, monkeypatch):
    run(lambda: Search().invoke("a"), **ON)
    later = time.time() + 300
    monkeypatch.setattr(time, "time", lambda: later)
    run(lambda: Search().invoke("a"), **ON)
    assert traffic.labels("read") == ["a"]
    run(lambda: Search().invoke("a"), cache_retrievals="1m")
    assert traffic.labels("read") == ["a", "a"]


def test_tenants_are_apart_and_the_command_lists_and_clears_them(traffic):
    def ask_as(*tenants):
        before = len(traffic.labels("read"))
        for tenant in tenants:
            with stepwise.scope(tenant=tenant):
                run(lambda: Search().invoke("a"), **ON)
        return len(traffic.labels("read")) - before

    assert ask_as("acme", "\x1b[31mapex", "acme") == 2
    holdings = json.loads(command("--json"))["reads"]["holdings"]
    assert {(each["tenant"], each["entries"]) for each in holdings} == {("acme", 1), ("\x1b[31mapex", 1)}
    assert "\\x1b[31mapex" in command()
    assert "1" in command("clear", "--tenant", "acme") and ask_as("acme", "\x1b[31mapex") == 1
    assert "Cleared" in command("clear") and ask_as("acme", "\x1b[31mapex", "acme") == 2


def print_one_of_each(url):
    def read():
        return [Search(url=url).invoke("a"), embeddings(url).embed_query("b"), Direct().invoke("c")]

    print(run(read, read_only=["Direct"], **ON)[0])


def test_another_process_gets_the_hits(traffic, capsys):
    first = forked.script(f"from {__name__} import print_one_of_each; print_one_of_each({URL!r})")
    print_one_of_each(URL)
    second = capsys.readouterr().out
    assert first == second and traffic.labels("read") + traffic.labels("embed") == ["a", "b"]


def test_a_declared_retriever_is_cached_whole_by_its_fields():
    def ask(retriever):
        return run(lambda: retriever.invoke("a"), read_only=["Direct"], **ON)

    assert ask(Direct())[0] == ask(Direct())[0] != ask(Direct(index="other"))[0]
    (first, _), (second, trace) = ask(Direct(odd=True)), ask(Direct(odd=True))
    assert first != second and "a set" in decided(trace, "cache.declined")[0].reason


def test_a_read_made_again_after_a_write_is_really_made(traffic):
    def work():
        Search().invoke("a")
        requests.post(f"{URL}/notes", data="note", timeout=10)
        return Search().invoke("a")

    assert run(work, **ON)[0][-1].page_content == "note"


def test_a_failure_is_not_kept(traffic):
    class Flaky(BaseRetriever):
        def _get_relevant_documents(self, query, *, run_manager):
            return [Document(os.environ["ONLY_SET_LATER"])]

    with pytest.raises(KeyError):
        run(lambda: Flaky().invoke("a"), read_only=["Flaky"], **ON)
    assert json.loads(command("--json"))["reads"]["holdings"] == []


def test_a_stores_search_is_cached_until_a_run_writes_to_it(traffic, tmp_path):
    from chromadb.config import Settings
    from langchain_chroma import Chroma

    def shelf(name="shelf"):
        quiet = Settings(anonymized_telemetry=False, is_persistent=True, persist_directory=str(tmp_path))
        return Chroma(name, embeddings(), client_settings=quiet)

    def found(store):
        documents, trace = run(lambda: store.similarity_search("query"), cache_retrievals="10m")
        return len(documents), bool(decided(trace, "cache.hit"))

    shelf().add_texts(["one"])
    assert [found(shelf()), found(shelf()), found(shelf("other"))] == [(1, False), (1, True), (0, False)]
    store = shelf()
    run(lambda: store.add_texts(["two"]), cache_retrievals="10m")
    assert found(shelf()) == (2, False)


def test_a_broken_home_costs_the_cache_and_not_the_run(traffic, tmp_path, caplog):
    (tmp_path / "cache").touch()
    for _ in range(2):
        assert run(lambda: Search().invoke("a"), home=tmp_path, **ON)[0]
    assert traffic.labels("read") == ["a", "a"] and caplog.text.count("cannot be used") == 1


def test_a_bad_time_to_live_names_the_setting():
    with pytest.raises(stepwise.StepwiseError, match=r"cache_retrievals.*'6h'"):
        run(list, cache_retrievals="5 parsecs")


def test_the_stored_form_of_answers():
    stored = json.loads((Path(__file__).parent / "samples" / "cache_v1.json").read_text())["answer"]
    answer = [
        [0.5, -1.0],
        (Document("text", metadata={"page": 2}, id="7"), 0.25),
        Reply(200, "OK", ((b"content-type", b"text/plain"),), b"\xff", extra={"http_version": b"HTTP/1.1"}),
    ]
    assert values.encode(answer) == stored and values.decode(stored) == answer
