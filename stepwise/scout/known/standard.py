"""The standard library: what is pure, what varies, and functions as values."""

from __future__ import annotations

import copy
import dataclasses
import datetime
import itertools
import operator
import re
import sys
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

from stepwise.scout import attributes, calling, containers, iteration, objects, operators
from stepwise.scout.kinds import DATA_CLASSES
from stepwise.scout.knowledge import add, effects, knows, pure, under, varies
from stepwise.scout.reader import Reader
from stepwise.scout.values import (
    MISSING,
    Bound,
    Builtin,
    Closure,
    Context,
    Lazy,
    NotUnderstood,
    Unknown,
    check_size,
)

pure(*(f"{module}.*" for module in ("math", "statistics", "decimal", "fractions", "unicodedata", "base64", "binascii")))
pure(
    *(
        f"{module}.*"
        for module in ("re", "datetime", "urllib.parse", "typing", "typing_extensions", "string", "zoneinfo")
    )
)
pure("json.loads", "ast.literal_eval", "tomllib._parser.loads", "difflib.get_close_matches", "shlex.split")
pure("types.SimpleNamespace", "uuid.UUID", "uuid.uuid5", "uuid.uuid3", "enum.*", "calendar.monthrange")
pure(
    "json.dumps",
    "pprint.pformat",
    "inspect.cleandoc",
    "shlex.quote",
    "html.escape",
    "html.unescape",
    kind=str,
)
pure(
    *under("textwrap", "dedent indent fill shorten"),
    *under("urllib.parse", "urlencode quote quote_plus"),
    kind=str,
)
pure("textwrap.wrap", *under("re", "findall split Pattern.findall Pattern.split"), kind=list)
pure(*under("datetime", "date.strftime datetime.strftime date.isoformat datetime.isoformat"), kind=str)
_PATHS = "join basename dirname split splitext abspath normpath relpath expanduser isabs"
pure(*under("posixpath", _PATHS), *under("ntpath", _PATHS), "posix.fspath", "posix.getcwd", "posix.cpu_count")

varies(*under("time", "time monotonic perf_counter process_time"), "random.Random.random", kind=float)
varies(*under("time", "time_ns monotonic_ns perf_counter_ns strftime localtime gmtime ctime"))
varies("uuid.uuid4", "uuid.uuid1", "secrets.*", "posix.urandom", "posix.getpid", "_thread.get_ident")
varies(*under("random.Random", "randint randrange uniform choice choices sample gauss"), "_random.Random.random")
varies("traceback.format_exc", "traceback.format_exception", kind=str)
effects(*under("posix", "mkdir remove unlink rename system"), "os.makedirs", "shutil.*", reason="it changes files")
effects("subprocess.*", reason="it runs a program")
knows("typing.cast")(lambda r, hint, value: value)

DATA_CLASSES.append(f"{__name__}.Digest")


@knows("builtins.input", "getpass.unix_getpass", "builtins.breakpoint")
def _ask_a_person(r: Reader, *args: Any) -> Any:
    r.block("interrupt", "it waits for a person")
    r.effect("interrupt", "it waits for a person")
    return Unknown(str)


