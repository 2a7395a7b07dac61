"""What this process has learnt of each agent. It is kept in memory only, and nothing is shared between two keys."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, cast

from stepwise.libraries.chat_models import ChatCall
from stepwise.libraries.user_code import declared_of
from stepwise.lookahead.turns.guesser import Guesser
from stepwise.run.state import ActualCall, Invocation
from stepwise.runtime import forks

MAX_AGENTS = 1024
MAX_ROWS = 200_000  # of all their tables, at about 200 bytes each


@dataclass(eq=False)
class Agent:
    """One step that offers a model one set of tools, for one tenant and credential.

    Runs change the debts as they end, with no lock: a lost update costs one guess more or less.
    """

    guesser: Guesser = field(default_factory=Guesser)
    writers: set[str] = field(default_factory=set)  # tools in which the scout has found a write and nothing else
    copied: set[str] = field(default_factory=set)  # tools that middleware copies for each call, so no early read fits
    read_debt: float = 0.0  # wasted reads that needed ones have not yet made up for
    request_debt: float = 0.0  # likewise, for model requests


class _Agents:
    """`_lock` guards `_known`, in which the agent that was used last comes last."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._known: dict[Hashable, Agent] = {}

    def get(self, key: Hashable) -> Agent:
        with self._lock:
            agent = self._known[key] = self._known.pop(key) if key in self._known else Agent()
            if len(self._known) > MAX_AGENTS:
                del self._known[next(iter(self._known))]
            return agent

    def trim(self) -> None:
        """Forget the agents that were used longest ago, while the tables are too large."""
        with self._lock:
            rows = sum(agent.guesser.rows for agent in self._known.values())
            while rows > MAX_ROWS:
                rows -= self._known.pop(next(iter(self._known))).guesser.rows


AGENTS = _Agents()
forks.in_child(AGENTS.reset)


def key_of_agent(call: ActualCall) -> Hashable | None:
    """None unless the call offers tools to a model, and it is known as whom it is sent."""
    request, step = call.request, call.step
    if not (isinstance(request.adapter, ChatCall) and request.key and request.destinations):
        return None
    tools = request.adapter.options.get("tools")
    if not (tools and isinstance(tools, list)):
        return None
    names = tuple(map(_name_of, tools))
    return step.settings.home, step.invocation.signature, step.name, names, step.scope.tenant, request.destinations


def _name_of(tool: Any) -> str:
    """A tool's name, in any provider's format."""
    spec = tool.get("function") or tool.get("toolSpec") or tool if isinstance(tool, dict) else {}
    return str(spec.get("name")) if isinstance(spec, dict) else ""


def declared_tools(invocation: Invocation) -> Iterator[str]:
    """The `read_only` tools of a graph's `ToolNode`s. Those that other code calls are found as they are called."""
    for node in invocation.nodes.values():
        tools = cast(dict[str, Any], getattr(node.bound, "tools_by_name", {}))
        yield from (name for name, tool in tools.items() if declared_of(invocation.settings, tool) == "read_only")
