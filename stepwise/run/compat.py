"""Every private name of LangGraph that stepwise uses, and every name that only some supported releases have.

No other module may import or spell a private name, so a new release of LangGraph needs changes only here. The releases
differ by feature and not by number, since `langgraph-prebuilt` and `langchain` are versioned apart from LangGraph.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from langgraph import channels, errors
from langgraph._internal import _constants as constants
from langgraph._internal._config import DEFAULT_RECURSION_LIMIT
from langgraph._internal._constants import (
    CONF,
    CONFIG_KEY_CHECKPOINT_NS,
    CONFIG_KEY_READ,
    CONFIG_KEY_RESUMING,
    CONFIG_KEY_RUNTIME,
    PULL,
    PUSH,
    TASKS,
)
from langgraph._internal._runnable import RunnableCallable
from langgraph.channels import binop
from langgraph.graph._branch import BranchSpec
from langgraph.pregel import _loop as loops
from langgraph.pregel import _runner as runner
from langgraph.pregel._read import DEFAULT_BOUND, PregelNode
from langgraph.pregel._write import ChannelWrite, ChannelWriteEntry, ChannelWriteTupleEntry
from langgraph.store.memory import InMemoryStore

__all__ = [
    "CONF", "CONFIG_KEY_CHECKPOINT_NS", "CONFIG_KEY_READ", "CONFIG_KEY_RESUMING", "CONFIG_KEY_RUNTIME", "DEFAULT_BOUND",
    "DEFAULT_RECURSION_LIMIT", "PULL", "PUSH", "TASKS", "BranchSpec", "ChannelWrite", "ChannelWriteEntry",
    "ChannelWriteTupleEntry", "DeltaChannel", "GraphDrained", "PregelNode", "RunnableCallable", "ToolCallRequest",
    "ToolRuntime", "constants", "get_overwrite", "loops", "msg_content_output", "runner",
]  # fmt: skip


try:
    tool_node: Any = importlib.import_module("langgraph.prebuilt.tool_node")
except (
    ImportError
):  # LangGraph 1.0 lets pip choose a `langgraph-prebuilt` that it cannot import. Other graphs still run
    tool_node = None


def _class_or_placeholder(module: Any, name: str) -> type:
    """A class of later releases. In earlier ones it is a class of which nothing is an instance."""
    return getattr(module, name, None) or type(name, (Exception,), {})


if TYPE_CHECKING:
    from langgraph.channels import DeltaChannel
    from langgraph.channels.binop import _get_overwrite as get_overwrite
    from langgraph.errors import GraphDrained
    from langgraph.prebuilt.tool_node import ToolCallRequest, ToolRuntime, msg_content_output
else:
    DeltaChannel = _class_or_placeholder(channels, "DeltaChannel")  # since 1.2
    GraphDrained = _class_or_placeholder(errors, "GraphDrained")  # since 1.2
    ToolCallRequest = _class_or_placeholder(tool_node, "ToolCallRequest")  # since 1.0.2
    ToolRuntime = _class_or_placeholder(tool_node, "ToolRuntime")  # since 1.0.2
    get_overwrite = getattr(binop, "_get_overwrite", lambda value: (False, None))  # since 1.0.2
    msg_content_output = getattr(tool_node, "msg_content_output", None)

# The qualified names under which the scout has rules.
ADD_MESSAGES = (
    "langgraph.graph.message.add_messages",
    "langgraph.graph.message._add_messages_wrapper.<locals>._add_messages",
)
AGENT_MODULE = "langchain.agents.factory"
AGENT_FACTORIES = (f"{AGENT_MODULE}.create_agent", "langgraph.prebuilt.chat_agent_executor.create_react_agent")
CALL_TASK = "langgraph.func._TaskFunction.__call__"
DEFAULT_LIMIT_CLASS = "langgraph._internal._config._DefaultRecursionLimit"
PREGEL = "langgraph.pregel.main.Pregel"
RUNNABLE_CALLABLE = "langgraph._internal._runnable.RunnableCallable"
VALIDATE_CHAT_HISTORY = "langgraph.prebuilt.chat_agent_executor._validate_chat_history"
RUN_TOOL_NODE = "langgraph.prebuilt.tool_node.ToolNode._func"
ARUN_TOOL_NODE = "langgraph.prebuilt.tool_node.ToolNode._afunc"
# By the function of a prebuilt agent's model step, its factory's variables that are empty in a stock loop.
MODEL_STEPS = {
    "langchain.agents.factory.create_agent.<locals>.model_node": (
        "wrap_model_call_handler", "awrap_model_call_handler", "initial_response_format"
    ),
    "langgraph.prebuilt.chat_agent_executor.create_react_agent.<locals>.call_model": ("is_dynamic_model",),
}  # fmt: skip

# Whether `tool_node_options` can describe this `ToolNode`. Before langgraph-prebuilt 1.0.5 it had another design.
TOOL_NODE_IS_KNOWN = hasattr(tool_node, "_InjectedArgs")


class ToolNodeOptions(NamedTuple):
    """What a `ToolNode` was built with."""

    messages_key: str
    handle_tool_errors: Any
    wrap_tool_call: Callable[..., Any] | None
    awrap_tool_call: Callable[..., Any] | None
    injected_args: dict[str, Any]  # by tool, the arguments that get the `state`, the `store` and the `runtime`


def tool_node_options(node: Any) -> ToolNodeOptions:
    return ToolNodeOptions._make(getattr(node, f"_{name}") for name in ToolNodeOptions._fields)


def has_injected_args(injected: Any) -> bool:
    """Whether `ToolNode` adds to, or removes from, the arguments that a model gives this tool."""
    return bool(injected.state or injected.store or injected.runtime or getattr(injected, "all_injected_keys", ()))


def has_error_handler(node: Any) -> bool:
    return bool(getattr(node, "error_handler_node", None))  # since 1.2


def items_in_memory(store: Any) -> dict[tuple[str, ...], dict[str, Any]] | None:
    """An `InMemoryStore`'s items by namespace and key, or None for any other store. Its `get` would add a namespace."""
    return getattr(store, "_data", None) if type(store) is InMemoryStore else None


# By class name, the callback handlers that feed a caller's stream of tokens, and the attribute that each sends through.
STREAM_OUTLETS = {
    "StreamMessagesHandler": "stream",
    "StreamMessagesHandlerV2": "stream",
    "_AstreamEventsCallbackHandler": "_send",
}
TOOL_CALL_WITH_CONTEXT = "tool_call_with_context"  # the `__type` of a `Send` that carries one tool call
