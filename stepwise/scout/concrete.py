"""Crossing between the scout's values and real ones, to hand them to library code and take the results."""

from __future__ import annotations

import types
from collections import defaultdict
from typing import Any

from pydantic import BaseModel

from stepwise.scout.heap import Heap
from stepwise.scout.kinds import CONTAINERS, DICTS, SCALARS, VIEWS, builds_plainly, is_atom, is_data
from stepwise.scout.values import (
    MAX_ITEMS,
    MAX_TEXT,
    NOTHING,
    Needs,
    NotUnderstood,
    OverBudget,
    Own,
    Pending,
    Unknown,
    check_size,
)

MAX_DEPTH = 60


def hollow(cls: Any, **fields: Any) -> Any:
    """An instance that holds these attributes, made without running any of its class's code."""
    obj: Any = BaseException.__new__(cls) if issubclass(cls, BaseException) else object.__new__(cls)
    object.__getattribute__(obj, "__dict__").update(fields)
    if issubclass(cls, BaseModel):
        object.__setattr__(obj, "__pydantic_fields_set__", set(fields))
        object.__setattr__(obj, "__pydantic_extra__", None)
        object.__setattr__(obj, "__pydantic_private__", None)
    return obj


def attributes_of(obj: Any) -> dict[str, Any] | None:
    try:
        found = object.__getattribute__(obj, "__dict__")
    except AttributeError:
        return None
    return found if type(found) is dict else None


def rebuilt(obj: Any, fields: dict[str, Any]) -> Any:
    """A twin of an instance, with other attributes."""
    twin = hollow(type(obj))
    vars(twin).update(fields)
    if isinstance(obj, BaseModel):
        for name in ("__pydantic_fields_set__", "__pydantic_extra__", "__pydantic_private__"):
            value = object.__getattribute__(obj, name)
            object.__setattr__(twin, name, value if value is None else value.copy())
    return twin


