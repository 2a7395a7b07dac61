"""Lists, dicts and sets, whose elements or whole content may be unknown."""

from __future__ import annotations

import operator
from collections import Counter, defaultdict, deque
from enum import Enum
from types import MappingProxyType
from typing import Any

from stepwise.scout import attributes, calling, iteration, operators
from stepwise.scout.kinds import CONTAINERS, DICTS, LISTS, SCALARS, is_atom, lookup, overrides
from stepwise.scout.reader import Reader
from stepwise.scout.values import HARMLESS, MISSING, NotUnderstood, Pending, Raised, Unknown, check_size

_PLACED = {"append", "appendleft", "add", "insert"}
_TAKING = {"pop", "popleft", "popitem"}
CHANGES = _PLACED | _TAKING | {
    "clear", "reverse", "rotate", "remove", "discard", "extendleft", "move_to_end", "subtract",
    "difference_update", "intersection_update", "symmetric_difference_update",
}  # fmt: skip


def sized(r: Reader, container: Any) -> Any:
    """The content, or an unknown if even its size is not known."""
    content = r.heap.read(container)
    if isinstance(content, dict) and (unsure := [v for v in content.values() if type(v) is Unknown and v.absent]):
        return r.heap.blurred(content, r.needs(unsure))
    return content


def element_of(container: Unknown) -> Any:
    if container.item is not MISSING:
        return container.item
    if container.fields is HARMLESS:
        return container
    return Unknown(str if container.kind is str else None, container.needs, plain=container.plain)


def hashable(r: Reader, key: Any) -> Any:
    """The key, if a real dict may hold it; else an unknown."""
    cls = type(key)
    if cls in SCALARS or cls is Unknown or is_atom(cls):
        return key
    if lookup(cls, "__hash__") in (object.__hash__, type.__hash__, Enum.__hash__, str.__hash__):
        return key
    try:
        real = r.real(key)
    except Pending as pending:
        return Unknown(None, pending.needs)
    r.attempt(hash, real)
    return real


def find(r: Reader, mapping: Any, key: Any) -> Any:
    """A dict's value: MISSING if the key is not there, an `absent` unknown if it may not be."""
    key = hashable(r, key)
    if type(key) is Unknown:
        content = r.heap.read(mapping)
        if type(content) is not Unknown and not content:
            return MISSING
    else:
        content = r.heap.read(mapping, key)
        if type(content) is not Unknown:
            return content.get(key, MISSING)
    blurred = r.heap.blurred(content, r.needs(key))
    return r.heap.join([blurred.item, MISSING], blurred.needs)


def present(r: Reader, value: Any, default: Any = MISSING) -> Any:
    """A value that `find` gave, with `default` for where it is not there."""
    if value is MISSING:
        return default
    if type(value) is not Unknown or not value.absent:
        return value
    r.risks += default is MISSING
    there = Unknown(value.kind, value.needs, plain=value.plain, item=value.item, options=value.options)
    return there if default is MISSING else r.heap.join([there, default], value.needs)


