"""Converts between the scout's values and real ones, to pass them to library code and take its results."""

from __future__ import annotations

import types
from collections import defaultdict, deque
from contextlib import suppress
from itertools import islice
from operator import is_
from typing import Any

from pydantic import BaseModel

from stepwise.scout.heap import Escape, Heap
from stepwise.scout.kinds import (
    CONTAINERS,
    DICTS,
    SCALARS,
    VIEWS,
    attributes_of,
    builds_plainly,
    by_class,
    has_slots,
    is_atom,
    is_data,
    lookup,
)
from stepwise.scout.reach import TooMany, reachable, viewed
from stepwise.scout.values import (
    MADE_UP,
    MAX_ITEMS,
    MAX_TEXT,
    MISSING,
    NOTHING,
    Needs,
    NotUnderstood,
    OverBudget,
    Pending,
    StandIn,
    Unknown,
    check_size,
)
from stepwise.trace.decisions import scout as reasons

__all__ = ["LendingWalk", "NeedsWalk", "Settle", "Walk", "attributes_of", "hollow", "rebuilt", "view_of"]

MAX_DEPTH = 60
_TEXT, _IMMUTABLE = frozenset({str}), frozenset({tuple, frozenset})
_MODEL_PARTS = ("__pydantic_fields_set__", "__pydantic_extra__", "__pydantic_private__")


def hollow(cls: Any, **fields: Any) -> Any:
    """An instance that holds these attributes, made without running any of its class's code."""
    obj: Any = _allocator(cls)(cls)
    object.__getattribute__(obj, "__dict__").update(fields)
    if issubclass(cls, BaseModel):
        for name, value in zip(_MODEL_PARTS, (set(fields), None, None), strict=True):
            object.__setattr__(obj, name, value)
    return obj


@by_class
def _allocator(cls: type) -> Any:
    return next((base for base in (BaseException, types.SimpleNamespace) if issubclass(cls, base)), object).__new__


def rebuilt(obj: Any, fields: dict[str, Any], heap: Heap | None = None) -> Any:
    """A twin of an instance, with other attributes."""
    twin = _allocator(type(obj))(type(obj))
    vars(twin).update(fields)
    for name in _MODEL_PARTS if BaseModel in type(obj).__mro__ else ():
        value = object.__getattribute__(obj, name)
        now = value if heap is None or value is None else heap.read(value)
        if type(now) is Unknown:
            raise NotUnderstood(f"a {type(obj).__name__} whose fields are not known yet")
        object.__setattr__(twin, name, now if now is None else now.copy())
    return twin


def view_of(view: Any, content: Any) -> Any:
    """The same kind of view as this one, of another dict."""
    return getattr(content, type(view).__name__.rpartition("_")[2])()


