"""The reader's app, as the manual's examples imagine it. Its names are there for every page."""

from tests.support.steps import State, ask, graph_of, llm

__all__ = ["State", "builder", "graph", "llm", "question"]


def moderate(state):
    return {"a": ask(f"moderate {state['question']}")}


def research(state):
    return {"b": ask(f"research {state['question']}")}


def summarise(state):
    return {"c": ask(f"summarise {state['b']}")}


builder = graph_of("START moderate research summarise END", moderate=moderate, research=research, summarise=summarise)
graph = builder.compile()
question = {"question": "Where is my order?"}
