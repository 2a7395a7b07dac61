"""Crossing between the scout's values and real ones, to hand them to library code and take the results."""

from __future__ import annotations

import types
from collections import defaultdict
from itertools import islice
from typing import Any

from pydantic import BaseModel

from stepwise.scout.heap import Heap
from stepwise.scout.kinds import CONTAINERS, DICTS, SCALARS, VIEWS, builds_plainly, by_class, is_atom, is_data
from stepwise.scout.values import (
    MAX_ITEMS,
    MAX_TEXT,
    MISSING,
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

    checks_text = True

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
            self.each((value,), depth)
            return value
        if cls is Unknown:
            return self.unknown(value)
        at = id(value)
        if at not in self.seen:
            if depth > MAX_DEPTH:
                raise OverBudget(f"a value is nested more than {MAX_DEPTH} deep")
            self.seen[at] = self.originals[at] = value
            result = self.seen[at] = (self.container if cls in CONTAINERS else self.compound)(value, cls, depth + 1)
            self.originals[id(result)] = value
        return self.seen[at]

    def each(self, elements: Any, depth: int) -> list[Any] | None:
        """The elements under the overlay, or None if that changes none of them."""
        after = None
        for index, element in enumerate(elements):
            cls = type(element)
            if cls is str:
                if len(element) > MAX_TEXT and self.checks_text:
                    check_size(len(element), MAX_TEXT)
            elif cls not in SCALARS and (now := self.visit(element, depth)) is not element:
                after = after or list(elements)
                after[index] = now
        return after

    def unknown(self, value: Unknown) -> Any:
        if not (value.plain or self.carry):
            raise NotUnderstood("a value of unknown type")
        self.needs = (self.needs or NOTHING) | value.needs
        return value

    def compound(self, value: Any, cls: Any, depth: int) -> Any:
        form = _form_of(cls)
        if form == "sequence":
            return self.container(value, cls, depth)
        if form == "instance":
            now = self.visit(fields := value.__dict__, depth)
            return value if now is fields or type(now) is Unknown else rebuilt(value, now)
        if form == "slots" and id(value) in self.heap.born:
            return self.unknown(Unknown(cls))
        return value if form == "atom" else self.foreign(value, cls)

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
        if not content and cls is not defaultdict:
            return content
        self.size += len(content)
        check_size(self.size, MAX_ITEMS)
        if cls in DICTS:
            pairs = content.copy()  # the real run may be changing it
            self.each([*pairs, content.default_factory] if cls is defaultdict else pairs, depth)
            if (after := self.each(pairs.values(), depth)) is None:
                return pairs if cls is defaultdict and self.checks_text else content  # a lookup would add a key
            dict.update(pairs, list(zip(pairs, after, strict=True)))
            return pairs
        if (after := self.each(list(content), depth)) is None:
            return content
        if cls in VIEWS:
            raise NotUnderstood("a view of a dict whose values have changed")
        return tuple.__new__(cls, after) if issubclass(cls, tuple) else cls(after)

    def adopt(self, result: Any, depth: int = 0) -> Any:
        """Take a library's result: what it made is the step's own, and our copies stand for their originals."""
        cls = type(result)
        if cls in SCALARS or depth > 4:
            return result
        if id(result) in self.originals:
            return self.originals[id(result)]
        if cls in CONTAINERS:
            self.originals[id(result)] = self.heap.objects[id(result)] = result
            self.heap.born[id(result)] = self.heap.epoch  # but not owned: it may be cached, and must not change
            for element in islice(result.values() if cls in DICTS else result, 256):
                if type(element) not in SCALARS:
                    self.adopt(element, depth + 1)
        elif _form_of(cls) == "instance":
            self.adopt(result.__dict__, depth + 2)
        return result


class Waits(Walk):
    """Only gathers the answers that a value waits for."""

    def foreign(self, value: Any, cls: type) -> Any:
        return value


class Settle(Walk):
    """Frees a step's results from the overlay of the objects that the step made. The rest stay as they are."""

    checks_text = False

    def unknown(self, value: Unknown) -> Any:
        fields = self.heap.overlay.get(id(value.fields), value.fields)
        parts = self.each((value.item, value.options), 0) if value.options or value.item is not MISSING else None
        if fields is value.fields and parts is None:
            return value
        parts = parts or [value.item, value.options]
        return Unknown(
            value.kind,
            value.needs,
            plain=value.plain,
            item=parts[0],
            options=parts[1],
            fields=fields,
            absent=value.absent,
        )

    def container(self, value: Any, cls: Any, depth: int) -> Any:
        ours = id(value) in self.heap.born or (issubclass(cls, tuple) and len(value) < 1000)
        return super().container(value, cls, depth) if ours else value

    def compound(self, value: Any, cls: Any, depth: int) -> Any:
        if issubclass(cls, tuple):
            return self.container(value, cls, depth)
        if issubclass(cls, Own) or (id(value) in self.heap.born and _has_slots(cls)):
            return Unknown(None if issubclass(cls, Own) else cls, plain=False)  # its content ends with the step
        fields = attributes_of(value)
        if fields is None or id(fields) not in self.heap.born:
            return value
        now = self.visit(fields, depth)
        return value if now is fields else Unknown(cls, now.needs) if type(now) is Unknown else rebuilt(value, now)


@by_class
def _form_of(cls: type) -> str:
    if cls in VIEWS or cls is frozenset or (issubclass(cls, tuple) and is_data(cls)):
        return "sequence"
    if is_atom(cls) or (issubclass(cls, (str, int, float, slice, BaseException)) and is_data(cls)):
        return "atom"
    if issubclass(cls, (Own, dict, list)) or not is_data(cls):
        return "foreign"
    return "slots" if _has_slots(cls) or not cls.__dictoffset__ else "instance"


def _has_slots(cls: type) -> bool:
    return not issubclass(cls, BaseModel) and any(base.__dict__.get("__slots__") for base in cls.__mro__)
