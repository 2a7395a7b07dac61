"""Finds the objects that code could change if it were given some values."""

from __future__ import annotations

import gc
import types
from collections.abc import Iterable
from functools import partial
from typing import Any, Protocol

from pydantic import BaseModel

from stepwise.scout.kinds import (
    CONTAINERS,
    DICTS,
    SCALARS,
    VIEWS,
    attributes_of,
    by_class,
    has_slots,
    is_atom,
    is_data,
)
from stepwise.scout.source import is_framework, is_installed
from stepwise.scout.values import HARMLESS, MAX_ITEMS, MISSING, Bound, Facade, StandIn, Unknown

_CODE = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, types.MethodType, partial)


class HeapView(Protocol):
    """What this module needs of the heap, which itself depends on this module."""

    def read(self, obj: Any, key: Any = ...) -> Any: ...

    def box(self, owner: Any) -> dict[str, Any]: ...


class TooMany(Exception):
    """The values hold more than the scout looks into."""


def reachable(heap: HeapView, values: Iterable[Any]) -> list[Any]:
    """The containers, instances, unknowns and functions in these values, at any depth."""
    found: dict[int, Any] = {}
    waiting, size = list(values), 0
    while waiting:
        value = waiting.pop()
        if (cls := type(value)) in SCALARS or value is MISSING or (at := id(value)) in found:
            continue
        found[at] = value
        parts = _parts(heap, value, cls)
        if (size := size + len(parts)) > MAX_ITEMS:
            raise TooMany
        waiting += parts
    return list(found.values())


def _parts(heap: HeapView, value: Any, cls: type) -> Any:
    if cls in CONTAINERS:
        content = heap.read(value, MISSING)
        return [content] if type(content) is Unknown else content.values() if cls in DICTS else content
    if issubclass(cls, tuple):
        return [*tuple.__iter__(value)]
    if cls in VIEWS or cls is types.MappingProxyType:
        return [viewed(value)]
    if cls in (types.MethodType, types.BuiltinFunctionType):
        return [value.__self__, getattr(value, "__func__", None)]
    if cls is Bound:
        return [value.function, *value.args, *value.kwargs.values()]
    if cls is partial:
        return [value.func, *value.args, *value.keywords.values()]
    parts: list[Any] = []
    for record in records_of(heap, value):
        content = heap.read(record, MISSING)
        parts += [content] if type(content) is Unknown else content.values()
    if cls is Unknown:
        return [value.item, *value.options, *parts]
    # The insides of one installed library's object lead to a whole library of them.
    return [part for part in parts if not _is_installed(type(part))] if _is_installed(cls) else parts


def viewed(view: Any) -> Any:
    """The mapping behind `keys()`, `values()`, `items()` or a `MappingProxyType`."""
    return gc.get_referents(view)[0]


def records_of(heap: HeapView, value: Any) -> list[dict[str, Any]]:
    """The dicts that hold the attributes of an object whose state the scout follows."""
    cls = type(value)
    if cls is Unknown:
        return [value.fields] if value.fields and value.fields is not HARMLESS else []
    if not has_state(cls):
        return [value.state] if issubclass(cls, Facade) and hasattr(value, "state") else []
    records = [] if (fields := attributes_of(value)) is None else [fields]
    if has_slots(cls):
        records.append(heap.box(value))
    for name in _model_records(cls):
        try:
            if (record := object.__getattribute__(value, name)) is not None:
                records.append(record)
        except AttributeError:  # a subclass may never call BaseModel.__init__
            pass
    return records


@by_class
def _model_records(cls: type) -> tuple[str, ...]:
    return ("__pydantic_extra__", "__pydantic_private__") if issubclass(cls, BaseModel) else ()


@by_class
def has_state(cls: type) -> bool:
    """Whether instances hold data, as opposed to being constants, code or a framework's clients."""
    if cls in CONTAINERS or issubclass(cls, (StandIn, Unknown, *_CODE)) or is_atom(cls):
        return False
    return is_data(cls) or cls.__module__ in ("collections", "argparse") or not is_framework(cls.__module__)


@by_class
def _is_installed(cls: type) -> bool:
    return has_state(cls) and not is_data(cls) and is_installed(cls.__module__)
