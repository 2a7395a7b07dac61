"""Filling pydantic models: pydantic converts each known field, and the app's validators are evaluated, never run."""

from __future__ import annotations

import copy
import inspect
import types
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError

from stepwise.scout import calling, containers, hints, objects, operators
from stepwise.scout.evaluator import Evaluator
from stepwise.scout.kinds import (
    CONTAINERS,
    SCALARS,
    builds_plainly,
    is_data,
    unknown_of,
    validators_of,
)
from stepwise.scout.source import is_framework
from stepwise.scout.values import (
    MISSING,
    NotUnderstood,
    Pending,
    Raised,
    Unknown,
)
from stepwise.trace.decisions import scout as reasons

_FIELD_OPTIONS = ("str_", "use_enum", "strict", "coerce", "allow_inf_nan")


def fill_model(r: Evaluator, obj: Any, /, **data: Any) -> None:
    """`BaseModel.__init__`: pydantic coerces each known field, and the user's validators are evaluated."""
    cls = type(obj)
    if id(obj) not in r.heap.born or vars(obj):
        raise NotUnderstood(f"initialising a {cls.__name__} again")
    hooks = _supported_hooks(cls)
    for hook in _hooks(hooks, None, "before"):
        data = r.heap.read(_validate(r, cls, hook, r.heap.new(dict(data))))
        if type(data) is not dict:
            raise NotUnderstood(f"the validators of {cls.__name__}")
    data = dict(data)
    for name, field in cls.model_fields.items():
        value = data.pop(next((key for key in _names_of(cls, name) if key in data), ""), MISSING)
        if value is MISSING or (type(value) is Unknown and value.absent):
            value = containers.present(r, value, default_of(r, field, required=value is MISSING))
            if field.validate_default or (field.validate_default is None and cls.model_config.get("validate_default")):
                value = _validated(r, cls, hooks, name, value)
        else:
            obj.__pydantic_fields_set__.add(name)
            value = _validated(r, cls, hooks, name, value)
        r.heap.write(vars(obj), name)[name] = value
    if data and cls.model_config.get("extra") == "forbid":
        raise _invalid()
    _finish_model(r, obj, data)
    for hook in _hooks(hooks, None, "after"):
        _run_validator(r, hook, [obj])


def assign_field(r: Evaluator, obj: Any, name: str, value: Any) -> None:
    """Setting a field under `validate_assignment`."""
    hooks = _supported_hooks(type(obj))
    if _hooks(hooks, None, "before") or _hooks(hooks, None, "after"):
        raise NotUnderstood(f"validation when {type(obj).__name__}.{name} is set")
    containers.set_item(r, vars(obj), name, _validated(r, type(obj), hooks, name, value))


def _supported_hooks(cls: Any) -> list[Any]:
    hooks = validators_of(cls)
    if any(getattr(hook.info, "mode", None) not in ("before", "after") for hook in hooks):
        raise NotUnderstood(f"the validators of {cls.__name__}")
    return hooks


def _names_of(cls: Any, name: str) -> list[str]:
    """The keys that may give a field its value, in order."""
    alias = cls.model_fields[name].validation_alias
    names = [] if alias is None else getattr(alias, "choices", [alias])
    if not all(type(one) is str for one in names):
        raise NotUnderstood(f"the aliases of {cls.__name__}.{name}")
    by_name = not names or cls.model_config.get("populate_by_name") or cls.model_config.get("validate_by_name")
    return [*names, name] if by_name else names


def _validated(r: Evaluator, cls: Any, hooks: list[Any], name: str, value: Any) -> Any:
    for hook in _hooks(hooks, name, "before"):
        value = _validate(r, cls, hook, value)
    value = coerce(r, cls, name, value)
    for hook in _hooks(hooks, name, "after"):
        value = _validate(r, cls, hook, value)
    return value


def _invalid() -> Raised:
    return Raised(Unknown(ValidationError))


def _finish_model(r: Evaluator, obj: Any, extra: dict[str, Any]) -> None:
    cls = type(obj)
    if cls.model_config.get("extra") == "allow":
        object.__setattr__(obj, "__pydantic_extra__", r.heap.new(extra))
    if private := cls.__private_attributes__:
        defaults = {name: default_of(r, attribute, required=False) for name, attribute in private.items()}
        object.__setattr__(obj, "__pydantic_private__", r.heap.new(defaults))
    post_init = inspect.unwrap(cls.model_post_init)
    if not is_framework(post_init.__module__):
        calling.call(r, post_init, [obj, None], {})


