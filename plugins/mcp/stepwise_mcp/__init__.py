"""MCP tools, through langchain-mcp-adapters."""

from __future__ import annotations

import logging
from collections.abc import Collection
from typing import TYPE_CHECKING

import stepwise

if TYPE_CHECKING:
    from langchain_core.tools import BaseTool
    from langchain_mcp_adapters.client import MultiServerMCPClient

    from stepwise.extend import Fact

__all__ = ["get_tools"]


def stepwise_knowledge() -> dict[str, Fact]:
    return {"langchain_mcp_adapters.tools.convert_mcp_tool_to_langchain_tool.<locals>.call_tool": "effect"}


async def get_tools(
    client: MultiServerMCPClient, *, trust: Collection[str] = (), keep_open: Collection[str] = (), idle_s: float = 300
) -> list[BaseTool]:
    """What `client.get_tools()` gives.

    The servers in `trust` are believed when they say that a tool only reads. Those in `keep_open` serve all calls
    from one session, which closes after `idle_s` without a call, or with its event loop.
    """
    from stepwise_mcp.connections import chooses_credentials, has_hooks
    from stepwise_mcp.tools import load

    for option, names in (("trust", trust), ("keep_open", keep_open)):
        if isinstance(names, str | bool):
            raise stepwise.StepwiseError(f"{option} takes a list of server names, such as {list(client.connections)}.")
        if unknown := [name for name in names if name not in client.connections]:
            known = ", ".join(client.connections) or "none"
            raise stepwise.StepwiseError(f"{option} names {unknown[0]!r}, but the client's servers are: {known}.")
    if not idle_s > 0:
        raise stepwise.StepwiseError(f"idle_s={idle_s!r} is not a positive number of seconds.")
    log, hooked = logging.getLogger("stepwise"), client.tool_interceptors or any(vars(client.callbacks).values())
    if doubted := [name for name in trust if hooked or has_hooks(client.connections[name])]:
        log.warning(
            "stepwise: Calls to %s run interceptors or callbacks, or an auth or httpx_client_factory of yours. Those "
            "must not run early, so the tools stay side effects. If they may, name the tools in "
            "wrap(graph, read_only=[...]).",
            ", ".join(doubted),
        )
    if unkept := [name for name in keep_open if chooses_credentials(client.connections[name])]:
        log.warning(
            "stepwise: Each call to %s gets a session of its own, since your auth or httpx_client_factory may choose "
            "credentials by caller. To keep one open, give fixed credentials in the connection's headers.",
            ", ".join(unkept),
        )
    return await load(client, set(trust) - set(doubted), keep_open, idle_s)
