"""One module for each library, with its taps and the scout's rules for it. Importing a module registers its rules."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial

from stepwise import plugins
from stepwise.libraries import (
    chat_models,
    chat_rules,
    checkpointers,
    decorators,
    facts,
    instrumentation,
    messages,
    on_import,
    reply_conversion,
    request_bodies,
    retrieval,
    runnables,
    sdks,
    searches,
    sql,
    texts,
    threads,
    tools,
)
from stepwise.libraries.http import aiohttp_tap, dspy_tap, http_client_tap, httpx_tap, requests_tap, urllib_tap
from stepwise.plugins.hooks import Fact
from stepwise.runtime import forks
from stepwise.runtime.errors import warn_once

__all__ = ["chat_rules", "decorators", "install", "instrumentation", "messages", "runnables", "texts"]

_lock = threading.RLock()  # so that a second thread's first run waits for the taps
_registered = _strict = False
forks.in_child(_lock._at_fork_reinit)  # type: ignore[attr-defined]


def stepwise_taps() -> dict[str, Callable[[], None]]:
    return {
        "langchain_core.language_models.chat_models": chat_models.install,
        "langchain_core.retrievers": retrieval.install_retrievers,
        "langchain_core.vectorstores.base": retrieval.install_stores,
        "langchain_core.embeddings.embeddings": retrieval.install_embeddings,
        "langchain_core.tools.base": tools.install,
        "langchain_core.runnables.base": threads.install,
        "multiprocessing.pool": threads.install_thread_pool,
        reply_conversion.MODULE: reply_conversion.install,
        request_bodies.MODULE: request_bodies.install,
        **sdks.TAPS,
        "http.client": http_client_tap.install,
        "urllib.request": urllib_tap.install,
        "requests": requests_tap.install,
        "httpx": lambda: httpx_tap.install("httpx"),
        "httpx2": lambda: httpx_tap.install("httpx2"),
        "aiohttp": aiohttp_tap.install,
        dspy_tap.MODULE: dspy_tap.install,
        **searches.TAPS,
        "langgraph.checkpoint.base": checkpointers.install,
        "sqlalchemy.engine.interfaces": sql.install,
    }


def stepwise_knowledge() -> dict[str, Fact]:
    return dict.fromkeys(retrieval.CLIENTS, "client")


def install(*, strict: bool = False) -> None:
    """Tap each supported library that is imported now, and the others when they are. Taps act only in a wrapped run."""
    global _registered, _strict
    with _lock:
        _strict = strict
        if not _registered:
            _registered = True
            facts.learn(plugins.knowledge())
            for plugin, module, tap in plugins.taps():
                on_import.when_imported(module, partial(_tap, plugin, module, tap))
        on_import.catch_up()


def _tap(plugin: str, module: str, tap: Callable[[], None]) -> None:
    try:
        with plugins.registry.isolating(plugin, f"tap {module}"):
            tap()
    except Exception as error:
        if _strict:
            raise
        warn_once(module, f"This version of {module} cannot be tapped ({error!r}), so its calls are not timed.")