def _hooks(hooks: list[Any], field: str | None, mode: str) -> list[Any]:
    """In the order in which they run. Each wraps those defined above it, so the last `before` hook runs first."""

    def applies(info: Any) -> bool:
        fields = getattr(info, "fields", None)
        return fields is None if field is None else fields is not None and (field in fields or "*" in fields)

    found = [hook for hook in hooks if hook.info.mode == mode and applies(hook.info)]
    return found[::-1] if mode == "before" else found


def _run_validator(r: Evaluator, hook: Any, args: list[Any]) -> Any:
    """A validator that may fail on a pending value is a guard, whether or not it says `raise`."""
    risks, result = r.risks, calling.call(r, hook.func, args, {})
    if r.risks != risks and (needs := r.needs(args[0])):
        r.check(needs, reasons.VALIDATOR_PENDING)
    return result


def _validate(r: Evaluator, cls: type, hook: Any, value: Any) -> Any:
    wants_info = len(objects.signature_of(hook.func).parameters) > 1
    try:
        return _run_validator(r, hook, [value, *[Unknown()] * wants_info])
    except Raised as raised:
        raise (_invalid() if isinstance(raised.error, ValueError | AssertionError) else raised) from None


def default_of(r: Evaluator, field: Any, *, required: bool) -> Any:
    if field.default_factory is not None:
        return calling.call(r, field.default_factory, [], {})
    if type(field.default).__name__ != "PydanticUndefinedType":
        unhashable = type(field.default).__hash__ is None  # pydantic gives each instance a deep copy of these
        return calling.call(r, copy.deepcopy, [field.default], {}) if unhashable else field.default
    if required:
        raise _invalid()
    return Unknown()


def coerce(r: Evaluator, cls: Any, name: str, value: Any) -> Any:
    """Validate one field by its annotation."""
    before, after, nested = _annotated_validators(cls, name)
    for hook in before:
        value = _validate(r, cls, hook, value)
    _check_length(r, cls.model_fields[name], value)
    if nested and not _is_built(r, value, cls.model_fields[name].annotation):
        if not (needs := r.needs(value)):
            raise NotUnderstood(f"the validators inside {cls.__name__}.{name}")
        r.check(needs, reasons.VALIDATOR_PENDING)
        value = unknown_of(cls.model_fields[name].annotation, needs)
    elif nested and type(value) in CONTAINERS:
        value = objects.shallow_copy(r, value)
    else:
        value = _converted(r, cls, name, value)
    for hook in after:
        value = _validate(r, cls, hook, value)
    return value


def _check_length(r: Evaluator, field: Any, value: Any) -> None:
    """pydantic would check this, but it is not given a container of models or of values that are partly unknown."""
    content = r.heap.read(value) if field.metadata and type(value) in CONTAINERS else value
    for limit in field.metadata if type(content) in (list, tuple, dict) else ():
        least, most = getattr(limit, "min_length", None), getattr(limit, "max_length", None)
        if len(content) < (least or 0) or (most is not None and len(content) > most):
            raise _invalid()


@lru_cache(maxsize=1024)
def _annotated_validators(cls: type[BaseModel], name: str) -> tuple[list[Any], list[Any], bool]:
    """Those that run before and after a field's own type, and whether that type holds models with validators."""
    field = cls.model_fields[name]
    rest, before, after = hints.split_validators(field.metadata)
    if any(map(hints.runs_own_code, (field.annotation, field.discriminator, *rest))):
        raise NotUnderstood(f"the validators of {cls.__name__}.{name}")
    return before, after, hints.holds_validators(field.annotation)


def _is_built(r: Evaluator, value: Any, hint: Any) -> bool:
    """Whether pydantic will take a value as it is, or its elements as they are, and run no model's validators."""
    kind = operators.kind_of(r, value)
    if kind not in CONTAINERS and kind is not tuple:
        return hints.admits(hint, kind)
    content = r.heap.read(value) if type(value) in CONTAINERS else value
    elements = [content.item] if type(content) is Unknown else [*content.values()] if kind is dict else [*content]
    options = (each for each in (hint, *get_args(hint)) if get_origin(each) in (kind, Sequence, Mapping))
    inner = [get_args(each)[-1] for each in options if get_args(each)]
    return bool(inner) and all(_is_built(r, element, inner[0]) for element in elements)


