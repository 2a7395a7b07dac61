"""Runs a graph plain and wrapped under one real tracer, and prints what the tracer reported of each run.

python traced.py TRACER. Tracers patch the process, so each needs one of its own.
"""

import asyncio
import json
import os
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import TypedDict

import openai
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.graph import START, StateGraph
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import stepwise
from stepwise.trace import store

TOKENS = ("gen_ai.usage.input_tokens", "llm.token_count.prompt", "langfuse.observation.usage_details")
exported, posted = InMemorySpanExporter(), []
config = {}


class Backend(BaseHTTPRequestHandler):
    """Stands in for LangSmith's and Langfuse's servers."""

    def do_GET(self):
        limits = {"size_limit": 100, "size_limit_bytes": None, "scale_up_nthreads_limit": 1}
        limits |= {"scale_up_qsize_trigger": 1000, "scale_down_nempty_trigger": 4, "use_multipart_endpoint": False}
        self.send_response_only(200)
        self.end_headers()
        self.wfile.write(json.dumps({"batch_ingest_config": limits}).encode())

    def do_POST(self):
        posted.extend(json.loads(self.rfile.read(int(self.headers["content-length"]))).get("post", ()))
        self.do_GET()


def provide():
    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exported))
    trace.set_tracer_provider(provider)


def langsmith(url):
    """Each of these returns an SDK client that it traces, a decorator for helpers, and its flush."""
    os.environ.update(LANGSMITH_TRACING="true", LANGSMITH_ENDPOINT=url, LANGSMITH_API_KEY="test-key")
    from langchain_core.tracers.langchain import wait_for_all_tracers
    from langsmith import traceable
    from langsmith.wrappers import wrap_openai

    return wrap_openai(openai.OpenAI()), traceable, wait_for_all_tracers


def langsmith_otel(url):
    provide()
    os.environ["LANGSMITH_TRACING_MODE"] = "otel"
    return langsmith(url)


def langfuse(url):
    from langfuse import Langfuse, observe
    from langfuse.langchain import CallbackHandler

    client = Langfuse(public_key="pk-test", secret_key="sk-test", base_url=url, span_exporter=exported)
    config["callbacks"] = [CallbackHandler()]
    return openai.OpenAI(), observe(), client.flush


def openinference(url):
    from openinference.instrumentation.langchain import LangChainInstrumentor

    provide()
    LangChainInstrumentor().instrument()
    return openai.OpenAI(), lambda helper: helper, lambda: None


def openinference_sdk(url):
    from openinference.instrumentation.openai import OpenAIInstrumentor

    provide()
    OpenAIInstrumentor().instrument()
    return openai.OpenAI(), lambda helper: helper, lambda: None


backend = ThreadingHTTPServer(("127.0.0.1", 0), Backend)
threading.Thread(target=backend.serve_forever, daemon=True).start()
sdk, observed, flush = globals()[sys.argv[1]](f"http://127.0.0.1:{backend.server_port}")
llm = ChatOpenAI(model="stand-in", stream_usage=True)


class State(TypedDict, total=False):
    run: str
    answer: str


@tool
def shout(text: str) -> str:
    """The text in capitals."""
    return text.upper()


@observed
def helper(prompt):
    return llm.invoke(prompt).text


def one(state):
    return {"answer": llm.invoke(f"{state['run']}-one").text}


def two(state):
    return {"answer": llm.invoke(f"{state['run']}-two {shout.invoke('why')}").text}


def three(state):
    return {"answer": helper(f"{state['run']}-three")}


def four(state):
    messages = [{"role": "user", "content": f"{state['run']}-four"}]
    return {"answer": sdk.chat.completions.create(model="stand-in", messages=messages).choices[0].message.content}


async def stream(graph, run):
    async for _ in graph.astream({"run": run}, config, stream_mode="messages"):
        pass


def reported():
    """Each span as its name, its parent's name, and whether it counts tokens."""
    store.flush()
    flush()
    rows = [(run["id"], run["name"], run.get("parent_run_id"), run["run_type"] == "llm") for run in posted]
    for span in exported.get_finished_spans():
        counts = any(key in span.attributes for key in TOKENS)
        rows.append((span.context.span_id, span.name, span.parent and span.parent.span_id, counts))
    posted.clear()
    exported.clear()
    names = {id: name for id, name, *_ in rows}
    return sorted((name, names.get(parent, "missing" if parent else ""), counts) for _, name, parent, counts in rows)


plain = StateGraph(State).add_sequence([one, two, three, four]).add_edge(START, "one").compile()
report = {}
for side, graph in {"plain": plain, "wrapped": stepwise.wrap(plain, scout_budget_ms=10_000)}.items():
    graph.invoke({"run": f"{side}-invoke"}, config)
    asyncio.run(stream(graph, f"{side}-stream"))
    report[side] = reported()
print(json.dumps(report))