class Walk:
    """Applies the overlay to a value, copying only what it changes.

    With `carry`, the receiver only holds on to objects with behaviour, so they pass unexamined.
    """

    def __init__(self, heap: Heap, *, carry: bool = False) -> None:
        self.heap = heap
        self.carry = carry
        self.seen: dict[int, Any] = {}
        self.originals: dict[int, Any] = {}  # by the id of the copy
        self.needs: Needs | None = None
        self.size = 0

    def whole(self, value: Any) -> Any:
        """The real value. Raises `Pending` if part is unknown, or `NotUnderstood` if part is not data."""
        result = self.visit(value, 0)
        if self.needs is not None:
            raise Pending(self.needs)
        return result

    def visit(self, value: Any, depth: int) -> Any:
        cls = type(value)
        if cls in SCALARS:
            if cls is str or cls is bytes:
                check_size(len(value), MAX_TEXT)
            return value
        if cls is Unknown:
            return self.unknown(value)
        if id(value) not in self.seen:
            if depth > MAX_DEPTH:
                raise OverBudget(f"a value is nested more than {MAX_DEPTH} deep")
            self.seen[id(value)] = value
            result = self.seen[id(value)] = self.compound(value, cls, depth + 1)
            self.originals[id(result)] = value
        return self.seen[id(value)]

    def unknown(self, value: Unknown) -> Any:
        if not (value.plain or self.carry):
            raise NotUnderstood("a value of unknown type")
        self.needs = (self.needs or NOTHING) | value.needs
        return value

    def compound(self, value: Any, cls: Any, depth: int) -> Any:
        if cls in CONTAINERS or cls in VIEWS or cls is frozenset or (issubclass(cls, tuple) and is_data(cls)):
            return self.container(value, cls, depth)
        if is_atom(cls) or (issubclass(cls, (str, int, float, slice, BaseException)) and is_data(cls)):
            return value
        if not issubclass(cls, (Own, dict, list)) and is_data(cls):
            if (fields := attributes_of(value)) is not None and not _has_slots(cls):
                now = self.visit(fields, depth)
                return value if now is fields or type(now) is Unknown else rebuilt(value, now)
            if fields is None and id(value) in self.heap.born:
                return self.unknown(Unknown(cls))
        return self.foreign(value, cls)

    def foreign(self, value: Any, cls: type) -> Any:
        if self.carry and not issubclass(cls, Own):
            if (fields := attributes_of(value)) is not None and id(fields) in self.heap.overlay:
                self.needs = self.needs or NOTHING
            return value
        if issubclass(cls, type) and builds_plainly(value):
            return value
        if cls is types.BuiltinFunctionType and value in (len, repr, abs):
            return value
        raise NotUnderstood(f"a {cls.__name__} with behaviour of its own")

    def container(self, value: Any, cls: Any, depth: int) -> Any:
        content = self.heap.read(value)
        if type(content) is Unknown:
            return self.unknown(content)
        self.size += len(content)
        check_size(self.size, MAX_ITEMS)
        if cls in DICTS:
            pairs = [(self.visit(k, depth), self.visit(v, depth)) for k, v in list(content.items())]
            if cls is defaultdict:
                self.visit(content.default_factory, depth)
            if all(v is content.get(k) for k, v in pairs):
                return content
            twin = content.copy()
            dict.update(twin, pairs)
            return twin
        before = list(content)
        after = [self.visit(element, depth) for element in before]
        if all(a is b for a, b in zip(before, after, strict=True)):
            return content
        if cls in VIEWS:
            raise NotUnderstood("a view of a dict whose values have changed")
        return tuple.__new__(cls, after) if issubclass(cls, tuple) else cls(after)

    def adopt(self, result: Any, depth: int = 0) -> Any:
        """Take a library's result: what it made is the step's own, and our copies stand for their originals."""
        cls = type(result)
        if cls in SCALARS or depth > 8:
            return result
        if id(result) in self.originals:
            return self.originals[id(result)]
        if cls in CONTAINERS:
            self.originals[id(result)] = self.heap.new(result)
            self.heap.owned.discard(id(result))  # it may be cached, so it must not change in place
            for element, _ in zip(result.values() if cls in DICTS else result, range(256), strict=False):
                self.adopt(element, depth + 1)
        elif not is_atom(cls) and is_data(cls) and (fields := attributes_of(result)) is not None:
            self.adopt(fields, depth + 1)
        return result


class Settle(Walk):
    """Frees a step's results from the overlay of the objects that the step made. The rest stay as they are."""

    def unknown(self, value: Unknown) -> Any:
        fields = self.heap.overlay.get(id(value.fields), value.fields)
        parts = self.visit((value.item, value.options), 0)
        if fields is value.fields and parts[0] is value.item and parts[1] is value.options:
            return value
        return Unknown(
            value.kind,
            value.needs,
            plain=value.plain,
            item=parts[0],
            options=parts[1],
            fields=fields,
            absent=value.absent,
        )

    def visit(self, value: Any, depth: int) -> Any:
        if type(value) is tuple:  # ours are short-lived, so their ids prove nothing
            return self.container(value, tuple, depth + 1) if len(value) < 1000 else value
        return value if type(value) in SCALARS else super().visit(value, depth)

    def compound(self, value: Any, cls: Any, depth: int) -> Any:
        if cls in CONTAINERS:
            return self.container(value, cls, depth) if id(value) in self.heap.born else value
        if issubclass(cls, Own) or (id(value) in self.heap.born and _has_slots(cls)):
            return Unknown(
                None if issubclass(cls, Own) else cls, plain=False
            )  # its content ends with the step
        fields = attributes_of(value)
        if fields is None or id(fields) not in self.heap.born:
            return value
        now = self.visit(fields, depth)
        return (
            value
            if now is fields
            else Unknown(cls, now.needs)
            if type(now) is Unknown
            else rebuilt(value, now)
        )


def _has_slots(cls: type) -> bool:
    return not issubclass(cls, BaseModel) and any(base.__dict__.get("__slots__") for base in cls.__mro__)
