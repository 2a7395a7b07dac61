"""What mypy makes of a user's code. An ignore that is not needed fails too."""

from typing import TypedDict, assert_type

from langgraph.graph import StateGraph
from langgraph.graph.state import CompiledStateGraph

import stepwise


class State(TypedDict):
    question: str


@stepwise.read_only
def price(symbol: str) -> float:
    return 1.0


@stepwise.harmless
def show(text: str) -> None: ...


assert_type(stepwise.wrap(StateGraph(State).compile(), speculate=True), CompiledStateGraph[State, None, State, State])
assert_type(price("ACME"), float)
show(1)  # type: ignore[arg-type]
stepwise.scope(latency="soon")  # type: ignore[arg-type]
