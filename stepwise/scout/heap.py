"""The scout's view of memory: the user's objects, under an overlay that takes every store.

    read(obj)   the overlay's content, else the pristine content, else the object itself
    write(obj)  a private copy, kept in the overlay

An instance is its `__dict__`, a module its globals, and a frame its variables. An undecided branch
runs each side from one snapshot and joins the results.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import compress, pairwise, repeat
from operator import is_not
from typing import Any, NamedTuple

from stepwise.scout.boxes import Box, box_of, refreshed
from stepwise.scout.footprints import EVERYTHING, Change, Footprint, overlaps, value_at
from stepwise.scout.kinds import CONTAINERS, DICTS, SCALARS, is_atom, is_data
from stepwise.scout.reach import TooMany, reachable
from stepwise.scout.values import MISSING, NOTHING, Needs, StandIn, Unknown, check_size

__all__ = ["EVERYTHING", "Escape", "Heap", "Pristine", "Snapshot", "Variables", "same"]

MAX_OPTIONS = 8
_BY_VALUE = SCALARS - {float}  # equal values of these classes cannot be told apart
Pristine = dict[int, tuple[Any, Any]]
# A key of the overlay. Its content has the needs of each unknown container that was given an element unlike its `item`.
MIXED: dict[Needs, bool] = {}


class Variables(dict[str, Any]):
    """A frame's names. One that a side of a branch leaves unbound cannot be used on that side."""


class Snapshot(NamedTuple):
    overlay: dict[int, Any]
    epoch: int


class Escape(NamedTuple):
    """Objects that any unknown with at least these needs may turn out to be, or to hold."""

    needs: Needs
    objects: list[Any]


