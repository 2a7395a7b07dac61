"""A model request's conversation, as the values that a tool call could take its arguments from.

A value has *sources*, which say where it stood and never what it was:

    in a tool's result       the tool, and the path through its JSON
    in text                  the role, the value's shape, and the words beside it
    in an earlier call       the tool, and the argument's name
    in the instructions      the offset in the system prompt or in the tools' schemas

A source holds only hashes. It yields a value only from a conversation that holds that value.
"""

from __future__ import annotations

import json
import re
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

MAX_MESSAGES = 60  # the latest, and the first of the user's
MAX_TEXT = 2000  # characters of a text that are searched for words
MAX_JSON = 50_000
MAX_VALUES = 300  # of one message
MAX_VALUE = 300  # characters
MAX_DEPTH = 6
USER = ("",)  # see `Transcript.steps`

_WORD = re.compile(r"[#$@/]?\w+(?:[-.@/:+]+\w+)*")
_PHRASE = re.compile(r'"([^"\n]{2,80})"|`([^`\n]{2,80})`|\b([A-Z][a-z]+(?: [A-Z][a-z]+)+)')
_FIELD = re.compile(r"[A-Za-z_ ]+\d?")  # any other key is data, such as an id
_RUNS = re.compile(r"(.)\1+")
_LETTERS = re.compile(r"[^\W\d]+")
_CLASSES = str.maketrans(
    "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789", "a" * 26 + "A" * 26 + "9" * 10
)

Value = tuple[type, Any]  # with its class, since 1, 1.0 and True are equal but are different arguments


class ToolCall(NamedTuple):
    """A tool and its arguments, in the order in which the model wrote them. One that is no scalar is kept as JSON."""

    name: str
    arguments: tuple[tuple[str, Value], ...]

    @classmethod
    def of(cls, call: Any) -> ToolCall:
        return cls(call["name"], tuple((name, _value(value)) for name, value in call["args"].items()))

    def args(self) -> dict[str, Any]:
        return {name: json.loads(value) if kind is list else value for name, (kind, value) in self.arguments}


def _value(value: Any) -> Value:
    if value is None or type(value) in (str, int, float, bool):
        return type(value), value
    return list, json.dumps(value, default=repr)


class Mention(NamedTuple):
    """One place where a value stands in a message."""

    value: Value
    labels: tuple[str, ...] = ()  # the texts beside it in its record, by which a user may refer to it
    record: int = 0  # equal for the fields of one JSON object in a message


class Constant(NamedTuple):
    """The source of a value that stands in the instructions."""

    start: int
    length: int
    check: int  # the value's hash
    is_text: bool


class Spot(NamedTuple):
    """The source of a value that stands in a message."""

    sort: int  # see `Said.sort`
    field: int  # the hash of where in the message


class Together(NamedTuple):
    """The source of all of a call's arguments, where they are fields of one JSON object."""

    sort: int
    fields: tuple[int, ...]


Source = Spot | Constant | Together
Mentions = dict[int, list[Mention]]  # by `Spot.field`
Parsed = dict[Hashable, Mentions]  # by message. One run keeps it, so that each message is searched once


class Said(NamedTuple):
    """One message."""

    role: str
    text: str
    tool: str  # whose result it is
    calls: tuple[ToolCall, ...]

    @property
    def sort(self) -> int:
        return hash((self.role, self.tool, bool(self.calls)))

    @property
    def is_prose(self) -> bool:
        return not self.text.startswith(("{", "["))


