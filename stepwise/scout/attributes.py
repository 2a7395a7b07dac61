"""Getting and setting attributes by Python's rules. Properties and hooks are evaluated, never run."""

from __future__ import annotations

import dataclasses
import enum
import functools
import threading
import types
from typing import Any

from pydantic import BaseModel

from stepwise.scout import aliases, calling, containers, rules, validation
from stepwise.scout.concrete import attributes_of
from stepwise.scout.evaluator import Evaluator
from stepwise.scout.kinds import (
    SCALARS,
    has_slots,
    hints_of,
    is_atom,
    is_hand_written,
    is_instance,
    is_proxy,
    lookup,
    overrides,
    unknown_of,
)
from stepwise.scout.source import is_framework
from stepwise.scout.values import (
    DRAWN_IDS,
    HARMLESS,
    MISSING,
    Bound,
    Builtin,
    Closure,
    Facade,
    NotUnderstood,
    Raised,
    StandIn,
    Super,
    Unknown,
    drawn_id,
    id_text,
)
from stepwise.trace.decisions import scout as reasons

_METHODS = (
    types.FunctionType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    functools._lru_cache_wrapper,
)
MAY_HOLD_IDS = ("id", "response_metadata", "model_dump", "dict")
_SLOTS = (types.MemberDescriptorType, types.GetSetDescriptorType)


def get(r: Evaluator, obj: Any, name: str) -> Any:
    value = find(r, obj, name)
    if value is MISSING:
        raise Raised(AttributeError(f"'{type(obj).__name__}' object has no attribute '{name}'"))
    return containers.present(r, value)


def find(r: Evaluator, obj: Any, name: str) -> Any:
    """The attribute: MISSING if there is none, an `absent` unknown if there may be none."""
    if r.tape:
        r.tape.touch(obj)
    if name not in MAY_HOLD_IDS:
        return _find(r, obj, name)
    r.found.uses_ids, value = True, _find(r, obj, name)
    return drawn_id(value) if type(value) is str and value.startswith(tuple(DRAWN_IDS)) else value


def _find(r: Evaluator, obj: Any, name: str) -> Any:
    cls = type(obj)
    if cls is Unknown:
        return _of_unknown(r, obj, name)
    if issubclass(cls, StandIn):
        return _of_stand_in(r, obj, name)
    if cls is types.ModuleType:
        return _of_module(r, obj, name)
    if type(lookup(cls, "__getattribute__")) is types.FunctionType or is_proxy(cls):
        raise NotUnderstood(f"{cls.__name__}.__getattribute__")
    if issubclass(cls, type):
        return _of_class(r, obj, name)
    if issubclass(cls, threading.local) and type(lookup(cls, name)) not in (*_METHODS, property):
        r.asks_its_thread()
        return Unknown(plain=False, absent=lookup(cls, name) is MISSING)
    value = _of_instance(r, obj, cls, name)
    if value is MISSING and issubclass(cls, types.ModuleType):
        return _of_module(r, obj, name)
    return value


def _inherited(r: Evaluator, cls: type, name: str, after: type | None = None) -> Any:
    bases = cls.__mro__[cls.__mro__.index(after) + 1 :] if after in cls.__mro__ else cls.__mro__
    boxes = r.heap.boxes
    for base in bases:
        if name not in base.__dict__ and id(base) not in boxes:
            continue
        found = base.__dict__.get(name, MISSING)
        if id(base) in boxes or _is_variable(base, found):
            found = r.heap.read(r.heap.box(base), name).get(name, MISSING)
        if found is not MISSING:
            return found
    return MISSING


def _is_variable(cls: type, value: Any) -> bool:
    """Whether a class attribute is one that the app may set, so that reading it is worth recording."""
    return (
        type(value) not in _METHODS and not is_framework(cls.__module__) and lookup(type(value), "__get__") is MISSING
    )


