"""Finds an agent's `wrap_model_call` and `wrap_tool_call` middleware, and has the scout evaluate each alone.

They are no steps of the graph: `create_agent` composes them into closures around its model and its tools. Each is given
an example request, and a handler that does nothing but return a pending answer. So what is found is the wrapper's own.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

from langchain_core.messages import AIMessage, HumanMessage, ToolMessage

from stepwise.libraries.messages import pending_message
from stepwise.lookahead.simulate.evaluator import RunEvaluator
from stepwise.lookahead.simulate.primitives import runtime_of
from stepwise.run.compat import (
    AGENT_MODULE,
    MODEL_STEPS,
    TOOL_NODE_IS_KNOWN,
    ToolCallRequest,
    ToolRuntime,
    tool_node_options,
)
from stepwise.scout import attributes, calling, objects
from stepwise.scout.values import Awaitable, Builtin, Needs, Unknown

HOOKS = ("wrap_model_call", "wrap_tool_call")


def wrappers_of(graph: Any, *, is_async: bool) -> dict[str, MethodType]:
    """By a name such as `retry.wrap_model_call`, the method that this kind of run uses, or else its twin."""
    found: dict[str, MethodType] = {}
    for node in graph.nodes.values():
        if TOOL_NODE_IS_KNOWN and hasattr(node.bound, "tools_by_name"):
            options = tool_node_options(node.bound)
            chains = [options.wrap_tool_call, options.awrap_tool_call]
        else:
            steps = (getattr(node.bound, name, None) for name in ("func", "afunc"))
            variables = {name: value for step in steps for name, value in _variables(step).items()}
            chains = [variables.get(name) for names in MODEL_STEPS.values() for name in names]
        for hook, method in (each for chain in chains for each in _hooks_in(chain, set())):
            name = f"{method.__self__.name}.{hook}"  # type: ignore[attr-defined]
            if _is_own(method) and (name not in found or inspect.iscoroutinefunction(method) == is_async):
                found[name] = method
    return found


def _variables(function: Any) -> dict[str, Any]:
    """The closure of one of `create_agent`'s own functions. Any other has none."""
    if not _is_langchains(function):
        return {}
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells if cell != CellType()}  # an empty one has no contents


def _is_langchains(function: Any) -> bool:
    return type(function) is FunctionType and function.__globals__.get("__name__") == AGENT_MODULE


def _hooks_in(chain: Any, seen: set[int]) -> Iterator[tuple[str, MethodType]]:
    """The middleware's methods in a composed handler. Each is under a tracing decorator."""
    method = chain if type(chain) is MethodType else getattr(chain, "__wrapped__", None)
    if type(method) is MethodType:
        twins = ((hook, getattr(method.__self__, prefix + hook, None)) for hook in HOOKS for prefix in ("", "a"))
        yield from ((hook, method) for hook, twin in twins if twin == method)
    elif id(chain) not in seen:
        seen.add(id(chain))
        for _, inner in sorted(_variables(chain).items(), reverse=True):  # `outer`, then `inner`
            yield from _hooks_in(inner, seen)


def _is_own(method: MethodType) -> bool:
    """The base class has each hook too, which only raises."""
    return not method.__qualname__.startswith("AgentMiddleware.")


def evaluate_wrapper(graph: Any, name: str, method: MethodType, given: Any, answer: Needs, r: RunEvaluator) -> None:
    state = r.adopt((given if isinstance(given, dict) else {}) | {"messages": [HumanMessage("an example", id="1")]})
    around = _around_the_model if name.endswith(HOOKS[0]) else _around_a_tool
    request, reply = around(r, graph, state, answer)
    is_async = inspect.iscoroutinefunction(method)

    def handler(r: RunEvaluator, request: Any) -> Any:
        return Awaitable(reply) if is_async else reply()

    try:
        with r.location.using(step=name):
            result = calling.call(r, method, [request, Builtin(handler)], {})
            if is_async:
                calling.awaited(r, result)
    finally:
        r.results.obstacles += r.found.obstacles


def _around_the_model(r: RunEvaluator, graph: Any, state: Any, answer: Needs) -> tuple[Any, Any]:
    from langchain.agents.middleware import ModelRequest, ModelResponse

    built = _variables(graph.nodes["model"].bound.func)
    request = objects.made(
        r,
        ModelRequest,
        model=built.get("model", Unknown()),
        tools=built.get("default_tools", Unknown(list)),
        system_message=built.get("system_message"),
        response_format=built.get("initial_response_format"),
        tool_choice=None,
        model_settings=r.heap.new({}),
        messages=state["messages"],
        state=state,
        runtime=runtime_of(r),
    )

    def reply() -> Any:
        result = r.heap.new([_pending(r, AIMessage, answer)])
        return objects.made(r, ModelResponse, result=result, structured_response=None)

    return request, reply


def _around_a_tool(r: RunEvaluator, graph: Any, state: Any, answer: Needs) -> tuple[Any, Any]:
    call = r.heap.new({"name": Unknown(str, answer), "args": Unknown(dict, answer), "id": "1", "type": "tool_call"})
    shared = {field: attributes.get(r, runtime_of(r), field) for field in ("context", "store", "stream_writer")}
    runtime = objects.made(r, ToolRuntime, state=state, tool_call_id="1", config=r.context.config, **shared)
    tools = [tool for node in graph.nodes.values() for tool in getattr(node.bound, "tools_by_name", {}).values()]
    tool = r.heap.join(tools, answer) if tools else None
    request = objects.made(r, ToolCallRequest, tool_call=call, tool=tool, state=state, runtime=runtime)
    return request, partial(_pending, r, ToolMessage, answer)


def _pending(r: RunEvaluator, cls: type, answer: Needs) -> Any:
    message = pending_message(cls, answer)
    r.heap.new(message.fields)  # it is the wrapper's own to change
    return message
