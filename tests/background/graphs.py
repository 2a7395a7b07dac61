"""The graphs that jobs run here. A worker imports this, so it imports nothing of the tests."""

import asyncio
import operator
import os
import time
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, TypedDict

from langchain_core.documents import Document
from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from langgraph.func import entrypoint, task
from langgraph.graph import START, StateGraph
from langgraph.types import Send, interrupt

KEY = "jobs-0123456789abcdefghij"  # of no known shape
URL = os.environ["JOBS_URL"]
gpt = ChatOpenAI(model="gpt-5-mini", base_url=f"{URL}/v1", api_key=KEY)
embedder = OpenAIEmbeddings(base_url=f"{URL}/v1", api_key=KEY, check_embedding_ctx_length=False)


class State(TypedDict, total=False):
    text: str
    file: str
    out: Annotated[list, operator.add]


def chain(*steps):
    builder = StateGraph(State).add_sequence([(f"step{n}", step) for n, step in enumerate(steps)])
    return builder.add_edge(START, "step0").compile()


def beside(*steps):
    builder = StateGraph(State)
    for n, step in enumerate(steps):
        builder.add_node(f"step{n}", step).add_edge(START, f"step{n}")
    return builder.compile()


def asking(word, model=gpt):
    def ask(state):
        return {"out": [model.invoke(f"{word} {state['text']} after {state['out']}").text]}

    return ask


def note(state, word="noted"):
    with open(state["file"], "a") as file:
        file.write(f"{word} {state['text']}\n")
    return {"out": [word]}


def wait_for_file(state):
    note(state, "began")
    while not os.path.exists(f"{state['file']}.go"):
        time.sleep(0.01)
    return note(state, "ended")


def claude_steps():
    from langchain_anthropic import ChatAnthropic

    claude = ChatAnthropic(model="claude-haiku-4-5", base_url=URL.replace("127.0.0.1", "localhost"), api_key=KEY)
    return chain(*(asking(word, claude) for word in ("draft", "check", "polish")))


async def ask_async(state):
    replies = await asyncio.gather(*(gpt.ainvoke(f"{n} {state['text']}") for n in range(3)), return_exceptions=True)
    return {"out": [str(getattr(reply, "text", reply)) for reply in replies]}


async def ask_async_again(state):
    return {"out": [(await gpt.ainvoke(f"again {state['out']}")).text]}


async def blocks_the_loop(state):
    return {"out": [gpt.invoke(state["text"]).text]}


def two_in_a_row(state):
    try:
        first = gpt.invoke(f"first {state['text']}").text
        return {"out": [first, gpt.invoke(f"second {first}").text]}
    except Exception:
        return {"out": ["swallowed"]}


def swallows_all(state):
    try:
        return {"out": [gpt.invoke(state["text"]).text]}
    except:  # noqa: E722
        return note(state, "swallowed")


def notes_then_asks(state):
    note(state)
    return {"out": [gpt.invoke(state["text"]).text]}


def asks_then_notes(state):
    answer = gpt.invoke(state["text"]).text
    note(state)
    return {"out": [answer]}


def samples(state):
    return {"out": [gpt.invoke(state["text"]).text for _ in range(2)]}


def streams(state):
    return {"out": ["".join(chunk.text for chunk in gpt.stream(state["text"]))]}


def many(state):
    return {"out": [reply.text for reply in gpt.batch([f"{n} {state['text']}" for n in range(12)])]}


def stamped(state):
    stamp = uuid.uuid4().hex
    return {"out": [stamp, gpt.invoke(stamp).text]}


def quotes_a_file(state):
    quoted = Path(state["file"]).read_text()
    return {"out": [quoted, gpt.invoke(quoted).text]}


def key_in_the_body(state):
    return {"out": [gpt.invoke(state["text"], user=KEY).text]}


def flaky(state):
    note(state, "tried")
    if not os.path.exists(f"{state['file']}.go"):
        embedder.embed_query("shows the key")
        raise ConnectionError(f"no luck with {KEY}")
    return {"out": ["fine"]}


def deadly(state):
    if state["text"] == "poison":
        os._exit(1)
    return {"out": [state["text"]]}


@dataclass
class Verdict:
    score: int


def fan_out():
    builder = StateGraph(State).add_node("one", asking("one"))
    builder.add_conditional_edges(START, lambda state: [Send("one", {"text": n, "out": []}) for n in range(12)])
    return builder.compile()


def endless():
    builder = StateGraph(State).add_node("lap", asking("lap")).add_edge(START, "lap").add_edge("lap", "lap")
    return builder.compile().with_config(recursion_limit=3)


def agent():
    from langchain.agents import create_agent

    def weather(city: str) -> str:
        """The weather in a city."""
        return f"sunny in {city}"

    return create_agent(gpt, [weather])


@task
def ask_task(text):
    return gpt.invoke(text).text


@entrypoint()
def functional(state):
    return {"out": [ask_task(ask_task(state["text"]).result()).result()]}


instant = chain(*(lambda state, n=n: {"out": [f"{n} {state['text']}"]} for n in range(3)))
echo = chain(lambda state: {})
one = chain(asking("only"))
three = chain(asking("draft"), asking("check"), asking("polish"))
noted = chain(asking("draft"), note, asking("polish"))
held_up = chain(wait_for_file, asking("draft"), asking("polish"))
concurrent = chain(ask_async, ask_async_again)
blocking = chain(blocks_the_loop)
in_a_row = chain(two_in_a_row)
swallowing = chain(swallows_all)
effect_first = chain(notes_then_asks)
effect_last = chain(asks_then_notes)
sampling = chain(samples, samples)
streaming = chain(streams)
batched = chain(many)
varying = chain(stamped)
changing = chain(quotes_a_file)
leaking = chain(key_in_the_body)
siblings = beside(asking("left"), note, asking("right"))
slow_sibling = beside(asking("left"), wait_for_file)
nested = chain(chain(note, asking("inner")), asking("outer"))
typed = chain(
    lambda state: {"out": [Verdict(3)]},
    lambda state: {"out": [gpt.invoke(state["text"]).text]},
    lambda state: {"out": [state["out"][0].score, Document("found", metadata={"page": 1})]},
)
failing = chain(note, flaky)
gated = chain(note, wait_for_file, lambda state: note(state, "last"))
pausing = chain(lambda state: {"out": [interrupt("sure?")]})
unstorable = chain(lambda state: {"out": [object()]})
poisoned = chain(deadly)
embedding = chain(lambda state: {"out": embedder.embed_query(state["text"])})
