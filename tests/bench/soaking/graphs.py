"""The graphs of a soak. Between them they use early calls, guesses, merging, caches, routes, pools and slots."""

import asyncio
import operator
from typing import Annotated, Any, NamedTuple

import requests
from langchain.agents import create_agent
from langchain_core.documents import Document
from langchain_core.retrievers import BaseRetriever
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import END, START, StateGraph
from langgraph.types import Send, interrupt
from pydantic import BaseModel
from typing_extensions import TypedDict

HANDBOOK = "Answer from the handbook. " + "Orders over five days late are replaced or refunded. " * 60


class State(TypedDict, total=False):
    question: str
    notes: Annotated[list, operator.add]
    fine: bool


class Verdict(BaseModel):
    fine: bool


class Refused(Exception):
    """A step's own error, which a plain run ends with too."""


class Library(BaseRetriever):
    url: str

    def _get_relevant_documents(self, query, *, run_manager):
        return [Document(hit) for hit in requests.get(self.url, params={"q": query}, timeout=30).json()["hits"]]


class Workload(NamedTuple):
    graph: Any
    needs: set  # with all of these servers up, a run must not fail
    latency: str = "interactive"
    async_only: bool = False


def row(*steps, **options):
    named = [(f"step{number}", step) for number, step in enumerate(steps)]
    return StateGraph(State).add_sequence(named).add_edge(START, "step0").compile(**options)


def settings_for(urls):
    endpoints = {
        "origin": {"kind": "openai", "url": f"{urls['origin']}/v1", "api_key_env": "SOAK_KEY"},
        "near": {"kind": "openai", "url": f"{urls['near']}/v1", "api_key_env": "SOAK_KEY"},
        "far": {"kind": "anthropic", "url": urls["far"], "api_key_env": "SOAK_KEY"},
        "bulk": {"kind": "openai", "url": f"{urls['bulk']}/v1", "api_key_env": "SOAK_KEY", "batch": True},
    }
    if "llama" in urls:
        endpoints["llama"] = {"kind": "llama.cpp", "url": f"{urls['llama']}/v1", "local": True}
    return {
        "endpoints": endpoints,
        "routes": [
            {"models": ["routed"], "interactive": ["near", "far"], "background": ["bulk"]},
            {"models": ["distant"], "interactive": ["far"]},
        ],
        "pools": {
            "near_real_time": {"window": "100ms"},
            "background": {"window": "300ms", "poll": "200ms", "batch_needs": "1s"},
        },
        "speculate": True,
        "cache_embeddings": "1h",
        "cache_max_mb": 2,
        "store_content": True,
        "store_max_mb": 5,
        "strict": True,
    }


def workloads(urls):
    client = {"base_url": f"{urls['origin']}/v1", "api_key": "the-key", "max_retries": 0, "timeout": 600}
    names = "direct", "routed", "distant"
    direct, routed, distant = (ChatOpenAI(model=name, stream_usage=True, **client) for name in names)
    # llama-server may close a connection just as it is reused, so this client keeps the SDK's retries.
    nearby = {"base_url": f"{urls.get('llama')}/v1", "max_retries": 2}
    local = ChatOpenAI(model="local", max_tokens=1, stream_usage=True, **client | nearby)
    embedder = OpenAIEmbeddings(check_embedding_ctx_length=False, **client)
    library, judge = Library(url=f"{urls['origin']}/search"), direct.with_structured_output(Verdict)

    def say(model, task):
        return lambda state: {"notes": [model.invoke(f"{task} {state['question']}").text]}

    def conclude(model):
        return lambda state: {"notes": [model.invoke(f"conclude {state['notes']}").text]}

    def look(state):
        return {"notes": [hit.page_content for hit in library.invoke(state["question"])]}

    def embed(state):
        return {"notes": [embedder.embed_query(state["question"])]}

    def refuse(state):
        raise Refused(direct.invoke(f"object to {state['question']}").text)

    def pause(state):
        return {"notes": [interrupt("Go on?")]}

    def consult(state):
        """A real model's words vary with what else is in its batch, so only the end of its answer is kept."""
        prompts = [[("system", HANDBOOK), ("user", f"{task} {state['question']}")] for task in ("ask", "check")]
        return {"notes": [answer.usage_metadata["output_tokens"] for answer in local.batch(prompts)]}

    async def debate(state):
        answers = await asyncio.gather(*(routed.ainvoke(f"{side} {state['question']}") for side in ("for", "against")))
        return {"notes": [answer.text for answer in answers]}

    async def recall(state):
        return {"notes": [(await routed.ainvoke(f"recall {state['question']}")).text]}

    @tool
    def search(query: str) -> str:
        """Search the library."""
        return library.invoke(query)[0].page_content

    agent = create_agent(direct, [search])

    def delegate(state):
        return {"notes": [agent.invoke({"messages": [("user", state["question"])]})["messages"][-1].text]}

    branching = StateGraph(State).add_node("answer", say(direct, "answer")).add_node("each", say(direct, "expand"))
    branching.add_node("judge", lambda state: {"fine": judge.invoke(state["question"]).fine}).add_edge(START, "judge")
    branching.add_conditional_edges("judge", lambda state: "answer" if state["fine"] else END)
    branching.add_conditional_edges(
        "answer", lambda state: [Send("each", {"question": f"{part} {state['question']}"}) for part in "ab"]
    )

    three = [say(routed, "sum up"), say(routed, "classify"), conclude(routed)]
    found = {
        "research": Workload(row(look, say(direct, "draft"), look, embed, conclude(direct)), {"origin"}),
        "branching": Workload(branching.compile(), {"origin"}),
        "agent": Workload(row(say(direct, "greet"), delegate), {"origin"}),
        "paused": Workload(row(look, pause, conclude(direct), checkpointer=InMemorySaver()), {"origin"}),
        "failing": Workload(row(say(direct, "draft"), refuse, say(direct, "never")), {"origin"}),
        "routed": Workload(row(*three), {"near", "far"}),
        "translated": Workload(row(say(distant, "translate")), {"far"}),
        "routed async": Workload(row(debate, recall), {"near", "far"}, async_only=True),
        "gathered": Workload(row(embed, *three), {"origin", "near", "far"}, "near_real_time"),
        "batched": Workload(row(*three), {"bulk"}, "background"),
    }
    return found | ({"llama": Workload(row(consult), {"llama"})} if "llama" in urls else {})