class Walk:
    """Applies the overlay to a value, copying only what it changes.

    With `carry`, the receiver only holds on to objects with behaviour, so they pass unexamined.

    Fields:
        seen, originals: the result for each object visited, and the original of each result, by id.
        needs: the answers that the unknown parts wait for; None while no part is unknown.
        size: how many elements were visited.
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
        at, seen = id(value), self.seen
        if at in seen:
            return seen[at]
        if depth > MAX_DEPTH:
            raise OverBudget(reasons.VALUE_TOO_DEEP.filled(limit=MAX_DEPTH))
        seen[at] = self.originals[at] = value
        result = (self.container if cls in CONTAINERS else self.compound)(value, cls, depth + 1)
        if result is not value:
            seen[at], self.originals[id(result)] = result, value
        return result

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
        if form == "view":
            now = self.visit(mapping := viewed(value), depth)
            return value if now is mapping or type(now) is Unknown else view_of(value, now)
        if form in ("instance", "model"):
            return self.instance(value, depth, _MODEL_PARTS if form == "model" else ())
        if form == "slots" and id(value) in self.heap.born:
            return self.unknown(Unknown(cls))
        return value if form == "atom" else self.foreign(value, cls)

    def instance(self, value: Any, depth: int, slots: tuple[str, ...]) -> Any:
        now = self.visit(fields := value.__dict__, depth)
        changed: dict[str, Any] = {}
        for name in slots:
            part = object.__getattribute__(value, name)
            if part is not None and (id(part) in self.heap.overlay or (part and type(part) is dict)):
                changed |= {} if (after := self.visit(part, depth)) is part else {name: after}
        if (now is fields and not changed) or type(now) is Unknown or Unknown in map(type, changed.values()):
            return value
        twin = rebuilt(value, now)
        for name, part in changed.items():
            object.__setattr__(twin, name, part)
        return twin

    def foreign(self, value: Any, cls: type) -> Any:
        self.heap.note_lent(value)
        if self.carry and not issubclass(cls, StandIn):
            records = attributes_of(value), self.heap.boxes.get(id(value))
            if not issubclass(cls, type) and any(id(record) in self.heap.overlay for record in records if record):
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
        if self.size > MAX_ITEMS:
            check_size(self.size, MAX_ITEMS)
        if cls in DICTS:
            pairs = content.copy()  # the real run may be changing it
            if cls is defaultdict or not _TEXT.issuperset(map(type, pairs)):
                self.each([*pairs, content.default_factory] if cls is defaultdict else pairs, depth)
            if (after := self.each(pairs.values(), depth)) is None:
                return pairs if cls is defaultdict and self.checks_text else content  # a lookup would add a key
            dict.update(pairs, list(zip(pairs, after, strict=True)))
            return pairs
        if (after := self.each(list(content), depth)) is None:
            return content
        if cls is deque:
            return deque(after, content.maxlen)
        return tuple.__new__(cls, after) if issubclass(cls, tuple) else cls(after)

    def adopt(self, result: Any) -> Any:
        """Take a library's result: what it made is the step's own, and our copies stand for their originals."""
        # What was made of nothing of ours holds no copy, so it need not be gone through to its end.
        return self._adopt(result, *((MAX_DEPTH, None) if self.originals else (5, 256)))

    def _adopt(self, result: Any, depth: int, width: int | None, *, record: bool = False) -> Any:
        cls = type(result)
        if cls in SCALARS:
            return Unknown(str) if cls is str and not record and MADE_UP in result else result
        if id(result) in self.originals:
            return self.originals[id(result)]
        if not depth:
            return result
        if cls in CONTAINERS:
            self.originals[id(result)] = self.heap.objects[id(result)] = result
            self.heap.born[id(result)] = self.heap.epoch  # but not owned: it may be cached, and must not change
            entries = result.items() if cls in DICTS else () if cls is set else enumerate(result)
            for key, element in list(islice(entries, width)):
                if (own := self._adopt(element, depth - 1, width, record=record and key == "id")) is not element:
                    result[key] = own  # what holds one of our copies is not cached
        elif cls is tuple:
            elements = [self._adopt(element, depth - 1, width) for element in result]
            return result if all(map(is_, elements, result)) else tuple(elements)
        elif _form_of(cls) in ("instance", "model"):
            self._adopt(result.__dict__, depth - 1, width, record=True)
        return result


class LendingWalk(Walk):
    """Copies every list, dict and model, so that library code cannot change the user's own."""

    def __init__(self, heap: Heap, *, carry: bool = False) -> None:
        super().__init__(heap, carry=carry)
        self.lent: list[tuple[Any, Any, Any]] = []  # a container, its content, and the copy
        self.copies = True

    def container(self, value: Any, cls: Any, depth: int) -> Any:
        now = super().container(value, cls, depth)
        if not self.copies or cls is set or cls not in CONTAINERS or type(now) is Unknown:
            return now  # a copy of a set has another order
        self.lent.append((value, now.copy(), twin := now.copy()))
        return twin

    def instance(self, value: Any, depth: int, slots: tuple[str, ...]) -> Any:
        copies = self.copies
        self.copies = copies and lookup(type(value), "__hash__") is not object.__hash__  # a copy would not equal it
        try:
            return super().instance(value, depth, slots)
        finally:
            self.copies = copies

    def changes(self) -> list[tuple[Any, Any]]:
        """Each container whose copy the library changed, with its new content."""
        return [
            (value, self.adopt(twin.copy()))
            for value, before, twin in self.lent
            if len(before) != len(twin)
            or not all(map(is_, before, twin))
            or (isinstance(twin, dict) and not all(map(is_, before.values(), twin.values())))
        ]


