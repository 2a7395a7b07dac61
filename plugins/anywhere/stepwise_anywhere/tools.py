"""What a call of a framework's function tool is."""

from __future__ import annotations

import dis
import inspect
from collections.abc import Callable
from functools import lru_cache
from itertools import pairwise
from types import CodeType
from typing import Any

from stepwise.extend import Call


def tool_call(
    name: str, function: Any, arguments: object, context: object, field: str, keep: Callable[[Any], bool] | None = None
) -> Call:
    """`context` is None if the tool takes none. It is new on each call, but its `field` is the user's own object."""
    if context is None:
        return Call(kind="tool", name=name, code=function, key=[arguments], keep=keep)
    # Only stepwise's own decorator is looked through, since another may use the context itself.
    own = inspect.unwrap(function, stop=lambda each: not _is_stepwises(each))
    repeatable = inspect.isfunction(own) and not hasattr(own, "__wrapped__") and _uses_only(own.__code__, field)
    key, holds = [arguments] if repeatable else None, (getattr(context, field, None),)
    return Call(kind="tool", name=name, code=function, key=key, holds=holds, keep=keep)


def _is_stepwises(function: Any) -> bool:
    return inspect.isfunction(function) and function.__globals__.get("__name__", "").startswith("stepwise.")


@lru_cache(maxsize=1024)
def _uses_only(code: CodeType, field: str) -> bool:
    """Whether the function takes nothing from its first parameter but this attribute."""
    if not code.co_argcount or (context := code.co_varnames[0]) in code.co_cellvars:
        return False
    for instruction, following in pairwise(dis.get_instructions(code)):
        names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
        if "_FAST" in instruction.opname and context in names:
            reads_field = following.opname in ("LOAD_ATTR", "LOAD_METHOD") and following.argval == field
            if not reads_field or context in names[:-1]:
                return False
    return True
