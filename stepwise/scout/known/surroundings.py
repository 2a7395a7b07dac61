"""What the scout may look at outside the process's objects: the environment and context variables."""

from __future__ import annotations

import contextvars
import os
import sys
from pathlib import Path
from typing import Any

from stepwise.scout import containers
from stepwise.scout.knowledge import add, knows, pure
from stepwise.scout.known import files
from stepwise.scout.reader import Reader
from stepwise.scout.values import (
    Context,
    NotUnderstood,
    Raised,
    Unknown,
)

pure("os.getenv")


@knows("os._Environ.__getitem__")
def _variable(r: Reader, environment: Any, name: Any, /) -> Any:
    return r.native(os.environ.__getitem__, [name], {}, str)


@knows("os._Environ.__setitem__")
def _set_variable(r: Reader, environment: Any, name: Any, value: Any, /) -> None:
    _set_variables(r, {name: value} if type(name) is str else {"": name})


def _set_variables(r: Reader, values: dict[str, Any]) -> None:
    """Steps often set their keys on every run, which changes something only the first time."""
    if any(type(value) is not str or os.environ.get(name) != value for name, value in values.items()):
        r.effect("effect", "it changes the environment")


@knows("dotenv.main.load_dotenv")
def _load_dotenv(r: Reader, dotenv_path: Any = None, *, verbose: Any = False, override: Any = False) -> Any:
    beside = [Path(r.frames[-1].file).absolute().parent, Path.cwd()]  # where it looks depends on how Python runs
    folders = [above for folder in beside for above in (folder, *folder.parents)]
    for path in [folder / ".env" for folder in folders] if dotenv_path is None else [dotenv_path]:
        if r.native(os.path.isfile, [path], {}) is not False:
            found = files.read(r, sys.modules["dotenv"].dotenv_values, [path], {})
            if type(found) is Unknown:
                raise NotUnderstood("a file that is not known yet")
            _set_variables(
                r, {k: v for k, v in found.items() if v is not None and (override is not False or k not in os.environ)}
            )
    return Unknown(bool)


def _mapping_method(r: Reader, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """What `collections.abc.Mapping` builds on `__getitem__`."""
    try:
        value = containers.get_item(r, args[0], args[1])
    except Raised as raised:
        if not isinstance(raised.error, KeyError):
            raise
        return kwargs.get("default", args[2] if args[2:] else None) if function.__name__ == "get" else False
    return value if function.__name__ == "get" else True


add(_mapping_method, "collections.abc.Mapping.get", "collections.abc.Mapping.__contains__")


def variables_of(r: Reader) -> contextvars.Context:
    return r.context.setdefault("variables", contextvars.copy_context())  # type: ignore[no-any-return]


@knows("_contextvars.ContextVar.get")
def _context_get(r: Reader, variable: contextvars.ContextVar[Any], /, *default: Any) -> Any:
    r.found.shows = r.found.personal = True
    return r.attempt(variables_of(r).copy().run, variable.get, *default)


@knows("_contextvars.ContextVar.set")
def _context_set(r: Reader, variable: contextvars.ContextVar[Any], value: Any, /) -> Any:
    if r.doubts or r.needs(value) or type(value) is Unknown:
        raise NotUnderstood("setting a context variable to what is not known yet")
    before = variables_of(r)
    r.context["variables"] = before.copy()
    r.context["variables"].run(variable.set, value)
    return Context(before)


@knows("_contextvars.ContextVar.reset")
def _context_reset(r: Reader, variable: Any, token: Any, /) -> None:
    if not isinstance(token, Context):
        raise NotUnderstood("this token")
    r.context["variables"] = token.value
