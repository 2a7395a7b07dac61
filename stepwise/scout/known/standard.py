"""The standard library: what is pure, what varies, and functions as values."""

from __future__ import annotations

import ast
import copy
import dataclasses
import datetime
import itertools
import operator
import re
import sys
from collections.abc import Callable
from functools import partial
from types import CoroutineType, FunctionType, MethodType
from typing import Any

from stepwise.scout import attributes, calling, containers, iteration, objects, operators, statements
from stepwise.scout.callbacks import calls_back
from stepwise.scout.knowledge import add, effects, knows, listed, opaque, pure, under, varies
from stepwise.scout.known.builtin import search, when
from stepwise.scout.reader import Reader
from stepwise.scout.source import is_generator
from stepwise.scout.values import (
    MISSING,
    Bound,
    Builtin,
    Closure,
    Context,
    Facade,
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
pure("ast.literal_eval", "tomllib._parser.loads", "difflib.get_close_matches", "shlex.split")
pure("types.SimpleNamespace", "uuid.UUID", "uuid.uuid5", "uuid.uuid3", "enum.*", "calendar.monthrange")
pure(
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
effects(*under("posix", "mkdir remove unlink rename system"), "shutil.*", reason="it changes files")
effects("subprocess.*", reason="it runs a program")
knows("typing.cast")(lambda r, hint, value: value)
knows("typing._BaseGenericAlias.__call__")(
    lambda r, alias, /, *args, **kwargs: calling.call(r, alias.__origin__, list(args), kwargs)
)
knows("enum.Enum.__format__")(lambda r, member, spec: operators.text(r, operators.text(r, member), format, spec))

pure("fnmatch.fnmatch", "fnmatch.fnmatchcase", "fnmatch.filter", "mimetypes.guess_type", "zlib.crc32")
pure(*under("platform", "system machine release node python_version"), kind=str)
pure(*under("_operator", "lt le eq ne ge gt not_ truth neg abs pow"), *under("yaml", "dump safe_dump"))
opaque("difflib.SequenceMatcher", "difflib.unified_diff", "difflib.ndiff")
opaque("xml.etree.ElementTree.XML", "email.message_from_string", "email.message_from_bytes", "email.utils.parseaddr")
# What pages and answers are parsed with.
opaque("bs4.BeautifulSoup", "lxml.html.fromstring", "html2text.html2text", "markdownify.markdownify")
opaque("markdown.core.markdown", "json_repair.json_repair.loads", "json_repair.json_repair.repair_json")
opaque("dateutil.parser._parser.parse", "dateutil.relativedelta.relativedelta")


@knows("builtins.input", "getpass.unix_getpass", "builtins.breakpoint")
def _ask_a_person(r: Reader, *args: Any) -> Any:
    r.block("interrupt", "it waits for a person")
    r.effect("interrupt", "it waits for a person")
    return Unknown(str)


calls_back("re.sub", "re.Pattern.sub", "json.dumps", kind=str)
calls_back("re.subn", "re.Pattern.subn", "json.loads")


def eager(r: Reader, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Lazy:
    """A function that gives a finite iterator over its arguments."""

    def gather(*args: Any, **kwargs: Any) -> list[Any]:
        elements = list(itertools.islice(function(*args, **kwargs), 10_001))
        check_size(len(elements), 10_000)
        return elements

    return iteration.lazy_over(r, r.native(gather, listed(r, args), kwargs, list))


add(eager, "re.finditer", "re.Pattern.finditer")
add(eager, *under("itertools", "product combinations permutations zip_longest batched pairwise accumulate"))


@knows("itertools.chain.from_iterable")
def _flatten(r: Reader, iterables: Any, /) -> Lazy:
    return iteration.new_lazy(
        r, lambda consume: iteration.for_each(r, iterables, lambda i: iteration.for_each(r, i, consume))
    )


knows("itertools.chain")(lambda r, *iterables: _flatten(r, iterables))


@knows("itertools.islice")
def _islice(r: Reader, iterable: Any, *bounds: Any) -> Lazy:
    if type(iterable) is not Lazy:
        part = r.native(slice, bounds, {}, slice)
        return iteration.lazy_over(r, containers.get_item(r, containers.build(r, list, iterable), part))
    if len(bounds) != 1 or type(bounds[0]) is not int:
        raise NotUnderstood("this part of an iterator")

    def push(consume: Callable[[Any], None]) -> None:
        def offer(pair: Any, stop: Callable[[Any], None]) -> None:
            consume(pair[1])
            when(r, operators.equal(r, pair[0], bounds[0]), partial(stop, None))

        if bounds[0]:
            search(r, calling.call(r, enumerate, [iterable, 1], {}), offer, None)

    return iteration.new_lazy(r, push)


@knows("itertools.groupby")
def _groupby(r: Reader, iterable: Any, key: Any = None) -> Lazy:
    elements = iteration.items(r, iterable)
    keys = elements if key is None else iteration.items(r, calling.call(r, map, [key, elements], {}))
    runs = r.native(lambda keys: [(k, len(list(same))) for k, same in itertools.groupby(keys)], [keys], {})
    if isinstance(elements, Unknown) or type(runs) is Unknown:
        group = r.heap.blurred(elements, r.needs(keys))
        return iteration.lazy_over(r, Unknown(list, group.needs, item=(Unknown(None, group.needs), group)))
    rest = iter(elements)
    return iteration.lazy_over(r, [(k, iteration.lazy_over(r, tuple(itertools.islice(rest, n)))) for k, n in runs])


class Digest(Facade):
    """A hash, as the bytes that it has been given. The real one is a C object that changes in place."""

    def __init__(self, r: Reader, make: Callable[..., Any], data: Any) -> None:
        self.make, self.state = make, r.heap.new({"data": data})

    def do_update(self, r: Reader, more: Any) -> None:
        r.heap.write(self.state)["data"] = operators.binary(r, "add", r.heap.read(self.state)["data"], more)

    def do_hexdigest(self, r: Reader) -> Any:
        return r.native(lambda data: self.make(data).hexdigest(), [r.heap.read(self.state)["data"]], {}, str)

    def do_digest(self, r: Reader) -> Any:
        return r.native(lambda data: self.make(data).digest(), [r.heap.read(self.state)["data"]], {}, bytes)


def _hash(r: Reader, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Digest:
    if any(type(option) not in (bool, int, bytes) for option in kwargs.values()):
        raise NotUnderstood("these arguments")
    return Digest(r, partial(function, **kwargs), args[0] if args else b"")


add(
    _hash,
    *under("_hashlib", "openssl_md5 openssl_sha1 openssl_sha256 openssl_sha512"),
    "_blake2.blake2b",
    "_blake2.blake2s",
)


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
    return _moment(now) if type(now) is datetime.datetime else now


def _moment(now: datetime.datetime) -> Unknown:
    day = now.date()

    def shifted(sign: int, r: Reader, span: Any) -> Any:
        if type(span) is not datetime.timedelta:  # another moment, or a span that is not known
            return Unknown(None, r.needs(span))
        return Unknown(datetime.datetime) if span.seconds else _moment(r.attempt(operator.add, now, sign * span))

    def strftime(r: Reader, pattern: Any = None, format: Any = None) -> Any:
        pattern = pattern or format
        daily = type(pattern) is str and not re.search(r"%[-_0^#]?[^aAbBCdDeFGhjmuUVwWxyY%_0^#-]", pattern)
        return now.strftime(pattern) if daily else Unknown(str)

    fields = {name: getattr(day, name) for name in ("year", "month", "day", "weekday", "isoweekday")}
    fields |= {"date": Builtin(lambda r: day), "strftime": Builtin(strftime), "__format__": Builtin(strftime)}
    fields |= {"__add__": Builtin(partial(shifted, 1)), "__sub__": Builtin(partial(shifted, -1))}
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
knows("operator.methodcaller")(
    lambda r, name, /, *args, **kwargs: Builtin(lambda r, obj: calling.method(r, obj, name, *args, **kwargs))
)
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


# Looking at functions and classes


def _inspect(r: Reader, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    subject = args[0] if args else None
    if type(subject) is Bound and function.__name__ != "signature":
        subject = subject.function
    if type(subject) is Closure and function.__name__ == "iscoroutinefunction":
        return isinstance(subject.node, ast.AsyncFunctionDef) and not is_generator(subject.node)
    if function.__name__ in ("isawaitable", "iscoroutine"):
        return objects.is_a(r, subject, CoroutineType)
    if function.__name__ == "isclass":
        return objects.is_a(r, subject, type)
    if type(subject) not in (FunctionType, MethodType):
        raise NotUnderstood("looking into this")
    return r.attempt(function, subject)


add(_inspect, *under("inspect", "isclass isfunction iscoroutinefunction isasyncgenfunction isawaitable iscoroutine"))
add(_inspect, "inspect.signature", "inspect.getdoc", *under("asyncio.coroutines", "iscoroutinefunction iscoroutine"))
pure("inspect.Signature.*", "inspect.Parameter.*")


@knows("importlib.import_module")
def _import_module(r: Reader, name: Any) -> Any:
    return statements.loaded(name) if type(name) is str else r.effect("not-understood", "it imports an unknown module")
