"""What a trace holds of a prompt and its answer without holding their text: sizes, names and short checksums.

    offset     8  16    32        64                128 ...
    opening    ▪──▪─────▪─────────▪─────────────────▪     all the text up to there
    landmarks                                       ▪     the words that follow the next full stop

Equal openings show a shared prefix. Equal landmarks after unequal openings show a changing value above text that
stays the same. A plain checksum gives a short text away to whoever tries candidates, so a trace that may not hold
the text holds its outline `keyed`.
"""

from __future__ import annotations

import hashlib
import json
import marshal
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from operator import itemgetter
from typing import Any, NamedTuple
from zlib import crc32

OFFSETS = tuple(2**power for power in range(3, 19))
FIRST_LANDMARK = OFFSETS.index(128)
WIDTH = 4  # hex digits in a checksum
MAX_DECISION = 400  # characters; a longer answer is prose, and not a choice among a few
CHARS_PER_TOKEN = 4
MAX_TOOL_SETS = 256
LONG_PROMPT = 4096  # characters; a shorter one is not worth remembering
RECENT_PROMPTS = 4  # as many conversations as may take turns in a run
_ROLES = {"human": "user", "ai": "assistant", "developer": "system", "function": "tool"}
ROLES = ("system", "user", "assistant", "tool")
_STOP = re.compile(r"[.\n]")


@dataclass(slots=True)
class Outline:
    """What is stored of one model call's prompt and answer."""

    chars: int = 0  # of all the messages' text
    system_chars: int = 0
    last: str = "user"  # the last message's role
    digest: str = ""
    opening: str = ""
    landmarks: str = ""
    tools: dict[str, int] = field(default_factory=dict)  # those offered, with the characters that describe each
    schema: str | None = None  # the name of the structured output
    called: list[str] | None = None  # None if the answer was not seen
    answer: str | None = None  # a digest, if it was short enough to be a decision
    choice: str | None = None  # only in trace format 1: the JSON of an answer that picked among its schema's labels
    key: str | None = None  # identifies the key of the checksums, if they have one. Compare only under the same key.

    def keyed(self, key: bytes) -> Outline:
        """A copy with keyed checksums. To whoever lacks the key, it shows only which texts are equal."""
        base = hashlib.blake2b(key=key, digest_size=4)

        def hide(purpose: str, checksum: str) -> str:
            digest = base.copy()
            digest.update(f"{purpose} {checksum}".encode())
            return digest.hexdigest()[: len(checksum)]

        def hide_each(purpose: str, checksums: str) -> str:
            starts = range(0, len(checksums), WIDTH)
            return "".join(hide(f"{purpose}{start}", checksums[start : start + WIDTH]) for start in starts)

        return Outline(
            chars=self.chars,
            system_chars=self.system_chars,
            last=self.last if self.last in ROLES else "user",  # a role may be a person's name
            digest=hide("digest", self.digest),
            opening=hide_each("opening", self.opening),
            landmarks=hide_each("landmark", self.landmarks),
            tools=self.tools,
            schema=self.schema,
            called=self.called and [name if name in self.tools else "*" for name in self.called],  # or it was made up
            answer=self.answer and hide("answer", self.answer),
            key=base.hexdigest(),
        )

    def opens(self, index: int) -> str | None:
        """The checksum of the text up to `OFFSETS[index]`, written as a rule takes it."""
        found = self.opening[index * WIDTH : (index + 1) * WIDTH]
        return f"{OFFSETS[index]}:{found}" if found else None

    def landmark(self, index: int) -> str:
        """The checksum of the words after the first full stop beyond `OFFSETS[index]`."""
        return self.landmarks[(index - FIRST_LANDMARK) * WIDTH :][:WIDTH]

    def meets(self, *, opens: str | None, last: str | None, returns: str | None, max_chars: int | None = None) -> bool:
        """Whether it meets the part of a rule's condition that needs no text."""
        if opens is not None and opens not in map(self.opens, range(len(OFFSETS))):
            return False
        return (
            last in (None, self.last)
            and returns in (None, self.schema)
            and (max_chars is None or self.chars <= max_chars)
        )


