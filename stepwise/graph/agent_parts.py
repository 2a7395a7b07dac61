"""What each tool and middleware hook of an agent does, as the scout sees it when it evaluates that part alone.

A prediction of an agent ends at its first model call, whose answer chooses the tools. So `explain` also evaluates each
tool on unknown arguments, and each hook on an example conversation.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

from langchain_core.messages import AIMessage, HumanMessage

from stepwise.graph.agent_wrappers import evaluate_wrapper, wrappers_of
from stepwise.libraries.messages import pending_message
from stepwise.libraries.runnables import Mode
from stepwise.lookahead.dependencies import decision_of
from stepwise.lookahead.simulate import supersteps
from stepwise.lookahead.simulate.evaluator import RunEvaluator
from stepwise.lookahead.simulate.prediction import Prediction
from stepwise.lookahead.simulate.primitives import walk_from_start
from stepwise.lookahead.simulate.walk import SimulatedTask
from stepwise.run.compat import TOOL_CALL_WITH_CONTEXT
from stepwise.scout.values import MISSING, Unknown
from stepwise.trace.decisions import offers
from stepwise.trace.decisions.causes import UNREAD, without_knock_ons
from stepwise.trace.model import Decision

Does = Literal["computes", "reads", "asks a model", "has an effect", "pauses", "not understood"]
Evaluate = Callable[[Callable[[RunEvaluator], Any]], Prediction]
_EFFECTS = ("effect", "stateful-request", "sleep")
_ANSWER = frozenset({(((), "the model", 0, None), (), 0)})  # as needs, the call whose answer a part is given


class AgentPart(NamedTuple):
    """A tool or a hook. `cause` is the first line that keeps it, or the calls after it, from going early."""

    kind: Literal["tool", "hook"]
    name: str
    does: Does
    cause: Decision | None


def agent_parts(graph: Any, given: Any, mode: Mode, evaluate: Evaluate) -> list[AgentPart]:
    """The parts of a graph that is built as `create_agent` builds one. Any other graph has none."""
    tools = {name: getattr(node.bound, "tools_by_name", None) for name, node in graph.nodes.items()}
    hooks = [
        name
        for name in graph.nodes
        if name.endswith((".before_agent", ".before_model", ".after_model", ".after_agent"))
    ]
    wrappers = wrappers_of(graph, is_async=mode.is_async)
    if "messages" not in graph.channels or not (hooks or wrappers or any(tools.values())):
        return []

    def alone(step: str, tool: str | None) -> Prediction:
        def run(r: RunEvaluator) -> None:
            walk = walk_from_start(r, graph, given, mode, {}, ())
            answered = tool or ".after_" in step
            messages = [HumanMessage("an example", id="1"), *[pending_message(AIMessage, _ANSWER)] * bool(answered)]
            walk.values |= (given if isinstance(given, dict) else {}) | {"messages": messages}
            call = {"name": tool, "args": Unknown(dict, _ANSWER), "id": "1", "type": "tool_call"}
            sent = {"__type": TOOL_CALL_WITH_CONTEXT, "tool_call": call, "state": walk.values}
            walk.tasks = [SimulatedTask(step, sent, 0) if tool else SimulatedTask(step, MISSING)]
            supersteps.analyse_running(walk)

        return evaluate(run)

    parts = [_part("tool", tool, alone(step, tool)) for step, names in tools.items() for tool in names or ()]
    parts += [_part("hook", hook, alone(hook, None)) for hook in hooks]
    return parts + [
        _part("hook", name, evaluate(partial(evaluate_wrapper, graph, name, method, given, _ANSWER)))
        for name, method in wrappers.items()
    ]


def _part(kind: Literal["tool", "hook"], name: str, found: Prediction) -> AgentPart:
    vetted = offers.vetted(map(decision_of, found.obstacles), offers.steps_ruled_out(found.obstacles))
    decisions = without_knock_ons(vetted)
    graver: list[tuple[Does, tuple[str, ...]]] = [
        ("pauses", ("interrupt",)),
        ("has an effect", _EFFECTS),
        ("not understood", (*UNREAD, "budget", "raises")),
    ]
    for does, codes in graver:
        if cause := next((each for each in decisions if each.code in codes), None):
            return AgentPart(kind, name, does, cause)
    kinds = {call.request.kind for call in found.calls}
    return AgentPart(kind, name, "asks a model" if "model" in kinds else "reads" if kinds else "computes", None)
