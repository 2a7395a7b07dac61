"""Which classes are plain data, so that library code can handle their instances without running the user's."""

from __future__ import annotations

import collections
import dataclasses
import enum
import types
import typing
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, partial, partialmethod, singledispatchmethod
from typing import Any, TypeVar, cast

from pydantic import BaseModel

from stepwise.scout import quoted
from stepwise.scout.source import is_framework, is_standard
from stepwise.scout.values import MISSING, NOTHING, Needs, Unknown

F = TypeVar("F", bound=Callable[..., Any])

SCALARS = frozenset({str, int, float, bool, bytes, complex, type(None), type(...), type(NotImplemented), range})
LISTS = frozenset({list, collections.deque})
DICTS = frozenset({dict, collections.defaultdict, collections.OrderedDict, collections.Counter})
CONTAINERS = LISTS | DICTS | {set}
VIEWS = frozenset(
    type(view)
    for d in (dict[int, int](), collections.OrderedDict[int, int]())
    for view in (d.keys(), d.values(), d.items())
)

# Classes whose instances never change, and hold nothing that needs looking into. So are all type hints.
_ATOMS = {
    "datetime": "date time datetime timedelta timezone IsoCalendarDate",
    "decimal": "Decimal DecimalTuple",
    "fractions": "Fraction",
    "inspect": "Signature Parameter _ParameterKind",
    "uuid": "UUID SafeUUID",
    "re": "Pattern Match RegexFlag",
    "pathlib": "PurePosixPath PureWindowsPath PosixPath WindowsPath",
    "zoneinfo": "ZoneInfo",
}
# The qualified names of library classes that are plain data. `$` ends a name, and anything else is a prefix.
DATA_CLASSES = [
    *(f"builtins.{name}$" for name in "object str int float bool tuple list dict slice".split()),  # noqa: SIM905
    *(f"enum.{name}$" for name in ("Enum", "ReprEnum", "IntEnum", "StrEnum", "Flag", "IntFlag")),
    *(f"urllib.parse.{kind}Result" for kind in ("Parse", "Split", "Defrag")),
    *(f"urllib.parse._{kind}ResultMixin" for kind in ("", "Netloc")),
    *(f"pydantic.types.{name}$" for name in ("_SecretBase", "_SecretField", "SecretStr", "SecretBytes", "ByteSize")),
    "abc.ABC$",
    "typing.Generic$",
    "typing.Protocol$",
    "types.SimpleNamespace$",
    "string.Template$",
    "pydantic.main.BaseModel$",
    "pydantic.root_model.RootModel",
]
# The special methods that library code does not call on data that it is given. Any other is a hook.
_INERT = """
init post_init enter exit aenter aexit setattr delattr setitem delitem init_subclass class_getitem await aiter anext
set_name pydantic_init_subclass get_pydantic_core_schema get_pydantic_json_schema annotate annotate_func new_member
"""
_HEAP_TYPE, _IMMUTABLE = 1 << 9, 1 << 8  # of a class's `__flags__`
_SLOT_WRAPPER = types.WrapperDescriptorType
_NO_HOOKS = frozenset(f"__{name}__" for name in _INERT.split())
_BUILDERS = ("__init__", "__new__", "__post_init__", "model_post_init", "__setattr__", "_missing_")
_SCHEMA_HOOKS = (
    "__get_pydantic_core_schema__", "__get_pydantic_json_schema__", "model_json_schema", "__init_subclass__",
    "__pydantic_init_subclass__",
)  # fmt: skip


def by_class(function: F) -> F:
    """Remember what a function says of each class."""
    return cast(F, lru_cache(maxsize=4096)(function))


def name_of(thing: Any) -> str:
    return f"{thing.__module__}.{thing.__qualname__}"


def lookup(cls: type, name: str) -> Any:
    """A class attribute, without running any descriptor."""
    for base in cls.__mro__:
        if name in base.__dict__:
            return base.__dict__[name]
    return MISSING


def is_instance(value: Any, cls: Any) -> bool:
    """`isinstance` that never asks the value, whose `__class__` may be the user's property."""
    return issubclass(type(value), cls)


@by_class
def is_atom(cls: type) -> bool:
    if cls in SCALARS or cls in (types.GenericAlias, types.UnionType, object):
        return True
    package = cls.__module__.partition(".")[0]
    if package in ("typing", "typing_extensions") or cls.__name__ in _ATOMS.get(package, "").split():
        return is_framework(package)
    return name_of(cls) == "pydantic.fields.FieldInfo" or (issubclass(cls, enum.Enum) and is_data(cls))


