"""Which model requests are side effects."""

from __future__ import annotations

from typing import Any

_STORED = (
    "previous_response_id", "use_previous_response_id", "conversation", "store", "background", "mcp_servers",
    "container", "reuse_last_container", "code_execution", "thread",
)  # fmt: skip


def acts(*parameters: Any) -> str | None:
    """The parameter that makes a model request a side effect: a provider-side tool or a stored conversation."""
    for given in parameters:
        if not isinstance(given, dict):
            continue
        if found := next(filter(given.get, _STORED), None):
            return found
        if isinstance(given.get("web_search_options"), dict):  # even an empty one asks for a search
            return "web_search_options"
        for tool in given.get("tools") if isinstance(given.get("tools"), list | tuple) else ():  # type: ignore[union-attr]
            kind = tool.get("type") or next(iter(tool), None) if isinstance(tool, dict) else "function"
            declares = (
                isinstance(tool, dict)
                and not tool.get("type")
                and {"name", "toolSpec", "function_declarations"} & set(tool)
            )
            if kind not in ("function", "custom") and not declares:
                return f"the tool {kind}"
        inner = given.get("extra_body"), given.get("model_kwargs")
        if any(inner) and (found := acts(*inner)):
            return found
    return None
