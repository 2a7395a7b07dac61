"""One module for each library: its taps, and what its calls do. Importing one teaches the scout."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable

from stepwise.errors import warn_once
from stepwise.libraries import (
    chat_models,
    chat_reading,
    messages,
    retrieval,
    retrying,
    runnables,
    sdks,
    threads,
    tools,
)
from stepwise.libraries.http import aiohttp_tap, httpx_tap, requests_tap, urllib_tap

__all__ = ["chat_reading", "install", "messages", "retrying", "runnables"]

# A library is tapped once the app has imported it, so that an unused one costs nothing.
_waiting: dict[str, Callable[[], None]] = {
    "langchain_core.language_models.chat_models": chat_models.install,
    "langchain_core.retrievers": retrieval.install_retrievers,
    "langchain_core.vectorstores.base": retrieval.install_stores,
    "langchain_core.embeddings.embeddings": retrieval.install_embeddings,
    "langchain_core.tools.base": tools.install,
    "langchain_core.runnables.base": threads.install,
    "openai": sdks.install_openai,
    "anthropic": sdks.install_anthropic,
    "urllib.request": urllib_tap.install,
    "requests": requests_tap.install,
    "httpx": lambda: httpx_tap.install("httpx"),
    "httpx2": lambda: httpx_tap.install("httpx2"),
    "aiohttp": aiohttp_tap.install,
}
_lock = threading.RLock()


def due() -> list[str]:
    """The libraries that are imported and not yet tapped."""
    loaded = [name for name in tuple(_waiting) if name in sys.modules]
    return [name for name in loaded if not getattr(sys.modules[name].__spec__, "_initializing", False)]


def install(*, strict: bool = False) -> None:
    """Tap every supported library that is imported. Taps act only inside a wrapped run."""
    with _lock:
        while names := due():
            try:
                _waiting[names[0]]()
            except Exception as error:
                if strict:
                    raise
                warn_once(
                    names[0],
                    f"This version of {names[0]} cannot be tapped ({error!r}), so its calls are not timed.",
                )
            finally:
                del _waiting[names[0]]