@by_class
def is_data(cls: type) -> bool:
    """Whether printing, comparing, copying or dumping an instance runs only library code."""
    if issubclass(cls, BaseModel) and any(map(is_hand_written, _serializers(cls))):
        return False
    # A library's methods call each other, so overriding one of them is a hook too.
    bases = [base for base in cls.__mro__ if _listed(base) and base.__module__.startswith(("langchain", "string"))]
    inherited = {name for base in bases for name in vars(base)}

    def hooks(base: type) -> list[str]:
        return [name for name in vars(base) if name in inherited or (name.endswith("__") and name not in _NO_HOOKS)]

    return all(_listed(base) or (_pure_python(base) and not _defines(base, hooks(base))) for base in cls.__mro__)


@by_class
def is_proxy(cls: type) -> bool:
    """Whether C code looks an instance's attributes up elsewhere, as for `weakref.proxy` and wrapt's proxies."""
    return any(
        base.__name__.endswith(("Proxy", "ProxyType")) and type(vars(base).get("__getattribute__")) is _SLOT_WRAPPER
        for base in cls.__mro__
    )


def attributes_of(obj: Any) -> dict[str, Any] | None:
    try:
        found = object.__getattribute__(obj, "__dict__")
    except AttributeError:
        return None
    return found if type(found) is dict else None


@by_class
def has_slots(cls: type) -> bool:
    return not issubclass(cls, BaseModel) and any(base.__dict__.get("__slots__") for base in cls.__mro__)


def _serializers(cls: type[BaseModel]) -> list[Any]:
    found = cls.__pydantic_decorators__
    hooks: list[Any] = [*found.field_serializers.values(), *found.model_serializers.values()]
    hooks += found.computed_fields.values()
    hooks += [m for field in cls.model_fields.values() for m in field.metadata if "Serializer" in type(m).__name__]
    return [*(hook.func for hook in hooks), *(cls.model_config.get("json_encoders") or {}).values()]


def overrides(cls: type, *names: str) -> str | None:
    """The first of these methods that the app has replaced with its own."""
    own = [base for base in cls.__mro__ if not is_framework(base.__module__)]
    return next((name for name in names for base in own if name in vars(base)), None)


@by_class
def builds_plainly(cls: type) -> bool:
    """Whether making an instance, its nested models included, runs only library code."""
    seen: dict[int, Any] = {}  # it keeps each hint, so that its id is not used again

    def check(hint: Any) -> bool:
        if not isinstance(hint, type) or typing.get_origin(hint):
            if may_run_own_code(hint):
                return False
            if id(hint) in seen:  # an alias may name itself
                return True
            seen[id(hint)] = hint
            return not has_own_schema(type(hint)) and all(map(check, inner_hints(hint)))
        if id(hint) in seen or _listed(hint) or is_atom(hint) or hint in CONTAINERS:
            return True
        seen[id(hint)] = hint
        return not builds_itself(hint) and all(check(part) for part in _parts(hint))

    return check(cls)


def may_run_own_code(hint: Any) -> bool:
    """Whether one part of a hint holds a function of the app's, or could stand for one."""
    function = getattr(hint, "func", None) or getattr(hint, "discriminator", None)
    return hint is quoted.ANY_CODE or is_hand_written(function)


def inner_hints(hint: Any) -> list[Any]:
    """What a generic type, an alias, a `NewType` or a `Field` is made of."""
    parts, kind = list(typing.get_args(hint)), type(hint).__name__
    if type(origin := typing.get_origin(hint)).__name__ == "TypeAliasType":
        return [origin, *parts]
    if kind == "TypeAliasType":
        return [hint.__value__, *quoted.named_in(hint.__value__, hint)]
    if kind == "NewType":
        return [hint.__supertype__]
    return [*hint.metadata, hint.discriminator] if kind == "FieldInfo" else parts


def has_own_schema(cls: type) -> bool:
    """Whether the app has told pydantic how to validate with this class."""
    own = (base for base in cls.__mro__ if not is_framework(base.__module__))
    return any("__get_pydantic_core_schema__" in vars(base) for base in own)


@by_class
def only_validates(cls: type) -> bool:
    """Whether all of the user's code in a pydantic model is its own validators and default factories.

    The scout can evaluate those.
    """
    if not issubclass(cls, BaseModel) or not (validators_of(cls) or _has_factories(cls)) or _has_hooks(cls):
        return False
    return all(map(builds_plainly.__wrapped__, _parts(cls)))  # type: ignore[attr-defined]  # a hint may be unhashable


def validators_of(cls: type[BaseModel]) -> list[Any]:
    found = cls.__pydantic_decorators__
    groups: list[Any] = [
        found.field_validators,
        found.model_validators,
        found.validators,
        found.root_validators,
    ]
    return [hook for group in groups for hook in group.values() if is_hand_written(hook.func)]


def hints_of(cls: type) -> dict[str, Any]:
    if issubclass(cls, BaseModel):
        return {name: field.annotation for name, field in cls.model_fields.items()}
    return {name: hint for base in reversed(cls.__mro__) for name, hint in getattr(base, "__annotations__", {}).items()}