def _of_instance(r: Evaluator, obj: Any, cls: type, name: str) -> Any:
    inherited = _inherited(r, cls, name)
    if name in ("name", "value") and inherited is vars(enum.Enum)[name]:
        return vars(obj)[f"_{name}_"]
    if type(inherited) is property:
        return _bind(r, inherited, obj, cls, name)
    if cls not in SCALARS:
        slot = type(inherited) is types.MemberDescriptorType and (id(obj) in r.heap.boxes or has_slots(cls))
        if (own := _stored(r, r.heap.box(obj) if slot else attributes_of(obj), name)) is not MISSING:
            if type(own) is not Unknown or not own.absent or inherited is MISSING or slot:
                return own
            bound = _bind(r, inherited, obj, cls, name)
            if type(inherited) is functools.cached_property:
                return _cache(r, obj, name, containers.present(r, own, bound))
            return bound if lookup(type(inherited), "__get__") is not MISSING else containers.present(r, own, bound)
    if inherited is not MISSING:
        return _bind(r, inherited, obj, cls, name)
    if (holder := _pydantic_holder(obj, name)) is not None and (own := _stored(r, holder, name)) is not MISSING:
        return own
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


def _stored(r: Evaluator, holder: dict[str, Any] | None, name: str) -> Any:
    content = {} if holder is None else r.heap.read(holder, name)
    if type(content) is Unknown:
        return r.heap.join([containers.element_of(r, content), MISSING], content.needs)
    return content[name] if name in content else content.get(aliases.OTHERS, MISSING)


def _pydantic_holder(obj: Any, name: str) -> dict[str, Any] | None:
    if not is_instance(obj, BaseModel) or name in type(obj).model_fields:
        return None
    slot = "__pydantic_private__" if name.startswith("_") else "__pydantic_extra__"
    holder: dict[str, Any] | None = object.__getattribute__(obj, slot)
    return holder


def _bind(r: Evaluator, found: Any, obj: Any, cls: type, name: str) -> Any:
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
    if type(obj) is Unknown and kind not in (property, functools.cached_property) and not is_hand_written(getter):
        return Unknown(None, obj.needs, plain=obj.plain)
    if is_atom(cls) and not is_hand_written(found):
        return r.attempt(getattr, obj, name)
    if kind is property or kind is enum.property:
        return calling.call(r, found.fget, [obj], {})
    if kind is functools.cached_property:
        return _cache(r, obj, name, calling.call(r, found.func, [obj], {}))
    if kind in _SLOTS or kind.__name__ == "_tuplegetter":
        try:
            return getter(found, obj, cls)
        except AttributeError:
            return MISSING
    return calling.call(r, getter, [found, obj, cls], {})


def _cache(r: Evaluator, obj: Any, name: str, value: Any) -> Any:
    if type(obj) is not Unknown and type(fields := r.heap.write(vars(obj), name)) is not Unknown:
        fields[name] = value
    return value


def _of_class(r: Evaluator, cls: type, name: str) -> Any:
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
    return r.attempt(getattr, cls, name, MISSING)


def _of_module(r: Evaluator, module: types.ModuleType, name: str) -> Any:
    value = r.heap.read(vars(module), name).get(name, MISSING)
    if value is MISSING and "__getattr__" in vars(module):
        if is_framework(module.__name__):  # libraries load their parts on first use
            return r.attempt(getattr, module, name, MISSING)
        return calling.call(r, vars(module)["__getattr__"], [name], {})
    return value


def _of_stand_in(r: Evaluator, obj: Any, name: str) -> Any:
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
    raise NotUnderstood(f"the attribute {name!r} of a {_label(obj)}")


def _label(stand_in: StandIn) -> str:
    """What to call one of the scout's own objects in a message."""
    return type(stand_in).__name__.strip("_").removesuffix("Facade").lower()


def _of_unknown(r: Evaluator, obj: Unknown, name: str) -> Any:
    if obj.options and obj.kind not in SCALARS:
        return r.each(obj, lambda option: find(r, option, name))
    if obj.fields is HARMLESS:
        return obj
    if obj.fields and name in (fields := r.heap.read(obj.fields, name)):
        return fields[name]
    if obj.kind is not None:
        found = lookup(obj.kind, name)
        if name == "__class__":
            return Unknown(type, obj.needs)
        if name in (hints := hints_of(obj.kind)) and type(found) is not property:
            return unknown_of(hints[name], obj.needs)
        if found is not MISSING and _is_variable(obj.kind, found):  # an instance may have its own
            return Unknown(None, obj.needs, plain=obj.plain and r.heap.is_plain(found))
        if found is not MISSING:
            return _bind(r, found, obj, obj.kind, name)
        if obj.kind.__module__ == "builtins":
            return MISSING
    if not obj.plain:
        raise NotUnderstood(f"the attribute {name!r} of a value of unknown type")
    if name in rules.DATA_METHODS:
        return Builtin(functools.partial(rules.data_method, obj, name))
    return Unknown(None, obj.needs, absent=True)


