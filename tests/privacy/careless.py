"""An app that is careless with its keys. Each is named after the place where it is planted.

But for one, none has a provider's shape, so that only its place or its variable can tell stepwise that it is a key.
"""

import os
import urllib.request
from contextlib import suppress
from typing import TypedDict

import httpx
import openai
import requests
from langchain_anthropic import ChatAnthropic
from langchain_core.documents import Document
from langchain_core.retrievers import BaseRetriever
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from langgraph.graph import END, START, StateGraph

URL = os.environ["STAND_IN"]
HANDBOOK = "Late orders are replaced or refunded. " * 150  # long enough for prefix reuse to keep its outline
CONFIG = {
    "configurable": {"thread_id": "PLANTED0thread", "api_key": "PLANTED0configurable"},
    "metadata": {"token": "PLANTED0metadata"},
    "tags": ["PLANTED0tag"],
}

llm = ChatOpenAI(
    model="direct",
    base_url=f"{URL}/v1",
    api_key="PLANTED0api_key",
    default_headers={"x-gateway": "PLANTED0default_header"},
    default_query={"api-key": "PLANTED0default_query"},
    extra_body={"user_token": "PLANTED0extra_body"},
    max_retries=0,
)
routed = ChatOpenAI(model="routed", base_url=f"{URL}/v1", api_key="PLANTED0routed_key", max_retries=0)
claude = ChatAnthropic(model="claude-test", base_url=URL, api_key="PLANTED0anthropic_key", max_tokens=9)
sdk = openai.OpenAI(base_url=URL.replace("//", "//user:PLANTED0base_url@") + "/v1", api_key="PLANTED0sdk_key")
embedder = OpenAIEmbeddings(base_url=f"{URL}/v1", api_key="PLANTED0embedding_key", check_embedding_ctx_length=False)


class State(TypedDict, total=False):
    question: str
    password: str
    answer: str


class Library(BaseRetriever):
    token: str = "PLANTED0retriever_field"

    def _get_relevant_documents(self, query, *, run_manager):
        reply = requests.get(f"{URL}/search", {"q": query, "key": self.token}, cookies={"id": "PLANTED0cookie"})
        return [Document(hit) for hit in reply.json()]


@tool
def look_up(query: str, api_key: str) -> str:
    """Look something up."""
    return query


def models(state):
    answer = llm.invoke([("system", f"Use {os.environ['SERVICE_TOKEN']}. {HANDBOOK}"), ("user", state["question"])])
    claude.invoke([("system", f"Use {os.environ['SERVICE_TOKEN']}. {HANDBOOK}"), ("user", state["question"])])
    llm.invoke("again", extra_headers={"x-trace": "PLANTED0extra_header"})
    routed.invoke(state["question"], extra_headers={"x-team": "PLANTED0routed_header"})
    routed.invoke(f"Use {os.environ['SERVICE_TOKEN']}")
    sdk.chat.completions.create(model="direct", messages=[{"role": "user", "content": "hello"}])
    embedder.embed_query(state["question"])
    return {"answer": answer.text}


def reads(state):
    texts = [
        requests.get(URL.replace("//", "//user:PLANTED0userinfo@") + "/search?q=a&api_key=PLANTED0query").text,
        httpx.get(f"{URL}/search?q=b", headers={"authorization": "Bearer PLANTED0bearer"}).text,
        urllib.request.urlopen(f"{URL}/bot{os.environ['SERVICE_TOKEN']}/search?q=c").read().decode(),
        requests.get(f"{URL}/services/T01/PLANTED0webhook_path/search?q=f").text,
        look_up.invoke({"query": "d", "api_key": "PLANTED0tool_argument"}),
        Library().invoke("e")[0].page_content,
    ]
    return {"answer": state["answer"] + "".join(texts)}


def stumble(state):
    with suppress(openai.APIError):
        llm.invoke("broken")
    with suppress(requests.HTTPError):
        requests.get(f"{URL}/search?q=broken&token=PLANTED0error_url").raise_for_status()
    print(file=open(os.devnull, "w"), end="PLANTED0source")  # noqa: SIM115  # an obstacle, which a report points to


def fail(state):
    llm.invoke("last")
    raise PermissionError(f"{state.get('password')}, {os.environ['SERVICE_TOKEN']} or sk-PLANTED0shaped_like_a_key")


builder = StateGraph(State).add_sequence([models, reads, stumble]).add_node(fail).add_edge(START, "models")
builder.add_conditional_edges(
    "stumble", lambda state: "fail" if state["answer"] and "fail" in state["question"] else END
)
graph = builder.compile()
