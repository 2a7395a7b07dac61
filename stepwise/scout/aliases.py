"""Stores that the scout cannot place: through a value that is unknown, or by code that it does not evaluate.

    rows[pending]["text"] = ""     every object that the unknown may be may have changed at that key
    opaque(rows)                   every object in `rows` may have changed in any way

What may have changed is unknown from then on. `Heap.escaped` says which objects an unknown may be.
"""

from __future__ import annotations

import ast
import os
import types
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from stepwise.scout import iteration
from stepwise.scout.evaluator import Evaluator
from stepwise.scout.footprints import EVERYTHING, Change, Footprint, value_at
from stepwise.scout.frames import Frame
from stepwise.scout.heap import MIXED, Escape
from stepwise.scout.kinds import CONTAINERS, DICTS, SCALARS, is_atom, is_hand_written, lookup
from stepwise.scout.reach import TooMany, has_state, reachable, records_of
from stepwise.scout.source import is_framework
from stepwise.scout.values import (
    HARMLESS,
    MISSING,
    NOTHING,
    Awaitable,
    Closure,
    Facade,
    Lazy,
    Needs,
    NotUnderstood,
    Raised,
    Unknown,
)
from stepwise.trace.decisions import scout as reasons

OBJECTS_PER_FUEL = 4  # forgetting these takes about as long as evaluating a statement
OTHERS = "*others*"  # among an instance's attributes: it may have more than those listed


def store_blindly(
    r: Evaluator, target: Unknown, key: Any = EVERYTHING, value: Any = MISSING, *, surely: bool = True
) -> None:
    """A store into an unknown container: of `value` at `key`, or any change that adds at most `value`.

    It is not `surely` a store where the target may as well be a text or a number, as in `total += more`.
    """
    key = key if type(key) is str else EVERYTHING
    candidates = _candidates(r, target, value, surely=surely)
    kinds = CONTAINERS if target.kind not in CONTAINERS else {target.kind}
    mixes = any(_mixes(r, one, value) for one in (target, *candidates) if type(one) is Unknown)
    added = Unknown(None, target.needs, plain=value is MISSING or r.heap.is_plain(value), absent=value is MISSING)
    apply(r, [Change(one, key, added) for one in candidates if type(one) in (kinds if key is EVERYTHING else DICTS)])
    if mixes:
        r.heap.replace(MIXED, r.heap.read(MIXED, MISSING) | {target.needs: True})


def set_blindly(r: Evaluator, target: Unknown, name: str, value: Any) -> None:
    """Setting an attribute of an unknown object."""
    added = Unknown(None, target.needs, plain=r.heap.is_plain(value))
    changes = []
    for one in _candidates(r, target, value):
        records = records_of(r.heap, one)
        holders = [record for record in records if name in r.heap.read(record, MISSING)] or records[:1]
        changes += [Change(record, name, added) for record in holders]
    apply(r, changes)


def _candidates(r: Evaluator, target: Unknown, value: Any, *, surely: bool = True) -> list[Any]:
    """Note a store into an unknown, and give the objects that it may be."""
    if surely and r.heap.footprint:
        r.heap.footprint.blind.add(target.needs)
    if surely and not (target.needs and target.needs <= {call.uid for call in r.found.calls}):
        r.touch_memory()  # it may be anybody's, unless it is part of this step's own answer
    candidates = reachable_or_block(r, _escaped(r, target.needs))
    r.heap.escape([value])
    return candidates


def may_define(r: Evaluator, unknown: Unknown, name: str) -> bool:
    """Whether an unknown may be an object whose class has a hand-written method of this name."""
    return any(
        is_hand_written(lookup(cls, name)) for cls in set(map(type, _escaped(r, unknown.needs))) if has_state(cls)
    )


def _escaped(r: Evaluator, needs: Needs) -> list[Any]:
    return [one for escape in r.heap.escaped if escape.needs <= needs for one in escape.objects]


def reachable_or_block(r: Evaluator, values: Iterable[Any]) -> list[Any]:
    try:
        return reachable(r.heap, values)
    except TooMany:
        r.block(reasons.TOO_LARGE_TO_TRACK)
        return []


