"""stepwise outside LangGraph: plain functions, Pydantic AI and the OpenAI Agents SDK."""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, overload

import stepwise
from stepwise import extend

__all__ = ["wrap"]

T = TypeVar("T")
MARK = "_stepwise_runs"
_FRAMEWORKS = {"pydantic_ai.agent": "pydantic_agents", "agents.run_internal.run_loop": "openai_agents"}
_AGENTS = {"pydantic_ai.agent.Agent", "agents.agent.Agent"}


@overload
def wrap(target: T, /, **options: Any) -> T: ...
@overload
def wrap(**options: Any) -> Callable[[T], T]: ...
def wrap(target: Any = ..., /, **options: Any) -> Any:
    """A function, each call of which is now a run; or the agent itself, each run of which is now one.

    `options` are those of `stepwise.wrap`. With nothing else, it gives a decorator.
    """
    if target is ...:
        return partial(wrap, **options)
    if inspect.isroutine(target):
        return extend.wrap_function(target, **options)
    if not _AGENTS & {f"{cls.__module__}.{cls.__name__}" for cls in type(target).__mro__}:
        raise stepwise.StepwiseError(
            f"wrap() takes a function, or an Agent of Pydantic AI or the OpenAI Agents SDK, not a "
            f"{type(target).__name__}. Give a graph to stepwise.wrap, and call anything else from a wrapped function."
        )
    vars(target)[MARK] = extend.Runs(getattr(target, "name", None) or "agent", **options)
    return target


def stepwise_taps() -> dict[str, Callable[[], None]]:
    return {library: partial(_install, module) for library, module in _FRAMEWORKS.items()}


def _install(module: str) -> None:
    importlib.import_module(f"{__name__}.{module}").install()
