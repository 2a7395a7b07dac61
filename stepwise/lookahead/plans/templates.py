"""Templates: a value of a plan's pass, copied so that each run can make it anew with its own values inside."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from stepwise.libraries.handlers import Handlers
from stepwise.lookahead.plans.formulas import Formula, FormulaEvaluator, Template
from stepwise.lookahead.plans.guards import WatchedHeap
from stepwise.scout import objects
from stepwise.scout.concrete import rebuilt
from stepwise.scout.kinds import CONTAINERS, SCALARS, attributes_of, has_slots, is_data
from stepwise.scout.reach import reachable, records_of
from stepwise.scout.values import MISSING, Bound, Needs, StandIn, Unknown

MAX_DEPTH = 12


class Derivation(NamedTuple):
    formula: Formula
    needs: Needs
    subject: Any  # kept, so that its id is not used again
    aliases: tuple[tuple[int, int], ...] = ()  # the id and version of each container that it may be, or may hold


@dataclass(frozen=True, slots=True)
class _Fixed:
    """The template of a value that is the same in every run. A container's template copies these without a call."""

    value: Any

    def __call__(self, r: FormulaEvaluator) -> Any:
        return self.value


def _filled(fixed: Any, parts: Iterable[tuple[Any, Template]]) -> Template:
    """The template of a copy of `fixed`, a list or a dict, with the value of each part under its key."""
    varying: list[tuple[Any, Template]] = []
    for key, part in parts:
        fixed[key] = part.value if type(part) is _Fixed else None
        varying += [] if type(part) is _Fixed else [(key, part)]

    def make(r: FormulaEvaluator) -> Any:
        made = fixed.copy()
        for key, part in varying:
            made[key] = part(r)
        return made

    return make


class Templates:
    """Makes the templates of one pass. `derivations` holds the formula of each value that has one, by its id."""

    def __init__(self, heap: WatchedHeap) -> None:
        self.heap = heap
        self.derivations: dict[int, Derivation] = {}
        self._holders: dict[int, tuple[bool, Any]] = {}

    def derive(self, value: Any, formula: Formula, needs: Needs) -> None:
        self.derivations[id(value)] = Derivation(formula, needs, value)

    def derive_computed(self, value: Unknown, formula: Formula) -> None:
        """A formula computes on copies, so it does not see a later store into an object that its value may share."""
        heap, places = self.heap, set[int]()
        if value.kind not in SCALARS:
            escaped = [one for needs, found in heap.escaped if needs <= value.needs for one in found]
            for one in (*escaped, *reachable(heap, [value])):
                places.update(map(id, (one, *records_of(heap, one))))
        heap.aliased |= places
        aliases = tuple((place, heap.versions[place]) for place in places)
        self.derivations[id(value)] = Derivation(formula, value.needs, value, aliases)

    def of(self, value: Any, depth: int = MAX_DEPTH) -> Template:
        cls: Any = type(value)
        if cls in SCALARS or value is MISSING:
            return _Fixed(value)
        if id(value) in self.derivations or cls is Unknown:
            return self._derived(value)
        if cls is Handlers:
            return self._built(Handlers, [self.each(value.handlers, depth)])
        if cls is Bound:
            return self._built(Bound, [self.of(part, depth) for part in (value.function, value.args, value.kwargs)])
        if issubclass(cls, StandIn) or not depth:
            return lambda r: Unknown(plain=False)
        if not self._is_the_scouts(value):
            return lambda r: r.values.twins.get(id(value), value)
        if issubclass(cls, tuple):
            if cls is tuple and SCALARS.issuperset(map(type, value)):
                return _Fixed(value)
            elements = self.each(value, depth)
            return lambda r: tuple.__new__(cls, elements(r))
        make = self._container(value, depth) if cls in CONTAINERS else self._instance(value, depth)
        key = id(value), self.heap.versions[id(value)]  # two names for one object must get one copy
        return lambda r: r.copies[key] if key in r.copies else r.copies.setdefault(key, make(r))

    def each(self, values: Iterable[Any], depth: int = MAX_DEPTH) -> Template:
        """The template of a new list of these values."""
        parts = [self.of(value, depth - 1) for value in values]
        return _filled([None] * len(parts), enumerate(parts))

    def mapping(self, values: dict[Any, Any], depth: int = MAX_DEPTH) -> Template:
        return _filled({}, [(key, self.of(value, depth - 1)) for key, value in values.items()])

    def _built(self, cls: type, parts: list[Template]) -> Template:
        return lambda r: cls(*[part(r) for part in parts])

    def _derived(self, value: Any) -> Template:
        is_unknown = type(value) is Unknown
        unknown = Unknown(value.kind, value.needs, plain=value.plain) if is_unknown else Unknown(plain=False)
        unknown.absent = is_unknown and value.absent
        derivation = self.derivations.get(id(value))
        if derivation is None or (is_unknown and (value.absent or id(value.fields) in self.heap.overlay)):
            return _Fixed(unknown)
        formula, needs, _, aliases = derivation
        if any(self.heap.versions[place] != version for place, version in aliases):
            return _Fixed(unknown)
        return lambda r: r.values.or_unknown(formula, needs, unknown)

    def _container(self, value: Any, depth: int) -> Template:
        content = self.heap.read(value, MISSING)
        if type(content) is Unknown:
            return self._derived(content)
        if type(content) not in (list, dict):
            unknown = Unknown(type(content), plain=False)
            fixed = content.copy() if all(type(one) in SCALARS for one in content) and type(content) is set else None
            return lambda r: unknown if fixed is None or len(fixed) > 1 else r.heap.new(set(fixed))  # order may differ
        made = self.mapping(content, depth) if type(content) is dict else self.each(content, depth)
        return lambda r: r.heap.new(made(r))

    def _instance(self, value: Any, depth: int) -> Template:
        if has_slots(type(value)):
            return self._with_slots(type(value), self.mapping(self.heap.read(self.heap.box(value), MISSING), depth))
        fields = attributes_of(value)
        content = None if fields is None else self.heap.read(fields, MISSING)
        if type(content) is not dict:
            return lambda r: Unknown(plain=False)
        made, model = self.mapping(content, depth), rebuilt(value, {}, self.heap)

        def instance(r: FormulaEvaluator) -> Any:
            twin = rebuilt(model, made(r))
            r.heap.new(vars(twin))
            return twin

        return instance

    def _with_slots(self, cls: type, slots: Template) -> Template:
        def instance(r: FormulaEvaluator) -> Any:
            twin = objects.blank(r, cls)
            r.heap.write(r.heap.box(twin)).update(slots(r))
            return twin

        return instance

    def _is_the_scouts(self, value: Any) -> bool:
        """Whether the pass made it. The app's own objects are left as they are, and guards watch them."""
        born = self.heap.born
        return type(value) is tuple or id(value) in born or id(attributes_of(value)) in born or self._holds(value, 6)

    def _holds(self, value: Any, depth: int) -> bool:
        """Whether there is something unknown inside, as in the result of an earlier step."""
        cls = type(value)
        if cls in SCALARS or not depth:
            return False
        if cls is Unknown or cls is Handlers:
            return True
        if id(value) not in self._holders:
            inside = value if cls in CONTAINERS or issubclass(cls, tuple) else is_data(cls) and attributes_of(value)
            parts = list(inside.values() if isinstance(inside, dict) else inside or ())
            self._holders[id(value)] = any(self._holds(part, depth - 1) for part in parts), value
        return self._holders[id(value)][0]