def _converted(r: Evaluator, cls: Any, name: str, value: Any) -> Any:
    field = cls.model_fields[name]
    hint, configured = field.annotation, _alters_values(cls)
    as_typed = not (field.metadata or configured)
    if hint is Any or (type(value) is hint and type(value) not in CONTAINERS and as_typed and hints.admits(hint, hint)):
        return value
    if type(value) is Unknown:
        r.risks += value.kind is not hint
        fits = (as_typed and hint is value.kind) if value.kind in SCALARS else hints.admits(hint, value.kind)
        if value.options and not value.plain:
            return value
        return value if fits and value.kind not in CONTAINERS else unknown_of(hint, r.derive(value))
    if _all_instances(r, value, hint):
        return objects.shallow_copy(r, value)
    adapter = _adapter(cls, name)
    try:
        real = r.real(value, carry=True)
    except (Pending, NotUnderstood):
        return _partly_known(r, value, hint, configured=configured)
    if adapter is not None:
        return r.native(adapter.validate_python, [value], {}, carry=True)
    if type(value) in SCALARS or not (type(value) in CONTAINERS and real):
        return value
    raise NotUnderstood(f"the validators inside {cls.__name__}.{name}")


def _partly_known(r: Evaluator, value: Any, hint: Any, *, configured: bool) -> Any:
    """A value that pydantic cannot be given yet. It stays as it is only where the hint leaves no room to convert it."""
    if type(value) not in CONTAINERS and type(value) is not tuple:
        return value
    origin, content = get_origin(hint) or hint, r.heap.read(value)
    if origin in (Union, types.UnionType) and len(options := set(get_args(hint)) - {type(None)}) == 1:
        return _partly_known(r, value, options.pop(), configured=configured)
    inner = (get_args(hint) or (Any,))[-1]
    elements = [content.item] if type(content) is Unknown else content.values() if type(value) is dict else content

    def stays(element: Any) -> bool:
        return not configured and (type(element) is Unknown or (type(element) is inner and inner not in CONTAINERS))

    as_it_is = origin in (type(value), Sequence, Mapping) and (inner is Any or all(map(stays, elements)))
    return (
        objects.shallow_copy(r, value) if as_it_is or not r.heap.is_plain(value) else unknown_of(hint, r.derive(value))
    )


def _all_instances(r: Evaluator, value: Any, hint: Any) -> bool:
    """A list of models needs no coercion, and validating a long one would be slow."""
    content = r.heap.read(value)
    if get_origin(hint) is not list or type(content) is not list:
        return False
    kinds = {element.kind if type(element) is Unknown else type(element) for element in content}
    models = all(kind and issubclass(kind, BaseModel) and is_data(kind) for kind in kinds)
    return models and all(hints.admits(get_args(hint)[0], kind) for kind in kinds)


def _config_of(cls: type[BaseModel]) -> dict[str, Any]:
    """The part of a model's config that bears on each of its fields."""
    return {name: value for name, value in cls.model_config.items() if name.startswith(_FIELD_OPTIONS)}


def _alters_values(cls: type[BaseModel]) -> bool:
    """Whether its config may change or refuse a value that already has its field's type."""
    return not _config_of(cls).keys() <= {"strict", "coerce_numbers_to_str"}


@lru_cache(maxsize=1024)
def _adapter(cls: type[BaseModel], name: str) -> TypeAdapter[Any] | None:
    field = cls.model_fields[name]
    hint: Any = Annotated[field.annotation, None, *hints.split_validators(field.metadata)[0]]
    holder = type("Holder", (), {"__annotations__": {name: hint}})
    if not builds_plainly(holder):
        return None
    try:
        return TypeAdapter(hint, config=ConfigDict(arbitrary_types_allowed=True, **_config_of(cls)))  # type: ignore[typeddict-item]
    except Exception:  # a model or dataclass has a config of its own
        return TypeAdapter(hint)
