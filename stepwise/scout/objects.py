"""Making instances, and testing their class. Constructors are evaluated, never run."""

from __future__ import annotations

import dataclasses
import enum
import inspect
import types
from functools import lru_cache
from typing import Any, get_args

from pydantic import BaseModel

from stepwise.scout import attributes, calling, containers
from stepwise.scout.concrete import attributes_of, hollow, rebuilt
from stepwise.scout.evaluator import Evaluator
from stepwise.scout.kinds import (
    CONTAINERS,
    SCALARS,
    builds_itself,
    builds_plainly,
    has_slots,
    is_atom,
    is_proxy,
    lookup,
    overrides,
    unknown_of,
)
from stepwise.scout.reach import records_of
from stepwise.scout.source import is_framework, is_standard
from stepwise.scout.values import (
    HARMLESS,
    MISSING,
    Awaitable,
    Bound,
    Builtin,
    Closure,
    Lazy,
    Needs,
    NotUnderstood,
    StandIn,
    Unknown,
)

_COPIERS = ("__copy__", "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__new__", "__del__")
_REAL_CLASSES = {
    Closure: types.FunctionType,
    Bound: types.MethodType,
    Builtin: types.BuiltinFunctionType,
    Awaitable: types.CoroutineType,
    Lazy: types.GeneratorType,
}


def is_a(r: Evaluator, value: Any, classes: Any) -> Any:
    """`isinstance`."""
    if type(classes) is Unknown:
        return Unknown(bool, r.needs(value, classes))
    if type(classes) is type and (type(value) in SCALARS or type(value) in CONTAINERS):
        return isinstance(value, classes)
    wanted = check_plain_test(classes)
    if is_proxy(type(value)) or overrides(type(value), "__class__"):
        raise NotUnderstood(f"the class of a {type(value).__name__}")
    if any(_is_data_protocol(cls) for cls in wanted):
        return Unknown(bool, r.needs(value))  # it depends on the attributes that the instance has
    if type(value) is Unknown:
        if value.options:
            return r.each(value, lambda option: is_a(r, option, classes))
        if value.kind and r.attempt(issubclass, value.kind, classes):
            return True
        if value.kind and not any(isinstance(cls, type) and issubclass(cls, value.kind) for cls in wanted):
            return False
        return Unknown(bool, value.needs)
    cls: Any = type(value)
    if issubclass(cls, StandIn) and cls not in _REAL_CLASSES:
        return False if all(one in SCALARS or one in CONTAINERS or one is tuple for one in wanted) else Unknown(bool)
    return r.attempt(issubclass, _REAL_CLASSES.get(cls, cls), classes)


def _is_data_protocol(cls: Any) -> bool:
    return isinstance(cls, type) and vars(cls).get("_is_protocol") is True and bool(vars(cls).get("__annotations__"))


def check_plain_test(classes: Any) -> tuple[Any, ...]:
    """The classes of an `isinstance` test, none of which may decide it with code of the app's."""
    wanted = classes if isinstance(classes, tuple) else get_args(classes) or (classes,)
    wanted = tuple(one for part in wanted for one in (check_plain_test(part) if type(part) is tuple else (part,)))
    for cls in wanted:
        hooked = isinstance(cls, type) and overrides(cls, "__subclasshook__")
        if hooked or overrides(type(cls), "__instancecheck__", "__subclasscheck__"):
            raise NotUnderstood("a class with a test of its own for its instances")
    return wanted


def pending(cls: type, needs: Needs) -> Unknown | None:
    """An instance built from unknown data, if building it runs none of the user's code."""
    return unknown_of(cls, needs) if builds_plainly(cls) and not is_standard(cls.__module__) else None


