"""A graph's state and triggers as they will be after some writes, without touching the real channels."""

from __future__ import annotations

from typing import Any

from langchain_core.messages import (
    AIMessage,
    BaseMessage,
    HumanMessage,
    RemoveMessage,
    SystemMessage,
    ToolMessage,
    convert_to_messages,
    message_chunk_to_message,
)
from langgraph.channels import (
    AnyValue,
    BinaryOperatorAggregate,
    EphemeralValue,
    LastValue,
    UntrackedValue,
)
from langgraph.constants import END
from langgraph.graph.message import REMOVE_ALL_MESSAGES

from stepwise.libraries.messages import pending_message
from stepwise.lookahead.simulate.edges import EVERY_KEY
from stepwise.run.channels import BRANCH, JOIN
from stepwise.run.compat import ADD_MESSAGES, DeltaChannel, get_overwrite
from stepwise.scout import aliases, attributes, calling, containers, iteration, objects, operators
from stepwise.scout.evaluator import Evaluator
from stepwise.scout.kinds import is_instance
from stepwise.scout.rules import add
from stepwise.scout.source import is_framework
from stepwise.scout.values import MADE_UP, MISSING, NotUnderstood, Unknown, id_text
from stepwise.trace.decisions import scout as reasons

_PLAIN_MESSAGES = frozenset({AIMessage, HumanMessage, SystemMessage, ToolMessage})


def reduced(r: Evaluator, spec: Any, old: Any, new: Any) -> Any:
    """A key's value after one write."""
    if type(new) is Unknown and new.absent:
        there = containers.present(r, new)
        return r.fork(new, [lambda: old, lambda: reduced(r, spec, old, there)])
    if type(spec) in (LastValue, AnyValue, UntrackedValue, EphemeralValue):
        return new
    if type(spec) not in (BinaryOperatorAggregate, DeltaChannel):
        if not is_framework(type(spec).__module__):
            aliases.hand_over(r, old, new)
            r.effect(reasons.CHANNEL.filled(cls=type(spec).__name__))
        return Unknown(None, r.derive(old, new))
    if type(new).__name__ == "Overwrite":
        return attributes.get(r, new, "value")
    if type(new) is dict and (overwrite := get_overwrite(r.heap.read(new) if not r.needs(new) else None))[0]:
        return overwrite[1]
    if type(spec) is DeltaChannel:
        return r.computed(_reduce, spec.reducer, r.heap.new([]) if old is MISSING else old, r.heap.new([new]))
    return new if old is MISSING else r.computed(_reduce, spec.operator, containers.present(r, old), new)


def _reduce(r: Evaluator, reducer: Any, old: Any, new: Any) -> Any:
    return calling.call(r, reducer, [old, new], {})


def apply(r: Evaluator, keys: dict[str, Any], values: dict[str, Any], writes: Any) -> dict[str, Any]:
    values = dict(values)
    for key, new in writes:
        for name in keys if key == EVERY_KEY else [key] * (key in keys):
            value = reduced(r, keys[name], values.get(name, MISSING), new)
            if value is not MISSING:
                values[name] = value
    return values


class Triggers:
    """Which nodes are due: plain edges fire at once, a list edge when all its sources have run, `defer` last."""

    def __init__(self, nodes: dict[str, Any], specs: dict[str, Any], channels: dict[str, Any] | None = None) -> None:
        self.nodes, self.specs = nodes, specs
        self.due: set[str] = set()
        self.deferred: set[str] = set()
        self.seen: dict[str, set[Any]] = {}
        for name, channel in (channels or {}).items():
            kind = type(channel).__name__
            waiting = kind.endswith("AfterFinish") and not channel.finished
            if kind.startswith("NamedBarrier") and channel.seen and (waiting or channel.seen != channel.names):
                for source in tuple(channel.seen):
                    self.signal(name, source)
            elif waiting and kind.startswith("LastValue") and channel.value is None:
                self.signal(name, None)

    def signal(self, channel: str, value: Any) -> None:
        spec = self.specs[channel]
        if channel.startswith(JOIN):
            self.seen.setdefault(channel, set()).add(value)
            if self.seen[channel] != spec.names:
                return
            del self.seen[channel]
            node = next(name for name, node in self.nodes.items() if channel in node.triggers)
        else:
            node = channel.removeprefix(BRANCH)
        (self.deferred if type(spec).__name__.endswith("AfterFinish") else self.due).add(node)

    def go_to(self, name: str) -> bool:
        if name != END and BRANCH + name in self.specs:
            self.signal(BRANCH + name, None)
        return name == END or BRANCH + name in self.specs

    def take(self) -> list[str]:
        if not self.due:
            self.due, self.deferred = self.deferred, set()
        due, self.due = sorted(self.due), set()
        return due


