"""A request's key: a digest of all of it, the same however and wherever the request was built."""

from __future__ import annotations

import dataclasses
import enum
import hashlib
import marshal
import weakref
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from itertools import chain
from operator import itemgetter
from typing import Any

from pydantic import BaseModel, SecretStr

MAX_DEPTH = 100
MAX_ITEMS = 200_000
LONG_TEXT = 200  # characters
MAX_REMEMBERED_CHARS = 16_000_000
MAX_REMEMBERED_KEYS = 20_000
_SCALARS = frozenset({str, int, float, bool, bytes, type(None)})
_STR, _TUPLE = frozenset({str}), frozenset({tuple})
_BY_TEXT = {"datetime", "decimal", "uuid", "pathlib", "fractions", "typing"}
_schemas: weakref.WeakKeyDictionary[type, Any] = weakref.WeakKeyDictionary()

# How to reduce a library's object to data, by the qualified name of any of its classes.
REDUCERS: dict[str, Callable[[Any], Any]] = {}
_reducers: dict[type, Callable[[Any], Any] | None] = {}


class Unkeyable(Exception):
    """The request holds an object with behaviour, or is too large."""


class Identity:
    """Stands for one object of this process. Whoever holds the key must keep the object alive."""

    def __init__(self, obj: Any) -> None:
        self.number = id(obj)


def key_of(*parts: Any, exact: bool = False) -> bytes:
    """Raises `Unkeyable`. Caches and job journals store these keys, so the result for a value must never change."""
    return digest_of(_Freezer(exact=exact).freeze(parts, 0))


def digest_of(data: Any) -> bytes:
    """A quicker key, for data that is known to be only scalars, lists and tuples."""
    return hashlib.blake2b(ascii(data).encode(), digest_size=20).digest()


def is_flat(values: Iterable[Any]) -> bool:
    return _SCALARS.issuperset(map(type, values))


class _TextDigests(dict[str, tuple[bytes]]):
    """The digests of recent long texts, so that a history is not hashed whole again on each turn.

    It is keyed by the text and not by its message, so a message that is changed in place cannot keep an old digest.
    Any thread uses it with no lock: a race only makes `chars` inexact.
    """

    chars = 0

    def __missing__(self, text: str) -> tuple[bytes]:
        if self.chars > MAX_REMEMBERED_CHARS:
            self.clear()
            self.chars = 0
        self.chars += len(text)
        found = self[text] = (hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=20).digest(),)
        return found


_text_digests = _TextDigests()


def shortened(content: Any, depth: int = 4) -> Any:
    """JSON-like data with a digest in the place of each long text, for a key that stays in this process."""
    if type(content) is str:
        return content if len(content) < LONG_TEXT else _text_digests[content]
    if type(content) is list and depth:
        return [shortened(part, depth - 1) for part in content]
    if type(content) is dict and depth:
        return {name: shortened(part, depth - 1) for name, part in content.items()}
    return content


_data_keys: dict[bytes, bytes] = {}  # equal data may marshal in several ways. Any thread uses it with no lock


def quick_digest(data: Any) -> Any:
    """A digest in the place of JSON-like data that many requests hold, for a key that stays in this process.

    An agent sends its tools' schemas and its history on every turn. `marshal` tells that they are unchanged many times
    faster than a walk. Data that holds any other object is returned as it is.
    """
    try:
        dumped = marshal.dumps(data)
    except ValueError:
        return data
    seen = hashlib.blake2b(dumped, digest_size=20).digest()
    if (key := _data_keys.get(seen)) is None:
        if len(_data_keys) >= MAX_REMEMBERED_KEYS:
            _data_keys.clear()
        key = key_of(data)
        with suppress(ValueError):
            if marshal.dumps(data) == dumped:  # or another thread has changed it, and the key may be of other content
                _data_keys[seen] = key
    return key


def key_or_none(*parts: Any) -> bytes | None:
    try:
        return key_of(*parts)
    except Unkeyable:
        return None


def exact_key(*parts: Any) -> bytes | None:
    """For the user's code, which can see the order of a dict and the id of a message."""
    try:
        return key_of(*parts, exact=True)
    except Unkeyable:
        return None


