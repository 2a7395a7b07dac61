"""Pydantic AI. Every way of running an agent goes through `iter`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from pydantic_ai import Agent
from pydantic_ai._function_schema import FunctionSchema
from pydantic_ai.toolsets.combined import CombinedToolset, _CombinedToolsetTool
from pydantic_ai.toolsets.function import FunctionToolsetTool

from stepwise.extend import Call, tap
from stepwise_anywhere import MARK
from stepwise_anywhere.hooks import fields, hooks_in
from stepwise_anywhere.tools import tool_call

_DATA = {"user_prompt", "message_history", "deps", "deferred_tool_results", "usage"}


def install() -> None:
    # The tools come first: without their taps a run would not see their effects.
    tap(FunctionSchema, "call", _function_tool)
    tap(CombinedToolset, "call_tool", _other_tool)
    original: Any = Agent.iter

    @asynccontextmanager
    async def run(self: Any, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        given = {name: value for name, value in kwargs.items() if name not in _DATA}
        hooks = hooks_in([self, given], "pydantic_ai", _parts)
        async with vars(self)[MARK].begin(hooks), original(self, *args, **kwargs) as agent_run:
            yield agent_run

    @functools.wraps(original)
    def iterate(self: Any, *args: Any, **kwargs: Any) -> Any:
        if MARK not in vars(self):
            return original(self, *args, **kwargs)
        if kwargs.get("infer_name", True):  # from the caller's variables, which `run` would hide
            self._infer_name(inspect.currentframe())
        return run(self, *args, **kwargs | {"infer_name": False})

    Agent.iter = iterate


def _function_tool(arguments: dict[str, Any]) -> Call | None:
    schema, context = arguments["self"], arguments["ctx"]
    name = context.tool_name or getattr(schema.function, "__name__", "tool")
    return tool_call(name, schema.function, arguments["args_dict"], context if schema.takes_ctx else None, "deps")


def _other_tool(arguments: dict[str, Any]) -> Call | None:
    """An MCP server's, say. A function is tapped further in, beneath any approval."""
    tool = arguments["tool"]
    if isinstance(tool.source_tool, FunctionToolsetTool | _CombinedToolsetTool) or tool.tool_def.kind == "output":
        return None
    return Call(kind="tool", name=arguments["name"], effect="unknown")


def _parts(value: Any) -> list[object]:
    if type(value).__name__ == "Tool":
        return fields(value, but=["function", "function_schema"])
    return fields(value)
