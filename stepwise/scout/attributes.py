"""Reading and setting attributes by Python's rules, with properties and hooks read and never run."""

from __future__ import annotations

import dataclasses
import enum
import functools
import types
from typing import Any

from pydantic import BaseModel

from stepwise.scout import calling, containers, knowledge, objects
from stepwise.scout.concrete import attributes_of
from stepwise.scout.kinds import SCALARS, hints_of, is_atom, is_hand_written, is_instance, lookup, overrides, unknown_of
from stepwise.scout.reader import Reader
from stepwise.scout.source import is_framework
from stepwise.scout.values import (
    HARMLESS,
    MISSING,
    Bound,
    Builtin,
    Closure,
    Facade,
    NotUnderstood,
    Own,
    Raised,
    Super,
    Unknown,
)

_METHODS = (
    types.FunctionType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    functools._lru_cache_wrapper,
)
_SLOTS = (types.MemberDescriptorType, types.GetSetDescriptorType)


def get(r: Reader, obj: Any, name: str) -> Any:
    value = find(r, obj, name)
    if value is MISSING:
        raise Raised(AttributeError(f"'{type(obj).__name__}' object has no attribute '{name}'"))
    return containers.present(r, value)


def find(r: Reader, obj: Any, name: str) -> Any:
    """The attribute: MISSING if there is none, an `absent` unknown if there may be none."""
    cls = type(obj)
    if name in ("id", "response_metadata", "model_dump", "dict"):
        r.found.uses_ids = True
    if cls is Unknown:
        return _of_unknown(r, obj, name)
    if issubclass(cls, Own):
        return _of_own(r, obj, name)
    if issubclass(cls, types.ModuleType):
        return _of_module(r, obj, name)
    if issubclass(cls, type):
        return _of_class(r, obj, name)
    if type(lookup(cls, "__getattribute__")) is types.FunctionType:
        raise NotUnderstood(f"{cls.__name__}.__getattribute__")
    return _of_instance(r, obj, cls, name)


def _inherited(r: Reader, cls: type, name: str, after: type | None = None) -> Any:
    bases = cls.__mro__[cls.__mro__.index(after) + 1 :] if after in cls.__mro__ else cls.__mro__
    for base in bases:
        if id(base) in r.boxes and name in (stored := r.heap.read(r.box(base))):
            return stored[name]
        if name in base.__dict__:
            return base.__dict__[name]
    return MISSING


def _of_instance(r: Reader, obj: Any, cls: type, name: str) -> Any:
    inherited = _inherited(r, cls, name)
    if name in ("name", "value") and inherited is vars(enum.Enum)[name]:
        return vars(obj)[f"_{name}_"]
    if type(inherited) is property:
        return _bind(r, inherited, obj, cls, name)
    if cls not in SCALARS:
        for holder in (attributes_of(obj), r.box(obj) if id(obj) in r.boxes else None):
            content = {} if holder is None else r.heap.read(holder, name)
            if type(content) is Unknown:
                return containers.element_of(content) if inherited is MISSING else _bind(r, inherited, obj, cls, name)
            if name in content:
                return content[name]
    if inherited is not MISSING:
        return _bind(r, inherited, obj, cls, name)
    if (holder := _pydantic_holder(obj, name)) is not None and name in (content := r.heap.read(holder)):
        return content[name]
    fallback = lookup(cls, "__getattr__")
    if fallback is MISSING or fallback is lookup(BaseModel, "__getattr__"):
        return MISSING
    if is_atom(cls):
        return getattr(obj, name, MISSING)
    try:
        return calling.call(r, fallback, [obj, name], {})
    except Raised as raised:
        if isinstance(raised.error, AttributeError):
            return MISSING
        raise


def _pydantic_holder(obj: Any, name: str) -> dict[str, Any] | None:
    if not is_instance(obj, BaseModel) or name in type(obj).model_fields:
        return None
    slot = "__pydantic_private__" if name.startswith("_") else "__pydantic_extra__"
    holder: dict[str, Any] | None = object.__getattribute__(obj, slot)
    return holder


def _bind(r: Reader, found: Any, obj: Any, cls: type, name: str) -> Any:
    """What a class attribute gives when reached through `obj`, or through the class if `obj` is MISSING."""
    kind = type(found)
    if kind is staticmethod:
        return found.__func__
    if kind is classmethod:
        return Bound(found.__func__, (cls,))
    if kind is types.ClassMethodDescriptorType:
        return found.__get__(None, cls)
    getter = lookup(kind, "__get__")
    if obj is MISSING or getter is MISSING:
        return found
    if kind in _METHODS:
        return Bound(found, (obj,))
    if type(obj) is Unknown and kind is not property:
        return Unknown(None, obj.needs, plain=obj.plain)
    if is_atom(cls) and not is_hand_written(found):
        return r.attempt(getattr, obj, name)
    if kind is property or kind is enum.property:
        return calling.call(r, found.fget, [obj], {})
    if kind is functools.cached_property:
        value = calling.call(r, found.func, [obj], {})
        r.heap.write(vars(obj))[name] = value
        return value
    if kind in _SLOTS or kind.__name__ == "_tuplegetter":
        try:
            return getter(found, obj, cls)
        except AttributeError:
            return MISSING
    return calling.call(r, getter, [found, obj, cls], {})