class Transcript:
    """One request's messages. It belongs to one run, and is dropped with it.

    Fields:
        said: the messages, without the system's.
        turn: the index in `said` of the user's last message.
        news: the index of the first message after the model's last.
        calls: every call so far, and `recent`, those since the user's last message.
    """

    def __init__(self, messages: Sequence[Any], tools: Any, parsed: Parsed) -> None:
        self._tools, self._parsed = tools, parsed
        self._system = [_text_of(message) for message in messages[:2] if message.type == "system"]
        first = [message for message in messages[:-MAX_MESSAGES] if message.type == "human"][:1]
        self.said: list[Said] = []
        self.turn = self.news = 0
        names: dict[str, str] = {}
        for message in [*first, *messages[-MAX_MESSAGES:]]:
            fields = vars(message)
            if made := fields.get("tool_calls", ()):
                names.update((call["id"], call["name"]) for call in made)
            if message.type != "system":
                role, tool = message.type.lower()[:2], names.get(fields.get("tool_call_id", ""), "")
                self.turn = len(self.said) if role == "hu" else self.turn
                self.said.append(Said(role, _text_of(message), tool, tuple(map(ToolCall.of, made))))
                self.news = len(self.said) if role == "ai" else self.news
        self.calls = [call for said in self.said for call in said.calls]
        self.recent = [call for said in self.said[self.turn :] for call in said.calls]

    def _mentions_in(self, said: Said) -> Mentions:
        found = self._parsed.get(said)
        return self._parsed.setdefault(said, _mentions(said)) if found is None else found

    @cached_property
    def _by_sort(self) -> dict[int, list[int]]:
        found: dict[int, list[int]] = {}
        for index in reversed(range(len(self.said))):
            found.setdefault(self.said[index].sort, []).append(index)
        return found

    @cached_property
    def asked(self) -> tuple[str, str]:
        """The user's last message, and all of the user's messages, in lower case."""
        texts = [said.text[:MAX_TEXT].lower() for said in self.said if said.role == "hu"]
        return "".join(texts[-1:]), "\n".join(texts)

    @cached_property
    def steps(self) -> list[tuple[str, ...]]:
        """The tools of each message that called any, and `USER` for each of the user's."""
        steps = (said for said in self.said if said.calls or said.role == "hu")
        return [tuple(dict.fromkeys(call.name for call in said.calls)) or USER for said in steps]

    def words(self, index: int) -> list[str]:
        """The words of a message, in lower case and without digits."""
        return _LETTERS.findall(self._text(index).lower())

    def shapes(self, index: int) -> set[frozenset[str]]:
        """Which sorts of character each identifier in a message is made of."""
        words = (word for word in _WORD.findall(self._text(index)) if not word.isalpha())
        return {frozenset(shape_of(word)) - {"."} for word in words}

    def _text(self, index: int) -> str:
        return self.said[index].text[:MAX_TEXT] if 0 <= index < len(self.said) else ""

    @cached_property
    def _instructions(self) -> str:
        return "\n".join([json.dumps(self._tools, default=lambda _: None), *self._system])

    def sources_of(self, value: Value) -> list[Source]:
        found = (
            Spot(said.sort, field)
            for said in self.said
            for field, listed in self._mentions_in(said).items()
            if any(mention.value == value for mention in listed)
        )
        sources: list[Source] = [*dict.fromkeys(found)]
        kind, content = value
        text = content if kind in (str, list) else json.dumps(content)
        if (start := self._instructions.find(text)) >= 0:
            sources.append(Constant(start, len(text), hash(value), kind is str))
        return sources

    def together(self, values: tuple[Value, ...]) -> list[Source]:
        """The sources that have all of these values in one record."""
        found: dict[Source, None] = {}
        for said in self.said:
            fields = {
                (mention.record, mention.value): source
                for source, listed in self._mentions_in(said).items()
                for mention in listed
                if mention.record and mention.value in values
            }
            for record in dict.fromkeys(record for record, _ in fields):
                if all((record, value) in fields for value in values):
                    found[Together(said.sort, tuple(fields[record, value] for value in values))] = None
        return [*found]

    def at(self, source: Spot | Together) -> Iterator[tuple[int, list[Mention]]]:
        """The messages that have a source, the latest first, with their values there. Only its sort is searched."""
        for index in self._by_sort.get(source.sort, ()):
            mentions = self._mentions_in(self.said[index])
            if isinstance(source, Spot):
                if source.field in mentions:
                    yield index, mentions[source.field]
            elif source.fields[0] in mentions:
                yield index, _records(mentions, source.fields)

    def constant(self, source: Constant) -> Value | None:
        text = self._instructions[source.start : source.start + source.length]
        with suppress(ValueError):
            if hash(value := _value(text if source.is_text else json.loads(text))) == source.check:
                return value
        return None


