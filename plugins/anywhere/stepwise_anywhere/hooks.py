"""Finds the user's code in an agent, apart from its tools: instructions, guardrails, validators, a model of their own.

No list of the places where a framework takes a callback would stay complete, so this looks through all that the agent
holds. Whatever belongs to no known library counts.
"""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

_LIBRARIES = sys.stdlib_module_names - {"__main__"} | {
    "anthropic", "anyio", "botocore", "cohere", "google", "groq", "httpx", "httpx2", "logfire", "mistralai", "openai",
    "opentelemetry", "pydantic", "pydantic_core", "stepwise", "typing_extensions",
}  # fmt: skip


def hooks_in(held: object, framework: str, parts: Callable[[Any], Iterable[object] | None]) -> Iterator[object]:
    """`parts` gives what to look into of one of the framework's objects, or None if it acts on its own."""
    waiting, seen = [held], dict[int, object]()
    while waiting:
        value = waiting.pop()
        if id(value) in seen or isinstance(value, str | int | float | type | ModuleType | None):
            continue
        seen[id(value)] = value
        if (inside := _contents(value)) is not None:
            waiting += inside
            continue
        module = value.__module__ if isinstance(value, FunctionType) else type(value).__module__
        package = (module or "").partition(".")[0]
        if package in _LIBRARIES:
            continue
        found = None if package != framework else _closure(value) if isinstance(value, FunctionType) else parts(value)
        if found is None:
            yield value
        else:
            waiting += found


def fields(value: object, *, but: Iterable[str] = ()) -> list[object]:
    names = {*getattr(value, "__dict__", ()), *getattr(value, "__dataclass_fields__", ())} - set(but)
    return [getattr(value, name, None) for name in sorted(names)]


def _contents(value: object) -> list[object] | None:
    match value:
        case Mapping():
            return list(value.values())
        case list() | tuple() | set() | frozenset() | deque():
            return list(value)
        case partial():
            return [value.func, value.args, value.keywords]
        case MethodType():  # a class or a container counts as data, so its method must count for itself
            is_data = isinstance(value.__self__, type | str | int | float) or _contents(value.__self__) is not None
            return [value.__self__, value.__func__] if is_data else [value.__self__]
        case ContextVar():  # where Pydantic AI keeps an override
            return [value.get(None)]
    return None


def _closure(function: FunctionType) -> list[object]:
    return [cell.cell_contents for cell in function.__closure__ or () if cell != type(cell)()]