class NeedsWalk(Walk):
    """Only gathers the answers that a value waits for."""

    def foreign(self, value: Any, cls: type) -> Any:
        return value


class Settle(Walk):
    """Makes a step's results independent of the overlay, for the objects that the step made. Others stay."""

    checks_text = False
    within = NOTHING  # the needs of the unknown whose options or elements are being visited

    def visit(self, value: Any, depth: int) -> Any:
        heap = self.heap
        if heap.twins:
            value = heap.actual(value)
        if heap.many and (id(value) in heap.many or id(attributes_of(value)) in heap.many):
            return self._one_of_many(value, depth)
        if type(value) in _IMMUTABLE and not value:
            return value
        if _form_of(type(value)) == "model" and id(value.__dict__) not in heap.born:  # most of a long history
            return self.seen.setdefault(id(value), value)
        return Walk.visit(self, value, depth)

    def _one_of_many(self, value: Any, depth: int) -> Any:
        """An unknown for what stands for many objects, since later steps would take it for one."""
        if id(value) not in self.seen:
            self.seen[id(value)] = Unknown(type(value), self.within, plain=self.heap.is_plain(value))
            self.originals[id(value)] = value
            with suppress(TooMany):
                inside = [self.visit(one, depth + 1) for one in reachable(self.heap, [value])]
                self.heap.escaped.append(Escape(self.within, inside))
        return self.seen[id(value)]

    def unknown(self, value: Unknown) -> Any:
        if id(value) in self.seen:
            return self.seen[id(value)]
        self.seen[id(value)] = self.originals[id(value)] = value
        fields = value.fields
        if fields and id(fields) in self.heap.born:
            fields = {} if id(fields) in self.heap.many else self.visit(fields, 0)
        within, self.within = self.within, value.needs
        parts = self.each((value.item, value.options), 0) if value.options or value.item is not MISSING else None
        self.within = within
        if fields is not value.fields or parts is not None:
            item, options = parts or (value.item, value.options)
            self.seen[id(value)] = value.like(item=item, options=options, fields=fields)
        return self.seen[id(value)]

    def container(self, value: Any, cls: Any, depth: int) -> Any:
        ours = id(value) in self.heap.born or (issubclass(cls, tuple) and len(value) < 1000)
        return Walk.container(self, value, cls, depth) if ours else value

    def compound(self, value: Any, cls: Any, depth: int) -> Any:
        if issubclass(cls, tuple):
            return self.container(value, cls, depth)
        if (stands_in := issubclass(cls, StandIn)) or (id(value) in self.heap.born and has_slots(cls)):
            return Unknown(None if stands_in else cls, plain=False)  # its content ends with the step
        if cls in VIEWS:
            return Unknown(plain=self.heap.is_plain(viewed(value))) if id(viewed(value)) in self.heap.born else value
        fields = attributes_of(value)
        if fields is None or id(fields) not in self.heap.born:
            return value
        if type(now := self.visit(fields, depth)) is Unknown:
            return Unknown(cls, now.needs)
        return self.instance(value, depth, _MODEL_PARTS if issubclass(cls, BaseModel) else ())


@by_class
def _form_of(cls: type) -> str:
    if cls in VIEWS:
        return "view"
    if cls is frozenset or (issubclass(cls, tuple) and is_data(cls)):
        return "sequence"
    if is_atom(cls) or (issubclass(cls, (str, int, float, slice, BaseException)) and is_data(cls)):
        return "atom"
    if issubclass(cls, (StandIn, dict, list)) or not is_data(cls):
        return "foreign"
    if has_slots(cls) or not cls.__dictoffset__:
        return "slots"
    return "model" if issubclass(cls, BaseModel) else "instance"
