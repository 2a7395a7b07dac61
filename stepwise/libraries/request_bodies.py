"""Spares OpenAI's SDK its slow walk over a request's body, where that walk has been seen to change nothing.

The SDK goes through every message and tool beside its type hints, to rename keys and to convert objects. For a long
history that is most of a call's CPU, and more than stepwise spends on the call. In plain JSON there is nothing to
convert, and whether a key is renamed depends only on its path. So a body of plain JSON is just copied, if the SDK has
already left each of its paths as it was.
"""

from __future__ import annotations

import sys
from contextlib import suppress
from typing import Any

from stepwise.calls.context import current
from stepwise.libraries import patching
from stepwise.runtime.patches import Purpose
from stepwise.runtime.sync_async import ASYNC, SYNC, BlockingIO, finish

MODULE = "openai._utils._transform"
MAX_UPDATES = 256  # then all paths are forgotten, since an app's keys may be data
_SCALARS = frozenset({str, int, float, bool, type(None)})
_ITEM = object()  # in a path, any item of a list

Paths = dict[Any, "Paths"]


class _NewPaths(dict[Any, Any]):
    """Gains each path that is looked up in it."""

    def __missing__(self, key: Any) -> Paths:
        return self.setdefault(key, _NewPaths())  # type: ignore[no-any-return]


def _copied(value: Any, paths: Paths) -> Any:
    """Raises `KeyError` at a path that is not among these, or at anything but plain JSON."""
    cls = type(value)
    if cls is dict:
        pairs = value.items()
        return {key: part if type(part) is str and key in paths else _copied(part, paths[key]) for key, part in pairs}
    if cls is list:
        return [_copied(part, paths[_ITEM]) for part in value]
    if cls not in _SCALARS:
        raise KeyError(cls)
    return value


def _merged(known: Paths, new: Paths) -> Paths:
    return known | {key: _merged(known.get(key, {}), inside) for key, inside in new.items()}


class _UnchangedPaths:
    """The paths that the SDK has left alone, by a body's type. Any thread uses it: a lost update costs only speed."""

    def __init__(self) -> None:
        self._paths: Paths = {}
        self._updates = 0

    def copy(self, body: dict[str, Any], hint: type) -> Any:
        """What the SDK would make of the body, or None if that is not known."""
        try:
            return _copied(body, self._paths[hint])
        except (KeyError, RecursionError):
            return None

    def learn(self, body: dict[str, Any], hint: type, made: Any) -> None:
        with suppress(KeyError, RecursionError):
            if _copied(body, paths := _NewPaths()) == made:
                self._updates += 1
                self._paths = _merged(self._paths if self._updates % MAX_UPDATES else {}, {hint: paths})


def install() -> None:
    module: Any = sys.modules[MODULE]
    transform, async_transform, is_given = module.transform, module.async_transform, module.is_given
    unchanged = _UnchangedPaths()

    async def transformed(io: BlockingIO, original: Any, data: Any, expected_type: Any) -> Any:
        here = current.get()
        if not (here and here.step.settings.mode == "on" and type(data) is dict and isinstance(expected_type, type)):
            return await io.call(original, data, expected_type)
        body = {name: value for name, value in data.items() if is_given(value)}
        if (made := unchanged.copy(body, expected_type)) is None:
            made = await io.call(original, data, expected_type)
            unchanged.learn(body, expected_type, made)
        return made

    def blocking(data: Any, expected_type: Any) -> Any:
        return finish(transformed(SYNC, transform, data, expected_type))

    async def awaiting(data: Any, expected_type: Any) -> Any:
        return await transformed(ASYNC, async_transform, data, expected_type)

    patching.replace(module, "transform", blocking, Purpose.SPEED)
    patching.replace(module, "async_transform", awaiting, Purpose.SPEED)
