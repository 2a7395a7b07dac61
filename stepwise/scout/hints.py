"""Finds the app's own validation code in a type hint, where no decorator on a model shows it.

Annotated[str, AfterValidator(mask)]    list[Masked]    a class with `__get_pydantic_core_schema__`
"""

from __future__ import annotations

import typing
from collections.abc import Iterator
from typing import Any

from pydantic import AfterValidator, BaseModel, BeforeValidator

from stepwise.scout.kinds import has_own_schema, inner_hints, may_run_own_code, types_in, validators_of


def runs_own_code(hint: Any) -> bool:
    """Whether validating a value runs code of the app's that belongs to no model, even if the value needs no change."""
    return any(map(_validates, _within(hint, {}, into_models=False)))


def holds_validators(hint: Any) -> bool:
    """Whether it, or a model anywhere inside it, has validators of the app's."""
    parts = _within(hint, {}, into_models=True)
    return any(_validates(part) or (_is_model(part) and validators_of(part)) for part in parts)


def split_validators(metadata: list[Any]) -> tuple[list[Any], list[Any], list[Any]]:
    """A field's other metadata, then the `BeforeValidator`s and `AfterValidator`s at its end, in the order they run."""
    end = len(metadata)
    while end and type(metadata[end - 1]) in (BeforeValidator, AfterValidator):
        end -= 1
    before = [each for each in reversed(metadata[end:]) if type(each) is BeforeValidator]
    return metadata[:end], before, [each for each in metadata[end:] if type(each) is AfterValidator]


def admits(hint: Any, cls: type | None) -> bool:
    """Whether an instance of a class is one of the hint's own types, and so is not built anew."""
    if cls is None or (issubclass(cls, BaseModel) and cls.model_config.get("revalidate_instances", "never") != "never"):
        return False
    if typing.get_origin(hint) is typing.Annotated:  # its metadata may convert any other value
        return issubclass(cls, BaseModel) and admits(typing.get_args(hint)[0], cls)
    if _is_union(hint):
        return any(admits(option, cls) for option in typing.get_args(hint))
    return hint is Any or hint in cls.__mro__


def _is_union(hint: Any) -> bool:
    return typing.get_origin(hint) in (typing.Union, type(int | str))


def _is_model(hint: Any) -> bool:
    return isinstance(hint, type) and not typing.get_origin(hint) and issubclass(hint, BaseModel)


def _within(hint: Any, seen: dict[int, Any], *, into_models: bool) -> Iterator[Any]:
    if id(hint) in seen:
        return
    seen[id(hint)] = hint  # which keeps its id from being used again
    yield hint
    parts = inner_hints(hint)
    if _is_model(hint):
        parts = [*hint.model_fields.values(), *types_in(hint)] if into_models else []
    elif isinstance(hint, type) and (into_models or issubclass(hint, dict)):  # a dataclass, or a TypedDict
        parts += types_in(hint)
    for part in parts:
        yield from _within(part, seen, into_models=into_models)


def _validates(part: Any) -> bool:
    cls = part if isinstance(part, type) else type(part)
    if has_own_schema(cls):
        return True
    # A callable is a reducer of LangGraph's, which pydantic ignores.
    if callable(part) or "Serializer" in cls.__name__:
        return False
    return may_run_own_code(part)