class Heap:
    """One pass's overlay and what it knows of aliasing. It never changes a real object."""

    def __init__(self) -> None:
        self.overlay: dict[int, Any] = {}  # the current content of each container that was changed, by its id
        self.objects: dict[int, Any] = {}  # keeps ids from being reused
        self.born: dict[int, int] = {}  # what the current step made itself, and in which epoch
        self.owned: set[int] = set()  # content that no snapshot shares, so it may change in place
        self.epoch = 0  # counts snapshots and tracked blocks
        # What a running step's objects held before it began, since the real step changes them meanwhile.
        self.pristine: Pristine | None = None
        self.watched: dict[int, set[Any]] = {}  # the keys used of each step's state
        self.widen = False  # joins forget scalar options, so that a loop settles
        self.boxes: dict[int, Box] = {}  # by the id of the owner
        self.escaped: list[Escape] = []  # which objects an unknown may turn out to be
        self.many: set[int] = set()  # made in a loop of unknown length, so each stands for any number of objects
        self.shuffled: set[int] = set()  # sets whose copy in the overlay does not keep their order
        self.twins: dict[int, Any] = {}  # the real run's object, for one that the scout made in its place
        self.footprint: Footprint | None = None  # of the innermost code that is being tracked
        self.racing: dict[int, dict[Any, Change]] = {}  # what work that runs beside this code stores
        self.stored_at: dict[int, dict[Any, int]] | None = None  # while there is such work: the epoch of each store

    def new(self, obj: Any) -> Any:
        """Note that the scout made this container, so a store into it is no effect."""
        self.objects[id(obj)] = obj
        self.born[id(obj)] = self.epoch
        self.owned.add(id(obj))
        return obj

    def box(self, owner: Any) -> Box:
        """A dict that stands for what a cell, a class or an object with slots holds."""
        if (box := self.boxes.get(id(owner))) is None:
            box = self.boxes[id(owner)] = box_of(owner)
        return refreshed(box)

    def actual(self, obj: Any) -> Any:
        return self.twins.get(id(obj), obj) if self.twins else obj

    def read(self, obj: Any, key: Any = EVERYTHING) -> Any:
        """The content of a container, of which the caller uses only `key`, or nothing if that is MISSING."""
        if self.twins:
            obj = self.twins.get(id(obj), obj)
        at = id(obj)
        if at in self.overlay:
            content = self.overlay[at]
        else:
            content = self.pristine[at][1] if self.pristine and at in self.pristine else obj
        if key is MISSING:
            return content
        if at in self.watched:
            self.watched[at].add(key)
        if self.footprint and self.born.get(at, -1) < self.footprint.epoch:
            self.footprint.reads[at, key] = obj
        if at in self.racing and overlaps(key, self.racing[at]):
            return self.changed(content, self.racing[at].values())
        return content

    def write(self, obj: Any, key: Any = MISSING) -> Any:
        """The content of a container, to change in place at `key`. Without one, any key of a dict may change."""
        obj = self.actual(obj)
        at, content = id(obj), self.read(obj, MISSING)
        self.note_write(obj, key, content)
        if at in self.owned or type(content) is Unknown:
            return content
        check_size(len(content))
        if self.pristine is not None and content is obj and at not in self.born:
            self.pristine[at] = obj, _copy(obj)
        twin = _copy(content)
        if type(twin) is set and not _same_layout(twin, content):
            twin = set(list(content))  # noqa: C414
            self.shuffled.update(() if _same_layout(twin, content) else (at,))
        return self.replace(obj, twin)

    def note_lent(self, obj: Any) -> None:
        """Library code gets this object, and may look into it unseen. Only a plan's heap has to know."""

    def note_write(self, obj: Any, key: Any, content: Any) -> None:
        at = id(obj)
        tracked = self.footprint if self.footprint and self.born.get(at, -1) < self.footprint.epoch else None
        if tracked or self.stored_at is not None:
            for one in (key,) if key is not MISSING else content if isinstance(content, dict) else (EVERYTHING,):
                if tracked:
                    tracked.note_write(obj, one, content)
                if self.stored_at is not None:
                    self.stored_at.setdefault(at, {})[one] = self.epoch

    def replace(self, obj: Any, content: Any) -> Any:
        obj = self.actual(obj)
        if type(obj) is Box:
            self.boxes[id(obj.owner)] = obj
        self.objects[id(obj)] = obj
        self.overlay[id(obj)] = content
        self.owned.add(id(obj))
        return content

    @contextmanager
    def tracking(self) -> Iterator[Footprint]:
        """Record what the code that is evaluated in the block does with the objects that exist now."""
        self.epoch += 1
        outer, inner = self.footprint, Footprint(self.epoch)
        self.footprint = inner
        try:
            yield inner
        finally:
            self.footprint = outer
            if outer:
                outer.include(inner, self.born)

    def snapshot(self) -> Snapshot:
        self.owned = set()
        self.epoch += 1
        return Snapshot(dict(self.overlay), self.epoch - 1)

    def restore(self, snapshot: Snapshot) -> None:
        self.overlay = dict(snapshot.overlay)
        self.owned = set()

    def merge(self, outcomes: Sequence[tuple[Any, Snapshot]], needs: Needs) -> Any:
        """Set the heap to what is true after any of these outcomes, and return the join of their values."""
        self.restore(outcomes[0][1])
        if len(outcomes) == 1:
            return outcomes[0][0]
        snapshots = [snapshot for _, snapshot in outcomes]
        for at in _differing([snapshot.overlay for snapshot in snapshots]):
            before = self.pristine[at][1] if self.pristine and at in self.pristine else self.objects[at]
            born = self.born.get(at, -1)
            contents = [s.overlay.get(at, before) for s in snapshots if s.epoch >= born or at in s.overlay]
            merged, *others = {id(content): content for content in contents}.values()
            for content in others:
                merged = self._join_content(merged, content, needs)
            self.overlay[at] = merged
        return self.join([value for value, _ in outcomes], needs)

    def join(self, values: Iterable[Any], needs: Needs = NOTHING) -> Any:
        """One value that stands for any of these."""
        found: dict[object, Any] = {}
        absent = False
        for value in values:
            unknown = type(value) is Unknown
            if unknown:
                needs, absent = needs | value.needs, absent or value.absent
            for option in value.options if unknown and value.options else (value,):
                if option is MISSING:
                    absent = True
                else:
                    found.setdefault((cls, option) if (cls := type(option)) in _BY_VALUE else id(option), option)
        distinct = list(found.values())
        if len(distinct) <= 1 and not absent:
            return distinct[0] if distinct else Unknown(None, needs)
        kinds = {option.kind if type(option) is Unknown else type(option) for option in distinct}
        kind = kinds.pop() if len(kinds) == 1 else None
        plain = all(map(self.is_plain, distinct))
        shapeless = [o for o in distinct if type(o) in SCALARS or (type(o) is Unknown and not o.fields)]
        vague = len(shapeless) == len(distinct) and (self.widen or any(type(o) is Unknown for o in distinct))
        if vague or len(distinct) > MAX_OPTIONS:
            items = [o.item for o in distinct if type(o) is Unknown and o.item is not MISSING]
            item = self.join(items, needs) if len(items) == len(distinct) else MISSING
            self.escape(distinct, needs)
            return Unknown(kind, needs, plain=plain, item=item, absent=absent)
        return Unknown(kind, needs, plain=plain, options=tuple(distinct), absent=absent)

    def escape(self, values: Iterable[Any], needs: Needs = NOTHING) -> None:
        """From here on, an unknown with these needs may be any object in these values."""
        values = [v for v in values if type(v) not in SCALARS and v is not MISSING and not _is_bare(v)]
        try:
            objects = reachable(self, values) if values else None
        except TooMany:
            objects = values
        if objects:
            self.escaped.append(Escape(needs, objects))

    def item_of(self, container: Unknown) -> Any:
        """What stands for each element of an unknown container, or MISSING if nothing is known of them."""
        item, needs = container.item, container.needs
        if item is MISSING or (_is_anything(item) and needs <= item.needs):
            return item
        if any(one <= needs or needs <= one for one in self.overlay.get(id(MIXED), ())):
            return self.join([item, Unknown(None, needs)])
        return item

    def blurred(self, content: Any, needs: Needs, *added: Any) -> Unknown:
        """A container of unknown size, holding what `content` holds and perhaps `added`."""
        if type(content) is Unknown:
            kind, needs, item = content.kind, needs | content.needs, self.item_of(content)
            elements = [Unknown(plain=content.plain) if item is MISSING else item]
        else:
            kind, elements = type(content), list(content.values() if isinstance(content, dict) else content)
        item = self.join([*elements, *added], needs)
        return Unknown(kind, needs, plain=self.is_plain(item), item=item)

    def vague(self, values: Sequence[Any], needs: Needs = NOTHING) -> Any:
        """Any of these values, or other data. Objects with behaviour stay options, to be evaluated in use."""
        if values[0] is not MISSING and all(_identical(value, values[0]) for value in values):
            return values[0]
        there = [value for value in values if value is not MISSING]
        if not all(map(self.is_plain, there)):
            return self.join(values, needs)
        unknowns = [value for value in there if type(value) is Unknown]
        needs = needs.union(*(value.needs for value in unknowns))
        kinds = {value.kind if type(value) is Unknown else type(value) for value in there} - {type(None)}
        kind = kinds.pop() if len(kinds) == 1 and not any(value is None for value in there) else None
        self.escape(there, needs)
        return Unknown(kind, needs, absent=len(there) < len(values) or any(value.absent for value in unknowns))

    def changed(self, content: Any, changes: Iterable[Change]) -> Any:
        """A container's content where these stores may or may not have happened."""
        content = content if type(content) is Unknown else _copy(content)
        for _, key, value in changes:
            if key is EVERYTHING or type(content) is Unknown or (type(content) is list and key >= len(content)):
                content = self.blurred(content, NOTHING, value)
            else:
                content[key] = self.vague([value_at(content, key), value])
        return content

    def is_plain(self, value: Any, depth: int = 4) -> bool:
        """Whether no use of the value can run the user's code. Large containers are sampled."""
        cls = type(value)
        if cls in SCALARS:
            return True
        if cls is Unknown:
            return bool(value.plain)
        if cls in CONTAINERS or cls is tuple or cls is frozenset:
            content = self.read(value, MISSING)
            if type(content) is Unknown:
                return content.plain
            elements = content.values() if cls in DICTS else content
            return not depth or all(self.is_plain(e, depth - 1) for e, _ in zip(elements, range(32), strict=False))
        return not issubclass(cls, StandIn) and (is_atom(cls) or is_data(cls))

    def _join_content(self, one: Any, other: Any, needs: Needs) -> Any:
        if one is other:
            return one
        if isinstance(one, dict) and isinstance(other, dict):
            merged = _copy(one)
            for key in {**one, **other}:
                a, b = one.get(key, MISSING), other.get(key, MISSING)
                if a is not b:
                    unbound = type(one) is Variables and (a is MISSING or b is MISSING)
                    merged[key] = (b if a is MISSING else a) if unbound else self.join([a, b], needs)
            for key, rival in zip((k for k in one if k in other), (k for k in other if k in one), strict=True):
                if key != rival and type(one) is not Variables:  # a key that may be absent has no fixed place either
                    merged[key] = self.join([merged[key], MISSING], needs)
            return merged
        if type(one) is type(other) is list and len(one) == len(other):
            return [a if a is b else self.join([a, b], needs) for a, b in zip(one, other, strict=True)]
        if type(one) is type(other) is set and list(one) == list(other):
            return one
        if type(one) is type(other) is Unknown and (joined := _joined_if_opaque(one, other, needs)) is not None:
            return joined
        if type(other) is Unknown:
            return self.blurred(one, needs | other.needs, self.blurred(other, needs).item)
        return self.blurred(one, needs, *(other.values() if isinstance(other, dict) else other))