def _mixes(r: Evaluator, container: Unknown, value: Any) -> bool:
    """Whether adding this value would make what is known of the container's elements untrue."""
    if (item := container.item) is MISSING or value is MISSING:
        return False
    if type(item) is not Unknown or item.options or item.fields or item.item is not MISSING:
        return True
    kind = value.kind if type(value) is Unknown else type(value)
    return item.kind is not None and not (kind and item.kind in kind.__mro__)


def apply(r: Evaluator, changes: Iterable[Change]) -> None:
    """Make stores that may or may not happen."""
    for change in changes:
        content = r.store(change.container, change.key)
        r.heap.replace(change.container, r.heap.changed(content, [change]))


def forget(r: Evaluator, changes: Iterable[Change]) -> None:
    """Like `apply`, for stores whose effect is counted elsewhere or not at all."""
    for change in changes:
        _replace(r, change.container, change.key, r.heap.changed(r.heap.read(change.container, MISSING), [change]))


def changes_of(r: Evaluator, footprint: Footprint, needs: Needs = NOTHING, *, detached: bool = False) -> list[Change]:
    """The stores in a footprint, each as a change that may or may not have happened yet.

    `detached` ones hold nothing that the code made, so they still hold once its evaluation is undone.
    """
    heap, changes = r.heap, []
    for (_, key), (container, before) in footprint.writes.items():
        content = heap.read(container, MISSING)
        if key is EVERYTHING or type(content) is Unknown:
            key, values = EVERYTHING, [heap.blurred(content, needs).item, Unknown()]
        else:
            values = [*before, value_at(content, key)]
            if all(value is MISSING for value in values):
                continue
        value = heap.vague(values, needs)
        if detached and type(value) is Unknown and not value.plain:
            value = Unknown(None, needs, plain=False, absent=any(one is MISSING for one in values))
        changes.append(Change(container, key, value))
    return changes


def operate(r: Evaluator, operation: Callable[..., Any], *operands: Any) -> Any:
    """`operation(r, *operands)`. If it is not understood, its result may be any object in the operands."""
    try:
        return operation(r, *operands)
    except NotUnderstood:
        r.heap.escape([*operands, *_escaped(r, r.needs(*operands))])
        raise


def hand_over(r: Evaluator, *values: Any) -> None:
    """Forget what these values hold, since code that is not evaluated gets them and may change or call anything."""
    if r.mode.trusted and r.mode.only_reads:
        return
    values = tuple(value for value in values if type(value) not in SCALARS)
    found: dict[int, Any] = {}
    while values:
        fresh = [one for one in reachable_or_block(r, values) if id(one) not in found]
        found |= {id(one): one for one in fresh}
        # Unknowns that wait for the same answers may be the same objects. Asking for each would be quadratic.
        alike = {_likeness(one) if type(one) is Unknown else id(one): one for one in fresh}
        values = tuple(more for one in alike.values() for more in _behind(r, one))
    r.budget.fuel += len(found) // OBJECTS_PER_FUEL
    if found:  # what is unknown of one of them may be any other
        r.heap.escaped.append(Escape(NOTHING, list(found.values())))
    for one in found.values():
        if one is os.environ:
            r.changes_process(reasons.MAY_CHANGE_ENVIRONMENT)
        elif type(one) in CONTAINERS:
            _forget_content(r, one)
        elif issubclass(type(one), Facade):
            one.hand_over(r)
        for record in records_of(r.heap, one):
            _forget_attributes(r, record, more=has_state(type(one)))


def _likeness(value: Unknown) -> object:
    return value.needs, bool(value.kind in SCALARS or value.options or value.fields is HARMLESS)


