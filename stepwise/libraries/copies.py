"""Copies of LangChain's messages and results. They are several times quicker than `copy.deepcopy`."""

from __future__ import annotations

import copy
import marshal
from collections.abc import Callable
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult

from stepwise.calls.keys import is_flat
from stepwise.scout.kinds import SCALARS


def of_request(value: Any) -> Any:
    """Copy the lists, dicts and messages in a request. Any other object is shared."""
    if issubclass(type(value), BaseMessage):
        return _with_fields(value, _of_container(vars(value), of_request))
    return _of_container(value, of_request) if type(value) in (dict, list) else value


def of_result(value: Any) -> Any:
    """A deep copy of a model's result."""
    cls = type(value)
    if cls in (ChatResult, ChatGeneration, AIMessage) and not (value.__pydantic_extra__ or value.__pydantic_private__):
        return _with_fields(value, of_result(vars(value)))
    if issubclass(cls, str):
        return value
    if cls is dict:
        try:
            if (twin := marshal.loads(marshal.dumps(value))) == value:  # it would turn a numpy number into bytes
                return twin
        except ValueError:  # it holds more than built-in data
            pass
    return _of_container(value, of_result) if cls in (dict, list) else copy.deepcopy(value)


def of_chunk(chunk: ChatGenerationChunk) -> Any:
    """LangChain only sets attributes of a chunk's message as it passes, so a shallow copy is enough."""
    message = _with_fields(chunk.message, vars(chunk.message).copy())
    return _with_fields(chunk, vars(chunk) | {"message": message})


def _of_container(value: Any, copied: Callable[[Any], Any]) -> Any:
    if not value or is_flat(value if type(value) is list else value.values()):
        return value.copy()
    if type(value) is list:
        return [part if type(part) in SCALARS else copied(part) for part in value]
    return {name: part if type(part) in SCALARS else copied(part) for name, part in value.items()}


def _with_fields(model: Any, fields: dict[str, Any]) -> Any:
    """A pydantic model like this one, with other fields and no validation."""
    twin, set_slot = object.__new__(type(model)), object.__setattr__
    set_slot(twin, "__dict__", fields)
    set_slot(twin, "__pydantic_fields_set__", model.__pydantic_fields_set__.copy())
    set_slot(twin, "__pydantic_extra__", None if (extra := model.__pydantic_extra__) is None else extra.copy())
    set_slot(twin, "__pydantic_private__", None if (own := model.__pydantic_private__) is None else own.copy())
    return twin