def construct(r: Evaluator, cls: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    if issubclass(cls, dict) and hasattr(cls, "__required_keys__"):  # a TypedDict
        return calling.call(r, dict, args, kwargs)
    if issubclass(cls, BaseException):
        return _exception(r, cls, args, kwargs)
    if issubclass(cls, tuple) and hasattr(cls, "_fields") and not builds_itself(cls):
        return r.attempt(cls, *args, **kwargs)
    if issubclass(cls, enum.Enum) and builds_plainly(cls):
        return r.native(cls, args, kwargs, cls)
    if overrides(type(cls), "__call__"):
        return calling.call(r, lookup(type(cls), "__call__"), [cls, *args], kwargs)
    if lookup(type(cls), "__call__") is not type.__call__:
        raise NotUnderstood(f"making a {cls.__name__}")
    return instantiate(r, cls, *args, **kwargs)


def instantiate(r: Evaluator, cls: Any, /, *given: Any, **kwargs: Any) -> Any:
    """`type.__call__`."""
    args = list(given)
    if overrides(cls, "__new__"):
        obj = calling.call(r, cls.__new__, [cls, *args], kwargs)
        if type(obj) is Unknown:
            return r.each(obj, lambda one: _initialise(r, cls, one, args, kwargs)) if obj.options else obj
    elif lookup(cls, "__new__") is object.__new__:
        obj = allocate(r, cls)
    else:
        raise NotUnderstood(f"making a {cls.__name__}")
    return _initialise(r, cls, obj, args, kwargs)


def allocate(r: Evaluator, cls: Any, /) -> Any:
    """`object.__new__`."""
    if type(cls) is Unknown:
        raise NotUnderstood("a class that is not known yet")
    if (is_standard(cls.__module__) and cls.__module__ != "collections") or lookup(cls, "__del__") is not MISSING:
        raise NotUnderstood(f"making a {cls.__name__}")
    return blank(r, cls)


def _initialise(r: Evaluator, cls: Any, obj: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    if not issubclass(type(obj), cls):
        return obj
    cls = type(obj)
    init = lookup(cls, "__init__")
    if dataclasses.is_dataclass(cls) and getattr(init, "__code__", None) and init.__code__.co_filename == "<string>":
        _fill_dataclass(r, obj, init, args, kwargs)
    elif init is not object.__init__:
        calling.call(r, init, [obj, *args], kwargs)
    return obj


def blank(r: Evaluator, cls: Any) -> Any:
    obj = hollow(cls) if lookup(cls, "__dict__") is not MISSING else r.attempt(object.__new__, cls)
    if (fields := attributes_of(obj)) is not None:
        r.heap.new(fields)
    if has_slots(cls):
        r.heap.new(r.heap.box(obj))
    r.heap.objects[id(obj)], r.heap.born[id(obj)] = obj, r.heap.epoch
    return obj


def made(r: Evaluator, cls: Any, /, **fields: Any) -> Any:
    """An instance that the step owns, holding these attributes."""
    obj = hollow(cls, **fields)
    r.heap.new(vars(obj))
    return obj


def shallow_copy(r: Evaluator, obj: Any, **changes: Any) -> Any:
    if type(obj) is Unknown:
        if obj.options:
            return r.each(obj, lambda option: shallow_copy(r, option, **changes))
        fields = obj.fields if obj.fields is HARMLESS else r.heap.new(r.heap.read(obj.fields) | changes)
        return obj.like(item=r.heap.item_of(obj), fields=fields, absent=False)
    if type(obj) in CONTAINERS:
        containers.assign(r, twin := r.heap.new(containers.emptied(obj)), obj)
        return twin
    if is_atom(type(obj)) or type(obj) is tuple:
        return obj
    fields, cls = attributes_of(obj), type(obj)
    simple = fields is not None and not (issubclass(cls, StandIn) or has_slots(cls) or overrides(cls, *_COPIERS))
    if not simple or issubclass(cls, (dict, list, set)) or type(content := r.heap.read(fields)) is Unknown:
        raise NotUnderstood(f"copying a {cls.__name__}")
    twin = rebuilt(obj, content | changes, r.heap)
    for record in records_of(r.heap, twin):
        r.heap.new(record)
    if issubclass(cls, BaseModel):
        twin.__pydantic_fields_set__.update(changes)
    return twin


def _exception(r: Evaluator, cls: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    if overrides(cls, "__new__"):
        raise NotUnderstood(f"{cls.__name__}.__new__")
    if builds_plainly(cls) and is_standard(cls.__module__):
        try:
            return r.native(cls, args, kwargs, cls)
        except NotUnderstood:
            pass
    if type(init := lookup(cls, "__init__")) is not types.FunctionType:
        return r.native(cls, args, kwargs, cls) if r.heap.is_plain(tuple(args)) else Unknown(cls)
    needs = r.derive(*args, *kwargs.values())
    error = Unknown(cls, needs, fields=r.heap.new({"args": Unknown(tuple, needs)}))
    if not is_framework(cls.__module__):
        calling.call(r, init, [error, *args], kwargs)
    return error


def _fill_dataclass(r: Evaluator, obj: Any, init: Any, args: list[Any], kwargs: dict[str, Any]) -> None:
    cls = type(obj)
    given = r.attempt(signature_of(init).bind, obj, *args, **kwargs).arguments
    if hasattr(cls, "__pydantic_validator__"):
        raise NotUnderstood(f"the validation of {cls.__name__}")
    for field in dataclasses.fields(cls):
        value = given.pop(field.name, field.default)
        if value is dataclasses.MISSING and field.default_factory is not dataclasses.MISSING:
            value = calling.call(r, field.default_factory, [], {})
        if value is not dataclasses.MISSING:
            attributes.set_(r, obj, field.name, containers.present(r, value), raw=True)
    if lookup(cls, "__post_init__") is not MISSING:
        calling.method(r, obj, "__post_init__", *list(given.values())[1:])


signature_of = lru_cache(maxsize=1024)(inspect.signature)
