"""The scout's view of memory: the user's objects, under an overlay that takes every store.

    read(obj)   the overlay's content, else the pristine content, else the object itself
    write(obj)  a private copy, kept in the overlay

An instance is its `__dict__`, a module its globals, and a frame its variables. An undecided branch
runs each side from one snapshot and joins the results.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from stepwise.scout.kinds import CONTAINERS, DICTS, SCALARS, is_atom, is_data
from stepwise.scout.values import MISSING, NOTHING, Needs, Own, Unknown, check_size

MAX_OPTIONS = 8
EVERYTHING = "*everything*"
Pristine = dict[int, tuple[Any, Any]]


class Variables(dict[str, Any]):
    """A frame's names. One that a side of a branch leaves unbound cannot be used on that side."""


class Snapshot(NamedTuple):
    overlay: dict[int, Any]
    epoch: int


class Heap:
    def __init__(self) -> None:
        self.overlay: dict[int, Any] = {}
        self.objects: dict[int, Any] = {}  # keeps ids from being reused
        self.born: dict[int, int] = {}  # what the current step made itself, and in which epoch
        self.owned: set[int] = set()  # content that no snapshot shares, so it may change in place
        self.epoch = 0
        # What a running step's objects held before it began, since the real step changes them as we read.
        self.pristine: Pristine | None = None
        self.watched: dict[int, set[Any]] = {}  # the keys read from each step's state
        self.widen = False

    def new(self, obj: Any) -> Any:
        """Note that the scout made this container, so a store into it is no effect."""
        self.objects[id(obj)] = obj
        self.born[id(obj)] = self.epoch
        self.owned.add(id(obj))
        return obj

    def read(self, obj: Any, key: Any = EVERYTHING) -> Any:
        """The content of a container, of which the caller uses only `key`."""
        at = id(obj)
        if at in self.watched:
            self.watched[at].add(key)
        if at in self.overlay:
            return self.overlay[at]
        if self.pristine and at in self.pristine:
            return self.pristine[at][1]
        return obj

    def write(self, obj: Any) -> Any:
        """The content of a container, to change in place."""
        at = id(obj)
        content = self.read(obj, MISSING)
        if at in self.owned or type(content) is Unknown:
            return content
        check_size(len(content))
        if self.pristine is not None and content is obj and at not in self.born:
            self.pristine[at] = obj, _copy(obj)
        return self.replace(obj, _copy(content))

    def replace(self, obj: Any, content: Any) -> Any:
        self.objects[id(obj)] = obj
        self.overlay[id(obj)] = content
        self.owned.add(id(obj))
        return content

    def snapshot(self) -> Snapshot:
        self.owned = set()
        self.epoch += 1
        return Snapshot(dict(self.overlay), self.epoch - 1)

    def restore(self, snapshot: Snapshot) -> None:
        self.overlay = dict(snapshot.overlay)
        self.owned = set()

    def merge(self, outcomes: Sequence[tuple[Any, Snapshot]], needs: Needs) -> Any:
        """Become what is true after any of these outcomes, and give the join of their values."""
        self.restore(outcomes[0][1])
        if len(outcomes) == 1:
            return outcomes[0][0]
        snapshots = [snapshot for _, snapshot in outcomes]
        for at in {at for snapshot in snapshots for at in snapshot.overlay}:
            before = self.pristine[at][1] if self.pristine and at in self.pristine else self.objects[at]
            contents = [s.overlay.get(at, before) for s in snapshots if s.epoch >= self.born.get(at, -1)]
            merged = contents[0]
            for content in contents[1:]:
                merged = self._join_content(merged, content, needs)
            self.overlay[at] = merged
        return self.join([value for value, _ in outcomes], needs)

    def join(self, values: Iterable[Any], needs: Needs = NOTHING) -> Any:
        """One value that stands for any of these."""
        distinct: list[Any] = []
        absent = False
        for value in values:
            unknown = type(value) is Unknown
            if unknown:
                needs, absent = needs | value.needs, absent or value.absent
            for option in value.options if unknown and value.options else (value,):
                if option is MISSING:
                    absent = True
                elif not any(_identical(option, other) for other in distinct[: MAX_OPTIONS + 1]):
                    distinct.append(option)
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
            return Unknown(kind, needs, plain=plain, item=item, absent=absent)
        return Unknown(kind, needs, plain=plain, options=tuple(distinct), absent=absent)

    def blurred(self, content: Any, needs: Needs, *added: Any) -> Unknown:
        """A container of unknown size, holding what `content` holds and perhaps `added`."""
        if type(content) is Unknown:
            kind, needs = content.kind, needs | content.needs
            elements = [Unknown(plain=content.plain) if content.item is MISSING else content.item]
        else:
            kind, elements = type(content), list(content.values() if isinstance(content, dict) else content)
        item = self.join([*elements, *added], needs)
        return Unknown(kind, needs, plain=self.is_plain(item), item=item)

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
        return not issubclass(cls, Own) and (is_atom(cls) or is_data(cls))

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
            return merged
        if type(one) is type(other) is list and len(one) == len(other):
            return [a if a is b else self.join([a, b], needs) for a, b in zip(one, other, strict=True)]
        if type(one) is type(other) is set and one == other:
            return one
        if type(other) is Unknown:
            return self.blurred(one, needs | other.needs, self.blurred(other, needs).item)
        return self.blurred(one, needs, *(other.values() if isinstance(other, dict) else other))


def _copy(content: Any) -> Any:
    return Variables(content) if type(content) is Variables else content.copy()


def _identical(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and type(a) in SCALARS and type(a) is not float and a == b)


def same(a: Any, b: Any, fields: Callable[[Any], dict[str, Any]] = vars, depth: int = 12) -> bool:
    """Whether reading a step on `a` or on `b` must come to the same thing. It may say no in doubt.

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
        return len(a) == len(b) <= 1000 and all(same(v, b.get(k, MISSING), fields, depth) for k, v in a.items())
    return is_data(cls) and hasattr(a, "__dict__") and same(fields(a), fields(b), fields, depth)