def _records(mentions: Mentions, fields: tuple[int, ...]) -> list[Mention]:
    """For each record that has all of these fields, a tuple of its values there."""
    columns = [{one.record: one for one in mentions.get(field, ())} for field in fields]
    return [
        Mention((tuple, tuple(column[record].value for column in columns)), first.labels)
        for record, first in columns[0].items()
        if all(record in column for column in columns)
    ]


def _text_of(message: Any) -> str:
    content = message.content
    if isinstance(content, str):
        return content
    return "".join(part if isinstance(part, str) else str(part.get("text", "")) for part in content)


def _mentions(said: Said) -> Mentions:
    found: Mentions = {}
    for source, mention in islice(_search(said), MAX_VALUES):
        found.setdefault(hash(source), []).append(mention)
    return found


def _search(said: Said) -> Iterator[tuple[Hashable, Mention]]:
    yield from ((literal, Mention(_value(literal))) for literal in (True, False, None) if said.role == "hu")
    for call in said.calls:
        yield from (((call.name, name), Mention(value)) for name, value in call.arguments)
    origin, text = (said.role, said.tool), said.text.strip()
    if said.role == "to" and text.startswith(("{", "[")) and len(text) <= MAX_JSON:
        with suppress(ValueError, RecursionError):
            yield from _in_json(json.loads(text), origin)
            return
    if 0 < len(text) <= MAX_VALUE and said.role != "ai":
        yield origin, Mention((str, text))
    yield from _in_text(text[:MAX_TEXT], origin, names=said.role == "hu")


def _in_json(
    data: Any, path: tuple[Any, ...], labels: tuple[str, ...] = (), record: int = 0
) -> Iterator[tuple[Hashable, Mention]]:
    if type(data) not in (dict, list):
        if type(data) is not str or len(data) <= MAX_VALUE:
            yield path, Mention((type(data), data), labels, record)
    elif len(path) > MAX_DEPTH + 1:
        return
    elif type(data) is list:
        if 0 < len(data) <= 10 and type(data[0]) not in (dict, list):
            yield path, Mention(_value(data))
        for item in data:
            yield from _in_json(item, (*path, 0))
    else:
        labels = tuple(value.lower() for value in data.values() if type(value) is str and 3 < len(value) < 60)
        for key, item in data.items():
            if not (is_field := _FIELD.fullmatch(key)):
                yield (*path, 1), Mention((str, key))
            yield from _in_json(item, (*path, key if is_field else 0), labels, id(data))


def _in_text(text: str, origin: tuple[str, str], *, names: bool) -> Iterator[tuple[Hashable, Mention]]:
    """Words that look like identifiers. With `names`, also any other, by the words beside it."""
    words = ["", *_WORD.findall(text), ""]
    plain = [word.isalpha() and (word.islower() or word.istitle()) for word in words]
    for index in range(1, len(words) - 1):
        word, before = words[index], words[index - 1]
        if not plain[index]:
            yield (origin, shape := shape_of(word)), Mention((str, word))
            if marks := frozenset(shape) - frozenset("aA0123456789."):  # the same for all e-mail addresses, say
                yield (origin, marks), Mention((str, word))
            if word.isascii() and word.isdigit() and len(word) < 19:
                yield (origin, "number"), Mention((int, int(word)))
        elif names and word[0].isupper():
            yield (origin, before.istitle(), words[index + 1].istitle()), Mention((str, word))
            yield (origin, "after", before.lower()), Mention((str, word))
    if names:
        for match in _PHRASE.finditer(text):
            yield (origin, match.lastindex), Mention((str, match[match.lastindex or 0]))
        if len(words) > 2:
            yield (origin, "last"), Mention((str, words[-2]))


def shape_of(word: str) -> str:
    """`ada_9@x.org` is `a_9@a.a`. A code of capitals and digits in any order goes by its length."""
    if word.isalnum() and not any(map(str.islower, word)):
        return f"{'9' if word.isdigit() else 'A'}{len(word)}"
    return _RUNS.sub(r"\1", word.translate(_CLASSES))
