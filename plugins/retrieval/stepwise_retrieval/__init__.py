"""Retrieval clients that an app calls directly. Installing this package is all that it takes."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from stepwise.extend import Fact

_MODULES = {"qdrant_client": "qdrant", "chromadb": "chroma", "tavily": "tavily"}


def stepwise_taps() -> dict[str, Callable[[], None]]:
    return {library: partial(_install, module) for library, module in _MODULES.items()}


def stepwise_knowledge() -> dict[str, Fact]:
    """Qdrant's and Chroma's clients reach their store as they are built, so the scout builds only Tavily's."""
    return {"tavily.tavily.TavilyClient": "client", "tavily.async_tavily.AsyncTavilyClient": "client"}


def _install(module: str) -> None:
    importlib.import_module(f"{__name__}.{module}").install()
