"""Whether a step that sleeps computes on nothing but its state and constants, so that it may run early.

It may use no file, clock, environment variable or mutable global. Even then it runs early only in a run with no calls
or effects.
"""

from __future__ import annotations

import enum
import linecache
import re
import types
from functools import lru_cache
from typing import Any

from stepwise.scout.boxes import Box
from stepwise.scout.evaluator import Evaluator
from stepwise.scout.footprints import EVERYTHING, Footprint, value_at
from stepwise.scout.kinds import SCALARS, is_atom
from stepwise.scout.source import is_framework
from stepwise.scout.values import MISSING

_CODE = (type, types.ModuleType, types.FunctionType, staticmethod, classmethod, property)


def constants(r: Evaluator, function: Any, footprint: Footprint) -> tuple[Any, ...] | None:
    """The values of the constants that the step reads, for its key. None if it reads anything that may change."""
    if footprint.outside or footprint.environment or not _holds_only_constants(function, footprint):
        return None
    code, values = getattr(function, "__code__", None), []
    for (_, name), container in footprint.reads.items():
        module = container.get("__name__") if type(container) is dict and "__spec__" in container else None
        if type(container) is not Box and (type(module) is not str or is_framework(module)):
            continue
        content = r.heap.read(r.heap.box(container.owner) if type(container) is Box else container, MISSING)
        value = content if name is EVERYTHING else value_at(content, name)
        if not _is_constant(value) or not _stays_bound(code, container, name, value):
            return None
        values += [] if _is_code(value) else [repr(value)]
    return tuple(values)


def _holds_only_constants(function: Any, footprint: Footprint) -> bool:
    """A function's default values, and the object of a method if the method looks into it."""
    if type(function) is types.MethodType:
        fields = id(getattr(function.__self__, "__dict__", None))
        looks = any(at == fields and name in vars(function.__self__) for at, name in footprint.reads)
        return not looks and _holds_only_constants(function.__func__, footprint)
    if type(function) is not types.FunctionType:
        return False
    return all(map(_is_constant, (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())))


def _is_code(value: Any) -> bool:
    builtin = type(value) is types.BuiltinFunctionType and issubclass(type(value.__self__), _CODE)
    return builtin or value is MISSING or issubclass(type(value), _CODE)


def _is_constant(value: Any) -> bool:
    if type(value) in (tuple, frozenset):
        return all(map(_is_constant, value))
    return type(value) in SCALARS or is_atom(type(value)) or _is_code(value)


def _stays_bound(code: types.CodeType | None, container: dict[str, Any], name: str, value: Any) -> bool:
    """Another thread may give the name a new value during a sleep, unless it is written as a constant is."""
    if value is MISSING or (
        issubclass(type(value), enum.Enum) and type(container) is Box and container.owner is type(value)
    ):
        return True
    own_file = code.co_filename if code else ""
    if type(container) is Box and type(container.owner) is types.CellType:
        return not code or _declared_outer(own_file).isdisjoint(code.co_freevars)
    file = container.get("__file__") or own_file
    is_own = type(container) is not Box and file == own_file
    return (is_own or name.isupper() or _is_code(value)) and name not in _declared_outer(file)


@lru_cache(maxsize=64)
def _declared_outer(file: str) -> frozenset[str]:
    """The names in a file's `global` and `nonlocal` statements."""
    statements = re.findall(r"^\s*(?:global|nonlocal)\s+([\w, ]+)", "".join(linecache.getlines(file)), re.MULTILINE)
    return frozenset(re.findall(r"\w+", " ".join(statements)))
