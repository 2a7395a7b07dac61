"""LiteLLM. Importing it takes seconds, so nothing here does until it is needed.

A call that goes early may print LiteLLM's own diagnostics early too.
"""

from __future__ import annotations

from collections.abc import Callable

from stepwise.extend import EndpointKind


def stepwise_taps() -> dict[str, Callable[[], None]]:
    return {"litellm": _install}


def stepwise_endpoint_kinds() -> dict[str, EndpointKind]:
    from stepwise_litellm.endpoint import LiteLLM

    return {"litellm": LiteLLM()}


def _install() -> None:
    from stepwise_litellm import taps

    taps.install()