@dataclass(frozen=True, slots=True)
class Answer:
    """A model's answer, whichever library or wire format it came in."""

    text: str = ""
    calls: tuple[tuple[str, str], ...] = ()  # each tool's name, and its arguments as JSON

    @property
    def digest(self) -> str | None:
        """The same for answers that differ only in outer white space or in how their JSON is laid out."""
        if len(self.text) + sum(len(arguments) for _, arguments in self.calls) > MAX_DECISION:
            return None
        return hashlib.blake2b(_bytes(self._canonical()), digest_size=3).hexdigest()

    def same_as(self, other: Answer) -> bool:
        return self._canonical() == other._canonical()

    def _canonical(self) -> str:
        calls = (f"{name}{_canonical(given or '{}')}" for name, given in self.calls)
        return "\0".join([_canonical(self.text.strip()), *calls])


@dataclass(frozen=True, slots=True)
class Question:
    """A request to a model, whichever library or wire format it came in."""

    messages: list[tuple[str, str]]  # role and text
    tools: dict[str, int] = field(default_factory=dict)
    schema: str | None = None

    @property
    def text(self) -> str:
        return "\n".join(filter(None, map(itemgetter(1), self.messages)))

    def outline(self, answer: Answer | None = None) -> Outline:
        return Outliner().outline(self, answer)

    def content(self, answer: Answer | None) -> dict[str, Any]:
        """What is stored under `store_content`."""
        return {"input": [{"role": role, "content": text} for role, text in self.messages]} | answer_content(answer)


class _Checksums(NamedTuple):
    text: str
    opening: tuple[str, ...]
    running: int  # the CRC of all of the text


class Outliner:
    """Outlines one run's prompts. Where one extends a recent one, as each turn of a chat does, only the rest is read.

    The texts themselves are compared, so a message that was changed in place is noticed. Any thread may call it.
    """

    def __init__(self) -> None:
        self._recent: tuple[_Checksums, ...] = ()

    def outline(self, question: Question, answer: Answer | None) -> Outline:
        text, messages = question.text, question.messages
        checksums = self._checksums(text)
        return Outline(
            chars=len(text),
            system_chars=sum([len(said) for role, said in messages if role == "system"]),
            last=messages[-1][0] if messages else "user",
            digest=_hex(checksums.running),
            opening="".join(checksums.opening),
            landmarks="".join([_landmark(text, at) for at in OFFSETS[FIRST_LANDMARK : len(checksums.opening)]]),
            tools=question.tools,
            schema=question.schema,
            called=[name for name, _ in answer.calls] if answer else None,
            answer=answer.digest if answer else None,
        )

    def _checksums(self, text: str) -> _Checksums:
        known = _NO_TEXT
        for each in self._recent:
            if len(each.text) > len(known.text) and text.startswith(each.text):
                known = each
        start, opening, running = len(known.text), list(known.opening), known.running
        for offset in OFFSETS[len(opening) :]:
            if offset > len(text):
                break
            running, start = crc32(_bytes(text[start:offset]), running), offset
            opening.append(_hex(running))
        found = _Checksums(text, tuple(opening), crc32(_bytes(text[start:]), running))
        if len(text) >= LONG_PROMPT:
            self._recent = (found, *(each for each in self._recent if each is not known))[:RECENT_PROMPTS]
        return found


_NO_TEXT = _Checksums("", (), 0)
_tool_sizes: dict[int, dict[str, int]] = {}  # see `_sizes_of`. Any thread uses it with no lock


def _landmark(text: str, offset: int) -> str:
    stop = _STOP.search(text, offset, offset + 256)
    at = stop.start() if stop else offset
    return _hex(crc32(_bytes(text[at : at + 32])))


def _hex(crc: int) -> str:
    return f"{crc & 0xFFFF:04x}"


def answer_content(answer: Answer | None) -> dict[str, Any]:
    if not answer or not answer.calls:
        return {"output": answer.text if answer else None}
    names, arguments = zip(*answer.calls, strict=True)
    return {"output": answer.text, "tool_calls": list(names), "tool_arguments": list(arguments)}


def question_of(messages: Iterable[tuple[Any, Any]], options: Mapping[str, Any]) -> Question:
    """Build a `Question` from roles with their content, and the request's other fields."""
    said = [
        (_role_named(role), content)
        if type(content) is str is type(role)
        else (_role(role, content), "\n".join(filter(None, _texts(content))))
        for role, content in messages
    ]
    tools = offered if isinstance(offered := options.get("tools"), list | tuple) else ()
    shape = options.get("response_format") or options.get("text_format") or _field(options.get("text"), "format")
    name = shape.__name__ if isinstance(shape, type) else _field(_field(shape, "json_schema") or shape, "name")
    return Question(said, _sizes_of(tools) if tools else {}, name if isinstance(name, str) else None)