def get_item(r: Reader, container: Any, key: Any) -> Any:
    cls = type(container)
    if cls in DICTS:
        return _dict_item(r, container, key)
    if cls is MappingProxyType:
        return _dict_item(r, container.copy(), key)
    if cls is Unknown and container.options:
        return r.each(container, lambda option: get_item(r, option, key))
    if (result := operators.hook(r, container, "__getitem__", key)) is not MISSING:
        return result
    content = r.heap.read(container) if cls in LISTS else container
    if type(content) is Unknown:
        if not content.plain and content.item is MISSING:
            raise NotUnderstood("an item of a value of unknown type")
        if type(key) is slice or (type(key) is Unknown and key.kind is slice):
            return Unknown(content.kind, r.needs(content, key), plain=content.plain, item=content.item)
        r.risks += 1
        if content.item is not MISSING or content.fields is HARMLESS:
            return element_of(content)
        return r.heap.join([element_of(content), Unknown(None, r.needs(key))])
    if cls in LISTS or issubclass(cls, tuple):
        if type(key) is Unknown:
            r.risks += 1
            blurred = r.heap.blurred(content, key.needs)
            return blurred if key.kind is slice else blurred.item
        part = r.attempt(operator.getitem, content, r.real(key))
        return r.heap.new(part) if type(key) is slice and type(part) is list else part
    if cls is str and type(key) in (int, slice):
        return r.attempt(operator.getitem, container, key)
    if issubclass(cls, type) and overrides(container, "__class_getitem__"):
        return calling.method(r, container, "__class_getitem__", key)
    if issubclass(cls, type) or is_atom(cls):  # as in `list[str]` and `Literal["a"]`
        try:
            return r.attempt(operator.getitem, container, r.real(key, carry=True))
        except Pending as pending:
            r.risks += 1
            return Unknown(str if cls is str else None, pending.needs)
    return r.native(operator.getitem, [container, key], {})


def _dict_item(r: Reader, mapping: Any, key: Any) -> Any:
    value = find(r, mapping, key)
    lacking = value is MISSING or (type(value) is Unknown and value.absent)
    if lacking and type(mapping) is Counter:
        return present(r, value, 0)
    if lacking and type(mapping) is defaultdict and mapping.default_factory is not None:
        value = present(r, value, calling.call(r, mapping.default_factory, [], {}))
        set_item(r, mapping, key, value)
        return value
    if value is MISSING:
        raise Raised(KeyError(key))
    return present(r, value)


def set_item(r: Reader, container: Any, key: Any, value: Any) -> None:
    """Store a value, or delete the key if it is MISSING."""
    cls = type(container)
    if cls is Unknown and container.options:
        r.each(container, lambda option: set_item(r, option, key, value))
    elif cls is Unknown and container.kind in (None, *CONTAINERS) and container.plain:
        r.store_blindly(container)
    elif cls not in CONTAINERS:
        method = "__delitem__" if value is MISSING else "__setitem__"
        calling.call(r, attributes.get(r, container, method), [key] if value is MISSING else [key, value], {})
    else:
        key = hashable(r, key) if cls in DICTS else key
        if type(key) is slice and value is not MISSING:
            value = iteration.items(r, value)
        if value is MISSING and cls in DICTS and type(key) is not Unknown:
            r.heap.read(container, key)
        content = r.store(container)
        if Unknown in (type(key), type(content)) or (type(key) is slice and type(value) is Unknown):
            blur(r, container, key, *([] if value is MISSING else [value]))
        elif value is MISSING:
            r.attempt(operator.delitem, content, key)
        else:
            r.attempt(operator.setitem, content, key, value)


def blur(r: Reader, container: Any, why: Any, *added: Any) -> Unknown:
    """From here on the container's content is unknown."""
    r.store(container)
    blurred = r.heap.blurred(r.heap.read(container), r.needs(why), *added)
    r.heap.replace(container, blurred)
    return blurred


def assign(r: Reader, container: Any, other: Any) -> None:
    """Give a container the content of another."""
    r.store(container)
    content = r.heap.read(other)
    r.heap.replace(container, content if type(content) is Unknown else content.copy())


def emptied(container: Any) -> Any:
    """An empty container like this one."""
    if type(container) is defaultdict:
        return defaultdict(container.default_factory)
    return deque(maxlen=container.maxlen) if type(container) is deque else type(container)()


def append(r: Reader, sequence: Any, element: Any) -> None:
    if type(content := r.store(sequence)) is Unknown:
        blur(r, sequence, None, element)
    else:
        content.append(element)


def extend(r: Reader, container: Any, iterable: Any) -> None:
    elements = iteration.items(r, iterable)
    if isinstance(elements, Unknown):
        blur(r, container, elements, element_of(elements))
    elif type(container) is set or type(r.heap.read(container)) is Unknown:
        for element in elements:
            change(r, container, "add" if type(container) is set else "append", [element], {})
    else:
        r.store(container).extend(elements)
        check_size(len(r.heap.read(container)))