def _substitute(r: Reader, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    if type(args[1] if len(args) > 1 else None) not in (Closure, FunctionType):
        return r.native(function, args, kwargs, str)
    callback = args[1]
    if r.needs(args) or any(type(argument) is Unknown for argument in args):
        r.fork(Unknown(None, r.needs(args)), [partial(calling.call, r, callback, [Unknown()], {}), lambda: None])
        return Unknown(str, r.needs(args))
    parts: list[Any] = []

    def replace(match: re.Match[str]) -> str:
        parts.append(calling.call(r, callback, [match], {}))
        return parts[-1] if type(parts[-1]) is str else ""

    result = r.attempt(function, args[0], replace, *args[2:], **kwargs)
    return result if all(type(part) is str for part in parts) else Unknown(str, r.needs(parts))


add(_substitute, "re.sub", "re.Pattern.sub")


def _eager(r: Reader, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Lazy:
    """A function that gives a finite iterator over its arguments."""

    def gather(*args: Any, **kwargs: Any) -> list[Any]:
        elements = list(itertools.islice(function(*args, **kwargs), 10_001))
        check_size(len(elements), 10_000)
        return elements

    listed = [iteration.items(r, argument) if type(argument) is Lazy else argument for argument in args]
    return iteration.lazy_over(r, r.native(gather, listed, kwargs, list))


add(_eager, "re.finditer", "re.Pattern.finditer")
add(_eager, *under("itertools", "product combinations permutations zip_longest batched pairwise accumulate"))


@knows("itertools.chain.from_iterable")
def _flatten(r: Reader, iterables: Any, /) -> Lazy:
    return iteration.new_lazy(
        r, lambda consume: iteration.for_each(r, iterables, lambda i: iteration.for_each(r, i, consume))
    )


knows("itertools.chain")(lambda r, *iterables: _flatten(r, iterables))


@knows("itertools.islice")
def _islice(r: Reader, iterable: Any, *bounds: Any) -> Lazy:
    if type(iterable) is Lazy:
        raise NotUnderstood("part of an iterator")
    return iteration.lazy_over(
        r, containers.get_item(r, containers.build(r, list, iterable), r.native(slice, bounds, {}, slice))
    )


class Digest:
    """A finished hash. The real one is a C object that the scout could not tell from any other."""

    def __init__(self, text: str) -> None:
        self.text = text

    def hexdigest(self) -> str:
        return self.text

    def update(self, more: bytes) -> None:
        """Never run: the scout only notes that the text is no longer known."""


add(
    lambda r, function, args, kwargs: r.native(
        lambda *a, **k: Digest(function(*a, **k).hexdigest()), args, kwargs, Digest
    ),
    *under("_hashlib", "openssl_md5 openssl_sha1 openssl_sha256 openssl_sha512"),
)
pure(f"{__name__}.Digest.hexdigest", kind=str)
knows(f"{__name__}.Digest.update")(
    lambda r, digest, more: attributes.set_(r, digest, "text", Unknown(str, r.needs(more)))
)
pure("builtins.mappingproxy.*", *under("yaml", "dump safe_dump"))


@knows("yaml.safe_load")
def _load_yaml(r: Reader, source: Any) -> Any:
    text = calling.method(r, source, "read") if isinstance(source, Context) else source
    return r.native(sys.modules["yaml"].safe_load, [text], {})


@knows("random.Random.shuffle")
def _shuffle(r: Reader, generator: Any, sequence: Any) -> None:
    if type(sequence) is not list:
        raise NotUnderstood("shuffling this")
    r.found.shows = True
    containers.blur(r, sequence, None)


# The date is stable for a run, and the time of day is not


def _now(r: Reader, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    r.found.shows = True
    now = r.native(function, args, kwargs)
    if type(now) is not datetime.datetime:
        return now
    day = now.date()

    def strftime(r: Reader, pattern: Any = None, format: Any = None) -> Any:
        pattern = pattern or format
        daily = type(pattern) is str and not re.search(r"%[-_0^#]?[^aAbBCdDeFGhjmuUVwWxyY%_0^#-]", pattern)
        return now.strftime(pattern) if daily else Unknown(str)

    fields = {name: getattr(day, name) for name in ("year", "month", "day", "weekday", "isoweekday")}
    fields |= {"date": Builtin(lambda r: day), "strftime": Builtin(strftime), "__format__": Builtin(strftime)}
    return Unknown(datetime.datetime, fields=fields)


@knows("time.strftime")
def _strftime(r: Reader, pattern: Any, /) -> Any:
    return calling.method(r, calling.call(r, datetime.datetime.now, [], {}), "strftime", pattern)


add(_now, *under("datetime", "datetime.now datetime.utcnow datetime.today date.today"))


# Functions as values


def _operator(name: str) -> Callable[..., Any]:
    in_place = name.startswith("i")
    apply = operators.in_place if in_place else operators.binary
    return lambda r, left, right, /: apply(r, name[in_place:].replace("concat", "add").rstrip("_"), left, right)


for _name in [
    "add",
    "iadd",
    "concat",
    "iconcat",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "or_",
    "ior",
    "and_",
    "xor",
]:
    knows(f"_operator.{_name}")(_operator(_name))
knows("_operator.getitem")(containers.get_item)
knows("functools.partial")(lambda r, function, /, *args, **kwargs: Bound(function, args, kwargs))
knows("functools.wraps")(lambda r, wrapped: Builtin(lambda r, function: function))
knows("contextlib.nullcontext")(lambda r, enter_result=None: Context(enter_result))
knows("contextlib.closing", "contextlib.aclosing")(lambda r, thing: Context(thing))
knows("copy.copy")(objects.shallow_copy)
add(lambda r, getter, args, kwargs: r.attempt(getter, *args), "operator.itemgetter", "operator.attrgetter")


@knows("operator.itemgetter.__call__", "operator.attrgetter.__call__")
def _getter(r: Reader, getter: Any, obj: Any, /) -> Any:
    def fetch(key: Any) -> Any:
        if type(getter) is operator.itemgetter:
            return containers.get_item(r, obj, key)
        value = obj
        for name in key.split("."):
            value = attributes.get(r, value, name)
        return value

    values = tuple(map(fetch, getter.__reduce__()[1]))
    return values[0] if len(values) == 1 else values


@knows("_functools.reduce")
def _reduce(r: Reader, function: Any, iterable: Any, initial: Any = MISSING, /) -> Any:
    total = r.heap.new({"so far": initial})

    def fold(element: Any) -> None:
        so_far = containers.present(r, r.heap.read(total)["so far"])
        r.heap.write(total)["so far"] = (
            element if so_far is MISSING else calling.call(r, function, [so_far, element], {})
        )

    iteration.for_each(r, iterable, fold)
    if (result := r.heap.read(total)["so far"]) is MISSING:
        raise operators.type_error("reduce() of empty iterable with no initial value")
    return containers.present(r, result)


class suppress(Context):
    def __init__(self, classes: tuple[type, ...]) -> None:
        super().__init__(None)
        self.classes = classes

    def do_exit(self, reader: Reader, *error: Any) -> Any:
        return error[0] is not None and issubclass(error[0], self.classes)


knows("contextlib.suppress")(lambda r, *classes: suppress(classes))


@knows("copy.deepcopy")
def deep_copy(r: Reader, value: Any, /) -> Any:
    """Unknown parts stay where they are, so that the known ones beside them are not lost."""
    content = r.heap.read(value)
    if type(content) is dict and r.needs(value):
        return r.heap.new({key: deep_copy(r, element) for key, element in content.items()})
    return value if type(value) is Unknown else r.native(copy.deepcopy, [value], {}, type(value))


pure("dataclasses.asdict", kind=dict)
pure("dataclasses.astuple")


def _describe(r: Reader, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    cls = args[0] if issubclass(type(args[0]), type) else operators.kind_of(r, args[0])
    return Unknown() if cls is None else r.attempt(function, cls)


add(_describe, "dataclasses.fields", "dataclasses.is_dataclass")


@knows("dataclasses.replace")
def _replace(r: Reader, obj: Any, /, **changes: Any) -> Any:
    if type(obj) is Unknown:
        return (
            r.each(obj, lambda option: _replace(r, option, **changes))
            if obj.options
            else objects.shallow_copy(r, obj, **changes)
        )
    kept = [field.name for field in r.attempt(dataclasses.fields, obj) if field.init and field.name not in changes]
    return calling.call(r, type(obj), [], {name: attributes.get(r, obj, name) for name in kept} | changes)