def requested(body: Mapping[str, Any]) -> Question:
    """Read a request in OpenAI's or Anthropic's formats, as an SDK's arguments or as JSON."""
    turns = body.get("messages") or body.get("input") or []
    messages = [("system", body[name]) for name in ("system", "instructions") if body.get(name)]
    for turn in turns if isinstance(turns, list | tuple) else [{"role": "user", "content": turns}]:
        result = _field(turn, "output")
        messages.append(
            (_field(turn, "role") or ("tool" if result else "assistant"), _field(turn, "content") or result)
        )
    return question_of(messages, body)


def answered(reply: Any) -> Answer | None:
    """Read a whole reply in those formats, as an SDK's object or as JSON."""
    if choices := _field(reply, "choices"):
        message = _field(choices[0], "message")
        text, calls = _field(message, "content"), [_field(c, "function") for c in _field(message, "tool_calls") or ()]
    elif isinstance(blocks := _field(reply, "content") or _field(reply, "output"), list):
        text, calls = blocks, [block for block in blocks if _field(block, "type") in ("tool_use", "function_call")]
    else:
        return None
    pairs = ((_field(call, "name"), _field(call, "arguments") or json.dumps(_field(call, "input"))) for call in calls)
    return Answer("".join(_texts(text)), tuple(pairs))


def recorded(content: Mapping[str, Any] | None) -> tuple[Question, Answer | None] | None:
    """Read a model call's stored or imported content."""
    given = content.get("input") if content else None
    if not content or not given:
        return None
    question = requested({"messages": given, "tools": content.get("tools")})
    text, names, arguments = (content.get(name) for name in ("output", "tool_calls", "tool_arguments"))
    names = names if isinstance(names, list) else []
    if not isinstance(arguments, list) or len(arguments) != len(names):
        arguments = ["?" * (MAX_DECISION + 1)] * len(names)  # unknown, so that it counts as no decision
    calls = tuple(zip(map(str, names), map(str, arguments), strict=True))
    return question, Answer(text if isinstance(text, str) else "", calls) if text or calls else None


def _field(value: Any, name: str) -> Any:
    """Read without running any code of the value's."""
    return (value if isinstance(value, dict) else getattr(value, "__dict__", {})).get(name)


def _texts(content: Any, depth: int = 0) -> Iterator[str]:
    if isinstance(content, str):
        yield content
    elif isinstance(content, list | tuple) and depth < 3:
        for block in content:
            if _field(block, "type") != "reasoning":
                inner = block if isinstance(block, str) else _field(block, "text") or _field(block, "content")
                yield from _texts(inner, depth + 1)


def _role(role: Any, content: Any) -> str:
    if isinstance(content, list) and content and _field(content[-1], "type") == "tool_result":
        return "tool"
    return _role_named(role) if isinstance(role, str) else "user"


@lru_cache(maxsize=32)
def _role_named(role: str) -> str:
    name = role.removesuffix("MessageChunk").lower()
    return _ROLES.get(name, name)


def _sizes_of(tools: Any) -> dict[str, int]:
    """An agent offers the same tools on every turn, and `marshal` tells so sooner than they are written as JSON."""
    try:
        seen = hash(marshal.dumps(tools))
    except ValueError:  # they hold an object that is not data
        return dict(filter(None, map(_offered, tools)))
    if (sizes := _tool_sizes.get(seen)) is None:
        if len(_tool_sizes) >= MAX_TOOL_SETS:
            _tool_sizes.clear()
        sizes = _tool_sizes[seen] = dict(filter(None, map(_offered, tools)))
    return sizes.copy()


def _offered(tool: Any) -> tuple[str, int] | None:
    if isinstance(tool, str):
        return tool, 0
    if not isinstance(tool, dict):
        return (name, 0) if isinstance(name := _field(tool, "name") or _field(tool, "__name__"), str) else None
    name = _field(tool.get("function") or tool.get("toolSpec") or tool, "name")
    return (name, len(json.dumps(tool, default=lambda _: None, skipkeys=True))) if isinstance(name, str) else None


def _canonical(text: str) -> str:
    try:
        return json.dumps(json.loads(text), sort_keys=True) if text[:1] in ("{", "[") else text
    except (ValueError, RecursionError):
        return text


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