def _messages(r: Evaluator, value: Any, side: str) -> list[Any] | Unknown:
    elements = iteration.items(r, value) if operators.kind_of(r, value) in (list, None) else [value]
    if isinstance(elements, Unknown):
        return elements
    found = [m if _plain_id(r, m) else _message(r, m, f"{MADE_UP}{side} {n}") for n, m in enumerate(elements)]
    r.heap.new(found)
    return found


def _plain_id(r: Evaluator, value: Any) -> str | None:
    """The id of a real message of one of LangChain's own classes. Most of a long history is that, and is quick."""
    if type(value) not in _PLAIN_MESSAGES or r.tape or id(value.__dict__) in r.heap.overlay:
        return None
    identity = r.heap.read(value.__dict__, "id").get("id")
    return identity if type(identity) is str else None


def _message(r: Evaluator, value: Any, identity: str) -> Any:
    """A message that has an id. LangGraph would give it one in place."""
    kind = operators.kind_of(r, value)
    if not (kind and issubclass(kind, BaseMessage)) or kind.__name__.endswith("Chunk"):
        named = containers.find(r, value, "id") if type(value) is dict else MISSING
        value = r.native(
            lambda value: message_chunk_to_message(convert_to_messages([value])[0]), [value], {}, BaseMessage
        )
        if type(value) is Unknown and named is not MISSING:
            value = value.like(fields={"id": named})
    elif type(value) is not Unknown and vars(value).get("id") is not None and id(vars(value)) not in r.heap.overlay:
        return value
    if type(value) is Unknown and "id" not in value.fields and not value.options:
        if value.fields:  # a changed copy of some message, whose place it may take
            return value.like(fields=r.heap.read(value.fields) | {"id": Unknown(str, value.needs)})
        r.heap.escape([value], value.needs)
        return pending_message(value.kind or BaseMessage, value.needs) if value.kind is not BaseMessage else value
    if attributes.get(r, value, "id") is None:
        return objects.shallow_copy(r, value, id=identity)
    return value


def _add_messages(r: Evaluator, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    if len(args) != 2 or kwargs.get("format"):
        return _unknown_messages(r, *args)
    if type(args[1]) is Unknown and args[1].options:
        return r.each(args[1], lambda option: _add_messages(r, function, [args[0], option], kwargs))
    r.found.uses_ids = True
    # The ids that we make up are the same in every pass, so that later steps stay cached.
    left = _messages(r, args[0], "kept")
    right = _messages(r, args[1], f"{r.context.writing} {0 if isinstance(left, Unknown) else len(left)}")
    if isinstance(right, Unknown) or any(_has_vague_id(r, message, left) for message in right):
        return _unknown_messages(r, left, right)
    for index, message in reversed(list(enumerate(right))):
        if is_instance(message, RemoveMessage) and message.id == REMOVE_ALL_MESSAGES:
            return r.heap.new(right[index + 1 :])
    if isinstance(left, Unknown):
        return _unknown_messages(r, left, right)
    merged = {_plain_id(r, message) or _identity(r, message): message for message in left}
    for message in right:
        if operators.kind_of(r, message) is not RemoveMessage:
            merged[_identity(r, message)] = message
        elif merged.pop(_identity(r, message), None) is None:
            raise NotUnderstood("removing a message that is not there")
    return r.heap.new(list(merged.values()))


def _unknown_messages(r: Evaluator, *sources: Any) -> Unknown:
    needs = r.derive(*sources)
    return Unknown(list, needs, item=Unknown(BaseMessage, needs))


def _identity(r: Evaluator, message: Any) -> Any:
    identity = attributes.get(r, message, "id") if type(message) is not Unknown or "id" in message.fields else message
    return _key_of(identity)


def _key_of(identity: Any) -> Any:
    identity = id_text(identity)
    return id(identity) if type(identity) is Unknown else identity


def _has_vague_id(r: Evaluator, message: Any, left: Any) -> bool:
    """It may remove or replace any message: its id is unknown, and neither new nor one that is pending in the list."""
    if type(message) is Unknown and not message.options and "id" not in message.fields:
        return False
    identity = id_text(attributes.get(r, message, "id"))
    if type(identity) is not Unknown or (identity.fields and operators.kind_of(r, message) is not RemoveMessage):
        return False
    if identity.options and all(one is None or (type(one) is Unknown and one.fields) for one in identity.options):
        known = set() if isinstance(left, Unknown) else {_identity(r, other) for other in left}
        return any(one is not None and _key_of(one) in known for one in identity.options)
    return isinstance(left, Unknown) or _identity(r, message) not in {_identity(r, other) for other in left}


add(_add_messages, *ADD_MESSAGES)