def _differing(overlays: list[dict[int, Any]]) -> set[int]:
    """The containers whose content is not the same object in all of these. Most are untouched by any one branch."""
    found: set[int] = set()
    for one, other in pairwise(overlays):
        found.update(compress(one, map(is_not, one.values(), map(other.get, one, repeat(MISSING)))))
        found.update(other.keys() - one.keys())
    return found


def _joined_if_opaque(one: Unknown, other: Unknown, needs: Needs) -> Unknown | None:
    """The join of two containers of whose elements nothing is known, as after code that was not evaluated.

    It is one of the two wherever that will do, so that later joins find nothing changed.
    """
    items = [each.item for each in (one, other) if each.item is not MISSING]
    if not all(map(_is_anything, items)):
        return None
    needs = needs.union(one.needs, other.needs, *(item.needs for item in items))
    plain = all((each if each.item is MISSING else each.item).plain for each in (one, other))
    for each in one, other:
        as_vague = each.item is not MISSING and each.needs == each.item.needs == needs
        if as_vague and each.kind is one.kind and each.plain == each.item.plain == plain:
            return each
    return Unknown(one.kind, needs, plain=plain, item=Unknown(None, needs, plain=plain))


def _is_anything(value: Any) -> bool:
    return _is_bare(value) and value.kind is None and not value.absent


