"""Going through a collection or an iterator, without ever advancing one of the user's."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from types import MappingProxyType
from typing import Any

from pydantic import BaseModel

from stepwise.scout import calling, containers, operators
from stepwise.scout.kinds import CONTAINERS, DICTS, LISTS, VIEWS, is_data
from stepwise.scout.reader import Reader
from stepwise.scout.values import MISSING, Facade, Lazy, NotUnderstood, Raised, Unknown, check_size

Consume = Callable[[Any], None]
_FIXED = frozenset({tuple, frozenset, str, bytes, range, MappingProxyType}) | VIEWS


class _FromConsumer(BaseException):
    """An exception of the loop's body, which the generator's own `try` must not catch."""

    def __init__(self, raised: Raised, owner: object) -> None:
        self.raised = raised
        self.owner = owner


def for_each(r: Reader, iterable: Any, consume: Consume, place: str | None = None) -> None:
    """Hand each element to `consume`. For an unknown number, that happens in doubt, on a stand-in."""
    cls = type(iterable)
    if cls is Lazy:
        return _drain(r, iterable, consume)
    if cls is Unknown and iterable.options:
        r.each(iterable, lambda option: for_each(r, option, consume))
        return None
    content = containers.sized(r, iterable) if cls in CONTAINERS else iterable
    if type(content) is Unknown:
        return _unknown_laps(r, content, consume, place)
    if cls not in CONTAINERS and cls not in _FIXED:
        return for_each(r, _iterator_of(r, iterable), consume, place)
    check_size(len(content))
    if place:
        r.decided(place, len(content))
    for element in _live(r, iterable, consume) if cls in LISTS else list(content):
        r.spend()
        consume(element)
    return None


def _live(r: Reader, sequence: Any, consume: Consume) -> Iterator[Any]:
    """A list's elements, including those that the loop itself adds."""
    index = 0
    while type(content := r.heap.read(sequence)) is not Unknown:
        if index >= len(content):
            return
        yield content[index]
        index += 1
    _unknown_laps(r, content, consume, None)


def _unknown_laps(r: Reader, content: Unknown, consume: Consume, place: str | None) -> None:
    if not content.plain and content.item is MISSING:
        r.effect("not-understood", "it goes through a value of unknown type")
    keyed = content.kind in DICTS
    element = Unknown(None, content.needs) if keyed else containers.element_of(content)
    laps = r.likely(place) if place else MISSING
    if type(laps) is int:
        for _ in range(laps):
            consume(element)
    else:
        r.repeat(content, lambda: consume(element))


def _iterator_of(r: Reader, iterable: Any) -> Any:
    cls = type(iterable)
    if issubclass(cls, Facade):
        return calling.method(r, iterable, "__iter__")
    for name in ("__iter__", "__aiter__"):
        if (result := operators.hook(r, iterable, name)) is not MISSING and result is not iterable:
            return result
    if issubclass(cls, tuple) and is_data(cls):
        return tuple(iterable)
    if issubclass(cls, BaseModel):
        return tuple(r.heap.read(vars(iterable)).items())
    if cls.__module__ == "enum" or (issubclass(cls, str) and is_data(cls)):
        return r.attempt(tuple, iterable)
    if cls in (int, float, bool, type(None)):
        raise operators.type_error(f"'{cls.__name__}' object is not iterable")
    raise NotUnderstood(f"going through a {cls.__name__}")


def _drain(r: Reader, lazy: Lazy, consume: Consume) -> None:
    state = r.heap.read(lazy.state)
    skip = state["taken"]
    if state["ended"] is True:
        return
    if type(skip) is Unknown or type(state["ended"]) is Unknown or (skip and not lazy.repeatable):
        if not lazy.repeatable:
            raise NotUnderstood("a generator that was left part of the way through")
        r.repeat(Unknown(), lambda: lazy.push(consume))
        return
    seen = 0

    def forward(element: Any) -> None:
        nonlocal seen
        seen += 1
        if seen > skip:
            r.heap.write(lazy.state)["taken"] = Unknown(int) if len(r.doubts) > doubts else seen
            try:
                consume(element)
            except Raised as raised:
                raise _FromConsumer(raised, forward) from None

    doubts = len(r.doubts)
    try:
        lazy.push(forward)
    except _FromConsumer as escaped:
        if escaped.owner is not forward:
            raise
        raise escaped.raised from None
    r.heap.write(lazy.state)["ended"] = True


def items(r: Reader, iterable: Any) -> list[Any] | Unknown:
    """All the elements, or an unknown list."""
    content = r.heap.read(iterable) if type(iterable) is list else iterable
    if type(content) in (list, tuple):
        check_size(len(content))
        r.spend(len(content) // 64)
        return list(content)
    if type(content) is Unknown and not content.options and content.plain:
        item = MISSING if content.kind in DICTS else containers.element_of(content)
        return Unknown(list, content.needs, item=item)
    gathered = r.heap.new([])
    with r.using(gathering=(*r.gathering, id(gathered), id(iterable.state) if type(iterable) is Lazy else 0)):
        for_each(r, iterable, partial(containers.append, r, gathered))
    content = r.heap.read(gathered)
    return content if type(content) is Unknown else list(content)


def unpack(r: Reader, iterable: Any, count: int, star: int | None = None) -> list[Any]:
    """The values for `count` targets, of which the one at `star` takes the rest."""
    elements = items(r, iterable)
    if isinstance(elements, Unknown):
        r.risks += 1
        return [
            containers.build(r, list, elements) if i == star else containers.element_of(elements) for i in range(count)
        ]
    spare = len(elements) - count
    if spare < -1 or (star is None and spare):
        raise Raised(ValueError(f"expected {count} values to unpack, got {len(elements)}"))
    if star is None:
        return elements
    return [*elements[:star], r.heap.new(elements[star : star + spare + 1]), *elements[star + spare + 1 :]]


def lazy_over(r: Reader, iterable: Any) -> Lazy:
    """`iter(iterable)`."""
    if type(iterable) is Lazy:
        return iterable
    return new_lazy(r, lambda consume: for_each(r, iterable, consume), repeatable=True)


def new_lazy(r: Reader, push: Callable[[Consume], None], *, repeatable: bool = False) -> Lazy:
    lazy = Lazy(push, repeatable)
    r.heap.new(lazy.state)
    return lazy