def _behind(r: Evaluator, value: Any) -> list[Any]:
    """The objects that an unknown may be, or that a function of the app's could change."""
    if type(value) is Unknown:
        if value.kind in SCALARS or value.options or value.fields is HARMLESS:
            return []
        if r.heap.footprint and value.needs:
            r.heap.footprint.blind.add(value.needs)
        return _escaped(r, value.needs)
    if type(value) is Closure:
        return exposed(value.frame, value.node)
    if type(value) in (Lazy, Awaitable):
        return [r.fork(Unknown(), [lambda: None, partial(_finish, r, value)])]
    if type(value) is not types.FunctionType or is_framework(value.__globals__.get("__name__", "")):
        return []
    cells = [r.heap.read(r.heap.box(cell), MISSING)["cell_contents"] for cell in value.__closure__ or ()]
    namespace = r.heap.read(value.__globals__, MISSING)
    named = [namespace.get(name) for name in value.__code__.co_names]
    return [one for one in (*cells, *named) if type(one) is not types.FunctionType]


def _finish(r: Evaluator, work: Lazy | Awaitable) -> Any:
    try:
        return work.run() if isinstance(work, Awaitable) else iteration.items(r, work)
    except NotUnderstood:
        return None


def exposed(frame: Frame, node: ast.AST) -> list[Any]:
    """The values of the names that some code stores into, calls a method of, or passes to a call.

    The variables of enclosing functions that it binds become unknown.
    """
    names: set[str] = set()
    for part in ast.walk(node):
        if isinstance(part, ast.Call):
            names.update(map(_root, [part.func, *part.args, *(keyword.value for keyword in part.keywords)]))
        elif isinstance(part, ast.Attribute | ast.Subscript) and not isinstance(part.ctx, ast.Load):
            names.add(_root(part))
        elif isinstance(part, ast.AugAssign):
            names.add(_root(part.target))
        elif isinstance(part, ast.For | ast.AsyncFor | ast.comprehension | ast.Assign):  # they make aliases
            names.add(_root(part.value if isinstance(part, ast.Assign) else part.iter))
        elif isinstance(part, ast.Nonlocal | ast.Global):
            _forget_variables(frame, part)
    values = []
    for name in sorted(names - {""}):
        with suppress(Raised):
            values.append(frame.load(name))
    return [value for value in values if type(value) is not types.FunctionType]


def _forget_variables(frame: Frame, declared: ast.Nonlocal | ast.Global) -> None:
    inner = frame.child(frame.evaluator)
    inner.outer = dict.fromkeys(declared.names, "global" if isinstance(declared, ast.Global) else "nonlocal")
    for name in declared.names:
        with suppress(Raised):
            inner.store(name, Unknown(plain=frame.evaluator.heap.is_plain(inner.load(name))))


def _root(node: ast.expr) -> str:
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Starred):
        node = node.value
    return node.id if isinstance(node, ast.Name) else ""


def _forget_content(r: Evaluator, container: Any) -> None:
    content = r.heap.read(container, MISSING)
    if type(content) is not Unknown or content.item is not MISSING:
        _replace(r, container, EVERYTHING, Unknown(type(container), plain=r.heap.is_plain(container)))


def _forget_attributes(r: Evaluator, record: dict[str, Any], *, more: bool) -> None:
    """Make an object's data attributes unknown. Clients and functions are assumed not to be swapped."""
    content = r.heap.read(record, MISSING)
    if type(content) is Unknown:
        return
    after = dict(content)
    for name, value in content.items():
        cls = type(value)
        if cls in CONTAINERS or cls in (tuple, Unknown) or is_atom(cls) or has_state(cls):
            after[name] = Unknown(plain=r.heap.is_plain(value), absent=cls is Unknown and value.absent)
    _replace(r, record, MISSING, after)
    if more:
        _replace(r, record, OTHERS, after | {OTHERS: Unknown(absent=True)})


def _replace(r: Evaluator, container: Any, key: Any, content: Any) -> None:
    """Replace a container's content without counting a store: the effect was counted where the code was met."""
    heap = r.heap
    container = heap.actual(container)
    at, before = id(container), heap.read(container, MISSING)
    if r.locals.past and before is container and at not in heap.born:
        return  # whatever the code did is there to see
    r.locals.handed_over += at in heap.born
    heap.note_write(container, key, before)
    heap.replace(container, content)