def _is_bare(value: Any) -> bool:
    return type(value) is Unknown and value.item is MISSING and not value.options and not value.fields


def _copy(content: Any) -> Any:
    return Variables(content) if type(content) is Variables else content.copy()


def _same_layout(one: set[Any], other: set[Any]) -> bool:
    return sys.getsizeof(one) == sys.getsizeof(other) and list(one) == list(other)


def _identical(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and type(a) in _BY_VALUE and a == b)


def same(a: Any, b: Any, fields: Callable[[Any], dict[str, Any]] = vars, depth: int = 12) -> bool:
    """Whether evaluating a step on `a` or on `b` must come to the same thing. It may say no in doubt.

    `fields` gives the attributes of an instance that matter.
    """
    cls, depth = type(a), depth - 1
    if a is b:
        return True
    if cls is not type(b) or depth < 0:
        return False
    if cls in SCALARS:
        return bool(a == b)
    if cls is Unknown:
        alike = (a.kind, a.needs, a.plain, a.absent) == (b.kind, b.needs, b.plain, b.absent)
        named = type(a.fields.get("id")) is not Unknown or a.fields["id"] is b.fields.get("id")
        return alike and named and same((a.item, a.options, a.fields), (b.item, b.options, b.fields), fields, depth)
    if cls in (list, tuple):
        return len(a) == len(b) <= 1000 and all(same(x, y, fields, depth) for x, y in zip(a, b, strict=True))
    if cls in (dict, Variables):
        return len(a) <= 1000 and list(a) == list(b) and all(same(v, b[k], fields, depth) for k, v in a.items())
    return is_data(cls) and hasattr(a, "__dict__") and same(fields(a), fields(b), fields, depth)