def update(r: Reader, mapping: Any, other: Any) -> None:
    if type(other) is Unknown and other.options:
        r.each(other, lambda option: update(r, mapping, option))
        return
    content = r.heap.read(other) if type(other) in DICTS else other
    if type(content) is Unknown:
        blur(r, mapping, content, element_of(content))
    elif type(other) in DICTS:
        check_size(len(content))
        for key, value in list(content.items()):
            if type(value) is Unknown and value.absent:
                value = r.heap.join([present(r, value), find(r, mapping, key)], value.needs)
            set_item(r, mapping, key, value)
    elif lookup(type(other), "keys") is not MISSING:
        keys = calling.call(r, attributes.get(r, other, "keys"), [], {})
        iteration.for_each(r, keys, lambda key: set_item(r, mapping, key, get_item(r, other, key)))
    else:
        iteration.for_each(r, other, lambda pair: set_item(r, mapping, *iteration.unpack(r, pair, 2)))


def change(r: Reader, container: Any, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """A method that changes a container without looking into the element that it places."""
    placed = args[-1:] if name in _PLACED and name != "add" else []
    try:
        rest = r.real(args[: len(args) - len(placed)])
        if name == "remove" and type(container) in LISTS:
            name, rest = "__delitem__", [r.attempt(r.real(container).index, *rest)]
        if name == "clear":
            r.store(container)
            r.heap.replace(container, emptied(container))
            return None
        if type(sized(r, container) if name == "popitem" else r.heap.read(container)) is not Unknown:
            return r.attempt(getattr(r.store(container), name), *rest, *placed, **kwargs)
    except Pending:
        pass
    r.risks += name not in _PLACED
    blurred = blur(r, container, args[: len(args) - len(placed)], *(args[-1:] if name in _PLACED else []))
    if name == "popitem":
        return Unknown(None, blurred.needs), blurred.item
    return blurred.item if name in _TAKING else None


def combine(r: Reader, name: str, left: Any, right: Any) -> Any:
    """`+`, `*` and `|` where they only rearrange elements; MISSING for any other operation."""
    a, b = operators.kind_of(r, left), operators.kind_of(r, right)
    if name == "or" and a is dict and b is dict:
        merged = r.heap.new({})
        update(r, merged, left)
        update(r, merged, right)
        return merged
    if name == "add" and (kind := a or b) in (list, tuple, deque) and b in (kind, None):
        joined = r.heap.new([])
        extend(r, joined, left)
        extend(r, joined, right)
        return joined if kind is list else build(r, kind, joined)
    sequence, times = (left, right) if a in (list, tuple) else (right, left)
    repeats = name == "mul" and type(sequence) in (list, tuple) and type(times) in (int, bool)
    if repeats and not isinstance(elements := iteration.items(r, sequence), Unknown):
        check_size(len(elements) * times)
        return build(r, type(sequence), elements * times)
    return MISSING


def build(r: Reader, kind: Any, iterable: Any) -> Any:
    """A new list, tuple, deque or set of these elements."""
    elements = iteration.items(r, iterable)
    if not isinstance(elements, Unknown) and kind in (set, frozenset):
        elements = [hashable(r, element) for element in elements]
        if any(type(element) is Unknown for element in elements):
            elements = r.heap.blurred(elements, r.needs(elements))
    if not isinstance(elements, Unknown):
        return r.heap.new(kind(elements)) if kind in CONTAINERS else kind(elements)
    unknown = Unknown(kind, elements.needs, plain=elements.plain, item=elements.item)
    if kind not in CONTAINERS:
        return unknown
    r.heap.replace(made := r.heap.new(kind()), unknown)  # it has an identity, so stores into it are tracked
    return made