def sketch(value: Any, other: Callable[[Any], Hashable], depth: int = 3) -> Hashable:
    """A quick stand-in for a key: small data as it is, and `other` of the rest."""
    cls = type(value)
    if cls in _SCALARS:
        return value  # type: ignore[no-any-return]
    if cls not in (list, tuple, dict) or len(value) > 32 or not depth:
        return other(value)
    if cls is dict:
        return sketch(tuple(value), other, depth), sketch(tuple(value.values()), other, depth)
    if is_flat(value):
        return tuple(value)
    return tuple([item if type(item) in _SCALARS else sketch(item, other, depth - 1) for item in value])


class _Freezer:
    def __init__(self, *, exact: bool) -> None:
        self.items, self.exact = 0, exact

    def freeze(self, value: Any, depth: int, *, ordered: bool = False) -> Any:
        cls = type(value)
        if cls in _SCALARS:
            return value
        self.items += len(value) if cls is list or cls is tuple or cls is dict else 1
        if depth > MAX_DEPTH or self.items > MAX_ITEMS:
            raise Unkeyable("a value that is too large")
        depth += 1
        if cls is list or cls is tuple:
            if _SCALARS.issuperset(map(type, value)):
                return value
            if _TUPLE.issuperset(map(type, value)) and is_flat(chain.from_iterable(value)):  # such as headers
                return value
            return cls([item if type(item) in _SCALARS else self.freeze(item, depth) for item in value])
        if cls is dict:
            if _SCALARS.issuperset(map(type, value.values())) and _STR.issuperset(map(type, value)):
                flat = zip(map(repr, value), value.values(), strict=True)
                return dict(flat if ordered or self.exact else sorted(flat))
            # The order of a schema's properties is the order in which a model writes them.
            pairs = [
                (
                    repr(k) if type(k) is str else repr(self.freeze(k, depth)),
                    v if type(v) in _SCALARS else self.freeze(v, depth, ordered=k == "properties"),
                )
                for k, v in value.items()
            ]
            return dict(pairs if ordered or self.exact else sorted(pairs, key=itemgetter(0)))
        if cls is set or cls is frozenset:
            return "set", sorted(repr(self.freeze(item, depth)) for item in value)
        message = self.exact and issubclass(cls, BaseModel) and "response_metadata" in vars(value)
        return cls.__module__, cls.__qualname__, self.freeze(vars(value) if message else _reduce(value, cls), depth)


def _reduce(value: Any, cls: type) -> Any:
    if cls not in _reducers:
        if len(_reducers) > 4096:
            _reducers.clear()
        names = (f"{base.__module__}.{base.__qualname__}" for base in cls.__mro__)
        _reducers[cls] = next((REDUCERS[name] for name in names if name in REDUCERS), None)
    if reducer := _reducers[cls]:
        return reducer(value)
    if cls is Identity:
        return value.number
    if issubclass(cls, SecretStr):
        return value.get_secret_value()
    if issubclass(cls, enum.Enum):
        return value.name
    if issubclass(cls, type):
        return _schema_of(value)
    if issubclass(cls, BaseModel):
        return vars(value), value.__pydantic_extra__, value.__pydantic_private__
    if dataclasses.is_dataclass(cls):
        try:
            return {field.name: getattr(value, field.name) for field in dataclasses.fields(cls)}
        except AttributeError as error:
            raise Unkeyable(f"a {cls.__name__} with a field that is not set") from error
    if cls.__module__.partition(".")[0] in _BY_TEXT:
        return repr(value)
    if issubclass(cls, str | tuple):
        return str.encode(value, errors="surrogatepass") if isinstance(value, str) else tuple(value)
    raise Unkeyable(f"a {cls.__name__}")


def _schema_of(cls: type) -> Any:
    """A schema defined inside a step is a new class on each run, but the same request."""
    if not issubclass(cls, BaseModel):
        return cls.__module__, cls.__qualname__, id(cls)
    if cls not in _schemas:
        try:
            _schemas[cls] = cls.__name__, key_of(cls.model_json_schema())
        except Exception as error:
            raise Unkeyable(f"the schema {cls.__name__}") from error
    return _schemas[cls]
