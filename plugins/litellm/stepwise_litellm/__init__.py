"""LiteLLM. Importing it takes seconds, so nothing here does until it is needed."""

from __future__ import annotations

from collections.abc import Callable


def stepwise_taps() -> dict[str, Callable[[], None]]:
    return {"litellm": _install}


def _install() -> None:
    from stepwise_litellm import taps

    taps.install()
