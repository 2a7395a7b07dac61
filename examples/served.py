"""The graphs that `langgraph.json` names. In this folder: langgraph dev"""

from agent import builder

import stepwise

graph = stepwise.wrap(builder.compile())


def make_graph():
    """The server calls a factory for each run. That works too, but what stepwise learns of the graph is lost."""
    return stepwise.wrap(builder.compile())
