"""All that a plugin may import. `docs/writing-plugins.md` describes it, and it keeps working in later releases."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from stepwise.plugins.hooks import Call, EndpointError, EndpointKind, Fact, Finding
from stepwise.settings.routes import Endpoint
from stepwise.trace.model import Span, Trace
from stepwise.trace.usage import record_usage

if TYPE_CHECKING:
    from stepwise.graph.compare import comparable
    from stepwise.graph.functions import Runs, wrap_function
    from stepwise.libraries.plugin_taps import patch, tap
    from stepwise.trace.recorder import listen
    from stepwise.trace.store import flush

__all__ = [
    "Call", "Endpoint", "EndpointError", "EndpointKind", "Fact", "Finding", "Runs", "Span", "Trace",
    "comparable", "flush", "listen", "patch", "record_usage", "tap", "wrap_function",
]  # fmt: skip

# Loaded on first use, so that a plugin for traces does not import LangGraph.
_HOMES = {
    "comparable": "graph.compare",
    "Runs": "graph.functions",
    "wrap_function": "graph.functions",
    "patch": "libraries.plugin_taps",
    "tap": "libraries.plugin_taps",
    "listen": "trace.recorder",
    "flush": "trace.store",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'stepwise.extend' has no attribute {name!r}")
    return getattr(importlib.import_module(f"stepwise.{_HOMES[name]}"), name)
