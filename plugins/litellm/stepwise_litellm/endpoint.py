"""The endpoint kind `litellm`: any provider that LiteLLM can reach."""

from __future__ import annotations

import asyncio
import functools
import importlib
import os
import re
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from stepwise.extend import Endpoint, EndpointError

MAX_MESSAGE = 600
_SECRET = re.compile(r"key|token|secret|passw|credential", re.IGNORECASE)


class LiteLLM:
    async def complete(self, endpoint: Endpoint, request: dict[str, Any]) -> dict[str, Any]:
        with _translated(endpoint):
            return _data(await _ask(endpoint, request))

    async def stream(self, endpoint: Endpoint, request: dict[str, Any]) -> AsyncIterator[dict[str, Any]]:
        with _translated(endpoint):
            chunks = await _ask(endpoint, request)
            try:
                async for chunk in chunks:
                    yield _data(chunk)
            finally:
                await chunks.aclose()


async def _ask(endpoint: Endpoint, request: dict[str, Any]) -> Any:
    litellm, standard = await asyncio.to_thread(_load)
    key = os.environ.get(endpoint.api_key_env or "", "").strip()
    # LiteLLM takes its own options as keywords too, and a request must not be able to set `api_base` or the like.
    arguments = {name: value for name, value in request.items() if name in standard}
    if extra := {name: value for name, value in request.items() if name not in standard}:
        arguments["extra_body"] = extra
    place = {"model": endpoint.model, "api_base": endpoint.url, "api_key": key}
    arguments |= endpoint.options | {name: value for name, value in place.items() if value}
    return await litellm.acompletion(**arguments | {"num_retries": 0, "max_retries": 0})


@functools.cache
def _load() -> tuple[Any, set[str]]:
    """LiteLLM, and the fields of a chat request."""
    from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming

    ours = "litellm" not in sys.modules
    litellm: Any = importlib.import_module("litellm")
    if ours:  # an app that does not use it must not find its hints among what it prints
        litellm.suppress_debug_info = True
    return litellm, set(CompletionCreateParamsStreaming.__annotations__)


def _data(answer: Any) -> dict[str, Any]:
    data: dict[str, Any] = answer.model_dump(mode="json", exclude_none=True, warnings=False)
    return data


@contextmanager
def _translated(endpoint: Endpoint) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        status, retry_after_s = getattr(error, "status_code", None), None
        with suppress(AttributeError, LookupError, TypeError, ValueError):
            retry_after_s = float(vars(error)["litellm_response_headers"]["retry-after"])
        status = status if isinstance(status, int) and 400 <= status < 600 else 502
        raise EndpointError(_message(error, endpoint), status=status, retry_after_s=retry_after_s) from None


def _message(error: Exception, endpoint: Endpoint) -> str:
    """A provider may quote the key that it refused, and the caller's client would log that."""
    message = str(error).partition("\nTraceback")[0]
    for name, value in (*os.environ.items(), *endpoint.options.items()):
        if (name == endpoint.api_key_env or _SECRET.search(name)) and isinstance(value, str) and len(value) >= 8:
            message = message.replace(value.strip(), "***")
    return message[:MAX_MESSAGE]
