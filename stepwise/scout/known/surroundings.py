"""What the scout may look at outside the process's objects: the environment, context variables and regular files."""

from __future__ import annotations

import contextvars
import io
import json
import os
import stat
from collections.abc import Callable
from typing import Any

from stepwise.scout import calling, containers
from stepwise.scout.knowledge import add, knows, pure, under
from stepwise.scout.reader import Reader
from stepwise.scout.values import (
    MAX_TEXT,
    Context,
    NotUnderstood,
    Raised,
    Unknown,
    check_size,
)

pure("os.getenv", "posix.listdir")


@knows("os._Environ.__getitem__")
def _variable(r: Reader, environment: Any, name: Any, /) -> Any:
    return r.native(os.environ.__getitem__, [name], {}, str)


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


def _regular(path: Any) -> None:
    """Reading a pipe or a device would take what the real run needs."""
    status = os.stat(os.fspath(path))
    if not stat.S_ISREG(status.st_mode) or os.fspath(path).startswith(("/proc", "/sys", "/dev")):
        raise Raised(None)
    check_size(status.st_size, MAX_TEXT)


def _from_file(r: Reader, read: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
    def checked(path: Any, *args: Any, **kwargs: Any) -> Any:
        _regular(path)
        return read(path, *args, **kwargs)

    try:
        return r.native(checked, args, kwargs, str)
    except Raised as raised:
        if raised.error is None:
            raise NotUnderstood("reading what is not a regular file") from None
        raise


class File(Context):
    def __init__(self, content: Any) -> None:
        super().__init__()
        self.content = content

    def do_read(self, r: Reader) -> Any:
        content, self.content = self.content, Unknown()
        return content

    def do_readlines(self, r: Reader) -> Any:
        return r.native(lambda text: io.StringIO(text).readlines(), [self.do_read(r)], {}, list)

    do_iter = do_readlines


@knows("io.open", "_io.open", "pathlib.Path.open", "pathlib._local.Path.open")
def _open(r: Reader, file: Any, mode: Any = "r", **options: Any) -> Any:
    if type(mode) is not str or set(mode) - set("rtb"):
        return r.effect("effect", "it opens a file for writing")

    def read(path: Any, **options: Any) -> Any:
        with open(path, mode, **options) as opened:
            return opened.read()

    return File(_from_file(r, read, [file], options))


knows("json.load")(lambda r, file, /: r.native(json.loads, [calling.method(r, file, "read")], {}))


def _path_method(r: Reader, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    name = function.__name__
    if name in ("read_text", "read_bytes"):
        return _from_file(r, function, args, kwargs)
    looks = name in ("exists", "resolve", "absolute", "expanduser", "home", "cwd") or name.startswith("is_")
    if looks or "Pure" in function.__qualname__ or isinstance(function, type):
        return r.native(function, args, kwargs)
    return r.effect("effect", f"Path.{name} uses the file system")


add(_path_method, "pathlib.*")
pure(*under("genericpath", "exists isfile isdir"), kind=bool)