def set_(r: Evaluator, obj: Any, name: str, value: Any, *, raw: bool = False) -> None:
    """Set an attribute. With `raw` it goes round `__setattr__`, as `object.__setattr__` does."""
    cls, value = type(obj), id_text(value) if name == "id" else value
    if cls is Unknown:
        if obj.options:
            r.each(obj, lambda option: set_(r, option, name, value))
        elif obj.fields and obj.fields is not HARMLESS and obj.plain:
            containers.set_item(r, obj.fields, name, value)
        else:
            aliases.set_blindly(r, obj, name, value)
            if not obj.plain or (obj.kind and _has_setter(obj.kind, name)):
                aliases.hand_over(r, obj, value)
                raise NotUnderstood(f"setting {name!r} on a value of unknown type")
        return
    if issubclass(cls, StandIn):
        if not isinstance(obj, Closure):
            raise NotUnderstood(f"setting {name!r} on a {_label(obj)}")
        r.heap.write(obj.attributes, name)[name] = value
        return
    if is_proxy(cls):
        r.block(reasons.PROXY_CHANGED.filled(cls=cls.__name__))
        raise NotUnderstood(f"setting {name!r} on a {cls.__name__}")
    if not raw and _intercepted(r, obj, cls, name, value):
        return
    found = lookup(cls, name)
    if type(found) is property:
        if found.fset is None:
            raise Raised(AttributeError(name))
        calling.call(r, found.fset, [obj, value], {})
    elif type(lookup(type(found), "__set__")) is types.FunctionType:
        calling.call(r, lookup(type(found), "__set__"), [found, obj, value], {})
    elif issubclass(cls, threading.local):
        r.asks_its_thread()
        r.touch_memory()
        r.heap.escape([value])
    else:
        containers.store_item(r, _holder(r, obj, name, found), name, value)
        if issubclass(cls, BaseModel) and name in cls.model_fields and not raw:
            mark_as_set(r, obj, name)


def mark_as_set(r: Evaluator, model: BaseModel, name: str) -> None:
    """pydantic records which fields were given a value, for `exclude_unset`."""
    given = model.__pydantic_fields_set__
    if id(vars(model)) in r.heap.born:
        r.heap.objects[id(given)], r.heap.born[id(given)] = given, r.heap.born[id(vars(model))]
    if type(content := r.heap.read(given, MISSING)) is not Unknown and name not in content:
        containers.change(r, given, "add", [name], {})


def _has_setter(cls: type, name: str) -> bool:
    return is_hand_written(lookup(cls, "__setattr__")) or lookup(type(lookup(cls, name)), "__set__") is not MISSING


def _holder(r: Evaluator, obj: Any, name: str, found: Any) -> dict[str, Any]:
    if (holder := _pydantic_holder(obj, name)) is not None:
        return holder
    if type(found) is types.MemberDescriptorType or is_instance(obj, type):
        return r.heap.box(obj)
    if (holder := attributes_of(obj)) is None or type(found) is types.GetSetDescriptorType:
        raise NotUnderstood(f"setting {name!r} on a {type(obj).__name__}")
    return holder


def _intercepted(r: Evaluator, obj: Any, cls: Any, name: str, value: Any) -> bool:
    setter = lookup(cls, "__setattr__")
    if type(setter) is not types.FunctionType or (issubclass(cls, type) and is_framework(setter.__module__)):
        return False
    if issubclass(cls, BaseModel) and is_framework(setter.__module__):
        if (cls.model_config.get("frozen") and name[0] != "_") or getattr(cls.model_fields.get(name), "frozen", None):
            raise NotUnderstood(f"setting {name!r} on a frozen {cls.__name__}")
        validated = cls.model_config.get("validate_assignment") and name in cls.model_fields
        if validated:
            validation.assign_field(r, obj, name, value)
        return bool(validated)
    if dataclasses.is_dataclass(cls) and setter.__code__.co_filename == "<string>":
        raise Raised(dataclasses.FrozenInstanceError(f"cannot assign to field {name!r}"))
    calling.call(r, setter, [obj, name, value], {})
    return True
