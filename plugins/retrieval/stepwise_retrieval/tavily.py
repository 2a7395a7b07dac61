"""tavily-python. Its reads are POSTs, which would otherwise count as side effects."""

from __future__ import annotations

from functools import partial
from typing import Any

from tavily import AsyncTavilyClient, TavilyClient

from stepwise.extend import Call, tap

READS = ("search", "extract", "crawl", "map")
WRITES = ("research", "feedback")  # `research` starts a task that the service keeps


def install() -> None:
    for cls in (TavilyClient, AsyncTavilyClient):
        for name in READS + WRITES:
            tap(cls, name, partial(_describe, name))


def _describe(method: str, arguments: dict[str, Any]) -> Call:
    client, name = arguments.pop("self"), f"Tavily.{method}"
    if isinstance(client, TavilyClient):
        http, url, given = client.session, client.base_url, client._external_session
        hooks, route = http.hooks, dict(http.proxies)
    else:
        http, url, given = client._client, str(client._client.base_url), client._external_client
        hooks, route = http.event_hooks, {pattern.pattern: id(mount) for pattern, mount in http._mounts.items()}
    if method in WRITES:
        return Call(kind="tool", name=name, effect="write", url=url)
    if given or http.auth or any(hooks.values()) or type(client) not in (TavilyClient, AsyncTavilyClient):
        return Call(kind="retrieval", name=name, effect="unknown", url=url)
    # By its settings and not its identity, since a step often builds its own client.
    return Call(kind="retrieval", name=name, effect="none", url=url, key=(url, dict(http.headers), route, arguments))