def types_in(cls: type) -> list[Any]:
    """A class's hints, and all that they name in quotes."""
    hints = hints_of(cls)
    owners = {name: base for base in reversed(cls.__mro__) for name in getattr(base, "__annotations__", ())}
    named = (part for name, hint in hints.items() for part in quoted.named_in(hint, owners.get(name, cls)))
    return [*hints.values(), *named]


def unknown_of(hint: Any, needs: Needs = NOTHING) -> Unknown:
    """A pending value of a declared type."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    origin = list if origin is Sequence else origin
    if origin in (typing.Annotated, typing.Required, typing.NotRequired):
        return unknown_of(arguments[0], needs)
    if origin is typing.Literal:
        kinds = {type(option) for option in arguments}
        return Unknown(kinds.pop() if len(kinds) == 1 else None, needs, options=arguments)
    if origin in (list, set, dict) and arguments:
        item = unknown_of(arguments[-1], needs)
        return Unknown(origin, needs, item=item, plain=item.plain)
    if origin or hint in (Any, object) or not isinstance(hint, type):
        return Unknown(None, needs, plain=all(unknown_of(argument).plain for argument in arguments))
    if issubclass(hint, dict):
        return Unknown(dict, needs)
    return Unknown(hint, needs, plain=hint in CONTAINERS or is_atom(hint) or is_data(hint))


def _listed(cls: type) -> bool:
    if issubclass(cls, BaseException) and is_framework(cls.__module__):
        return True
    return f"{name_of(cls)}$".startswith(tuple(DATA_CLASSES))


def _pure_python(cls: type) -> bool:
    """Written in Python and outside the frameworks, whose objects keep state that we cannot see."""
    flags = cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE)
    return flags == _HEAP_TYPE and (not is_framework(cls.__module__) or cls.__module__ in ("types", "abc"))


def _defines(cls: type, names: Any) -> bool:
    return any(is_hand_written(cls.__dict__.get(name)) for name in names)


def is_hand_written(function: Any) -> bool:
    """Whether this is hand-written code, and not what dataclasses, pydantic or LangChain supply."""
    cls = type(function)
    if cls in (partial, partialmethod, cached_property, singledispatchmethod):
        return is_hand_written(function.func)
    if cls in (staticmethod, classmethod, types.MethodType):
        return is_hand_written(function.__func__)
    if issubclass(cls, property | enum.property):
        return is_hand_written(function.fget)
    if cls is not types.FunctionType:  # it may be the object that a decorator gave
        wrapped = (attributes_of(function) or {}).get("__wrapped__") if callable(function) else None
        own = callable(function) and not issubclass(cls, type) and not is_framework(cls.__module__)
        return own or is_hand_written(wrapped) if own or wrapped else False
    if "__wrapped__" in vars(function) and is_hand_written(function.__wrapped__):
        return True
    package = function.__globals__.get("__name__", "").partition(".")[0]
    generated = function.__code__.co_filename == "<string>" and "__create_fn__" in function.__code__.co_qualname
    supplied = package.startswith("namedtuple_") or package in ("pydantic", "pydantic_settings", "langchain_core")
    return not (generated or supplied or is_standard(package))


def builds_itself(cls: type) -> bool:
    """Whether making an instance runs code of the app's, apart from any in the types of its fields."""
    return _has_hooks(cls) or _has_factories(cls) or (issubclass(cls, BaseModel) and bool(validators_of(cls)))


def _has_hooks(cls: type) -> bool:
    if any(_defines(base, _BUILDERS + _SCHEMA_HOOKS) for base in cls.__mro__ if not _listed(base)):
        return True
    if issubclass(cls, BaseModel):
        extras = [cls.model_config.get("json_schema_extra"), *(f.json_schema_extra for f in cls.model_fields.values())]
        return any(map(callable, extras))
    return False


def _has_factories(cls: type) -> bool:
    if issubclass(cls, BaseModel):
        return any(_is_users_factory(field.default_factory) for field in cls.model_fields.values())
    if dataclasses.is_dataclass(cls):
        return any(_is_users_factory(field.default_factory) for field in dataclasses.fields(cls))
    return False


def _is_users_factory(factory: Any) -> bool:
    if factory is None or factory is dataclasses.MISSING:
        return False
    return not (builds_plainly(factory) if isinstance(factory, type) else _gives_a_literal(factory))


def _gives_a_literal(function: Any) -> bool:
    """Whether it is like `lambda: ["new"]`. Code that has no name, argument or inner function can reach nothing."""
    code = function.__code__ if type(function) is types.FunctionType else None
    if code is None or code.co_name != "<lambda>" or code.co_names or code.co_freevars or code.co_varnames:
        return False
    return types.CodeType not in map(type, code.co_consts)


def _parts(cls: type) -> list[Any]:
    metadata = [m for f in cls.model_fields.values() for m in f.metadata] if issubclass(cls, BaseModel) else []
    return [*types_in(cls), *metadata]
