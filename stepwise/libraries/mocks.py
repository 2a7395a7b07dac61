"""Notices that the app has replaced a method on a provider's way to the network, so that nothing goes early."""

from __future__ import annotations

import inspect
import types

from stepwise.scout.kinds import lookup
from stepwise.scout.source import is_framework
from stepwise.scout.values import MISSING

_PROVIDERS = (
    "openai", "anthropic", "httpx", "httpcore", "requests", "aiohttp", "langchain_openai", "langchain_anthropic",
    "langchain_google_genai", "langchain_aws", "langchain_ollama", "langchain_groq", "langchain_deepseek",
    "langchain_xai", "langchain_mistralai",
)  # fmt: skip
_watched: list[tuple[type, str]] = []


def watch(cls: type, name: str) -> None:
    """Have `mocked` check a method, if it is a provider's or an HTTP client's."""
    if cls.__module__.startswith(_PROVIDERS) and lookup(cls, name) is not MISSING:
        _watched.append((cls, name))


def mocked() -> str | None:
    """A provider's method that has been replaced, as in a test. A mock answers by position, so order matters."""
    for cls, name in _watched:
        function = inspect.unwrap(lookup(cls, name))
        module = function.__globals__.get("__name__", "") if type(function) is types.FunctionType else "unittest"
        if module.startswith("unittest") or not is_framework(module):
            return f"{cls.__name__}.{name}"
    return None