def _of_class(r: Reader, cls: type, name: str) -> Any:
    found = _inherited(r, cls, name)
    describes_class = name.startswith("__") and type(lookup(type(cls), name)) in _SLOTS
    library = is_framework(type(found).__module__) and type(found).__module__ != "builtins"
    if found is not MISSING and not describes_class and not (library and hasattr(type(found), "__get__")):
        return _bind(r, found, MISSING, cls, name)
    if not is_framework(type(cls).__module__) and not describes_class:
        if (found := _inherited(r, type(cls), name)) is not MISSING:
            return _bind(r, found, cls, type(cls), name)
        if overrides(type(cls), "__getattr__"):
            raise NotUnderstood(f"the metaclass of {cls.__name__}")
    return getattr(cls, name, MISSING)


def _of_module(r: Reader, module: types.ModuleType, name: str) -> Any:
    value = r.heap.read(vars(module), name).get(name, MISSING)
    if value is MISSING and "__getattr__" in vars(module):
        if is_framework(module.__name__):  # libraries load their parts on first use
            return getattr(module, name, MISSING)
        return calling.call(r, vars(module)["__getattr__"], [name], {})
    return value


def _of_own(r: Reader, obj: Any, name: str) -> Any:
    if isinstance(obj, Super):
        instance = obj.instance
        of_class = is_instance(instance, type) and not issubclass(obj.after, type)
        cls: Any = instance if of_class else instance.kind if type(instance) is Unknown else type(instance)
        found = _inherited(r, cls, name, obj.after)
        return _bind(r, found, MISSING if cls is instance else instance, cls, name)
    if isinstance(obj, Closure):
        return {"__name__": getattr(obj.node, "name", "<lambda>"), **r.heap.read(obj.attributes)}.get(name, MISSING)
    if isinstance(obj, Bound) and name in ("__name__", "__qualname__", "__doc__"):
        return find(r, obj.function, name)
    if isinstance(obj, Facade) and (value := obj.attribute(r, name)) is not MISSING:
        return value
    if name in ("close", "aclose"):
        return Builtin(lambda r: Unknown())
    raise NotUnderstood(f"the attribute {name!r} of a {type(obj).__name__.lower()}")


def _of_unknown(r: Reader, obj: Unknown, name: str) -> Any:
    if obj.options and obj.kind not in SCALARS:
        return r.each(obj, lambda option: find(r, option, name))
    if obj.fields is HARMLESS:
        return obj
    if name in (fields := r.heap.read(obj.fields)):
        return fields[name]
    if obj.kind is not None:
        found = lookup(obj.kind, name)
        if name == "__class__":
            return Unknown(type, obj.needs)
        if name in (hints := hints_of(obj.kind)) and type(found) is not property:
            return unknown_of(hints[name], obj.needs)
        if found is not MISSING:
            return _bind(r, found, obj, obj.kind, name)
        if obj.kind.__module__ == "builtins":
            return MISSING
    if not obj.plain:
        raise NotUnderstood(f"the attribute {name!r} of a value of unknown type")
    if name in knowledge.DATA_METHODS:
        return Builtin(functools.partial(knowledge.data_method, obj, name))
    return Unknown(None, obj.needs, absent=True)


def set_(r: Reader, obj: Any, name: str, value: Any, *, raw: bool = False) -> None:
    """Set an attribute. With `raw` it goes round `__setattr__`, as `object.__setattr__` does."""
    cls = type(obj)
    if cls is Unknown:
        if obj.options:
            r.each(obj, lambda option: set_(r, option, name, value))
        elif not obj.plain:
            raise NotUnderstood(f"setting {name!r} on a value of unknown type")
        else:
            r.blind_stores += obj.kind is None
            r.store(obj.fields)[name] = value
        return
    if issubclass(cls, Own):
        if not isinstance(obj, Closure):
            raise NotUnderstood(f"setting {name!r} on a {cls.__name__.lower()}")
        r.heap.write(obj.attributes)[name] = value
        return
    if not raw and _intercepted(r, obj, cls, name, value):
        return
    found = lookup(cls, name)
    if type(found) is property:
        if found.fset is None:
            raise Raised(AttributeError(name))
        calling.call(r, found.fset, [obj, value], {})
    elif type(lookup(type(found), "__set__")) is types.FunctionType:
        calling.call(r, lookup(type(found), "__set__"), [found, obj, value], {})
    else:
        containers.set_item(r, _holder(r, obj, name, found), name, value)


def _holder(r: Reader, obj: Any, name: str, found: Any) -> dict[str, Any]:
    if (holder := _pydantic_holder(obj, name)) is not None:
        return holder
    if type(found) is types.MemberDescriptorType or is_instance(obj, type):
        return r.box(obj)
    if (holder := attributes_of(obj)) is None or type(found) is types.GetSetDescriptorType:
        raise NotUnderstood(f"setting {name!r} on a {type(obj).__name__}")
    return holder


def _intercepted(r: Reader, obj: Any, cls: Any, name: str, value: Any) -> bool:
    setter = lookup(cls, "__setattr__")
    if type(setter) is not types.FunctionType:
        return False
    if issubclass(cls, BaseModel) and is_framework(setter.__module__):
        if cls.model_config.get("frozen") and name[0] != "_":
            raise NotUnderstood(f"setting {name!r} on a frozen {cls.__name__}")
        validated = cls.model_config.get("validate_assignment") and name in cls.model_fields
        if validated:
            objects.assign_field(r, obj, name, value)
        return bool(validated)
    if dataclasses.is_dataclass(cls) and setter.__code__.co_filename == "<string>":
        raise Raised(dataclasses.FrozenInstanceError(f"cannot assign to field {name!r}"))
    calling.call(r, setter, [obj, name, value], {})
    return True
