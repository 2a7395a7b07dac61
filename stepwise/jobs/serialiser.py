"""How a job's input, checkpoints, model calls, result and error are stored.

If the graph's checkpointer has a serialiser of its own, such as one that encrypts, all of them pass through it.
Otherwise they are JSON where that is enough, and else LangGraph's msgpack. Either way they are `tagging.tag`ged first,
so that they come back as they were. Of what that leaves to LangGraph, an exception comes back as its `repr`, and a
subclass of `str`, `list` or `dict` as the plain type.
"""

from __future__ import annotations

import base64
import json
from collections.abc import Callable
from functools import cache
from typing import Any

from stepwise.jobs import tagging
from stepwise.jobs.tagging import TAG
from stepwise.jobs.values import SHORTEST_KEY
from stepwise.runtime.errors import StepwiseError, warn_once
from stepwise.runtime.secrets import secret_variables

_SEALED = "sealed"
_HEADER = b"@"  # a checkpoint of format 1 is a msgpack map, which cannot begin so


class Unreadable(StepwiseError):
    """A value was stored by a graph's own serialiser, which is not at hand or cannot read it."""


class Serialiser:
    """Stores and loads one graph's values. `own` is its checkpointer's serialiser, or None for the default."""

    def __init__(self, own: Any = None, find: Callable[[str, str], type | None] | None = None) -> None:
        self.own, self._find = own, find or class_or_warning
        # A serialiser that the user wrote may treat a class specially, so it is given each object whole.
        whole = own is not None and not _is_stock(getattr(own, "serde", own))
        secrets = {name: value for name, value in secret_variables().items() if len(value) >= SHORTEST_KEY}
        self._tagger = tagging.Tagger(None if whole else _can_store, secrets)

    @classmethod
    def of(cls, graph: Any, find: Callable[[str, str], type | None] | None = None) -> Serialiser:
        serde = getattr(graph.checkpointer, "serde", None)
        plain = serde is None or (_is_stock(serde) and not (serde.pickle_fallback or serde._custom_unpack_ext_hook))
        return cls(None if plain else serde, find)

    def pack(self, value: Any, what: str = "state") -> Any:
        """A value as JSON, for a column of the queue. `what` names it in an error."""
        tree = self._tag(value, what)
        if self.own is None and _is_json(tree):
            return tree
        kind, data = self._dump(tree, what)
        return {TAG: _SEALED, "own": self.own is not None, "type": kind, "data": base64.b64encode(data).decode()}

    def unpack(self, stored: Any, *, objects: bool = True) -> Any:
        """The reverse of `pack`. Without `objects`, models and data classes come as dicts, and keys stay masked."""
        if is_sealed(stored):
            stored = self._load(stored["type"], base64.b64decode(stored["data"]), own=stored["own"])
        return tagging.untag(stored, self._find if objects else None)

    def seal(self, value: Any) -> Any:
        """`pack` for what is JSON already, and so needs nothing but the graph's own serialiser."""
        return value if self.own is None else self.pack(value)

    def unseal(self, stored: Any) -> Any:
        return self.unpack(stored) if is_sealed(stored) else stored

    def dumps(self, record: dict[str, Any]) -> bytes:
        """Serialise a checkpoint, or a task's writes."""
        kind, data = self._dump(self._tag(record, "state"), "state")
        return b"%s%s\n%s" % (_HEADER, json.dumps([kind, self.own is not None]).encode(), data)

    def loads(self, stored: bytes) -> Any:
        if not stored.startswith(_HEADER):
            return default_serde().loads_typed(("msgpack", stored))
        header, _, data = stored.partition(b"\n")
        kind, own = json.loads(header.removeprefix(_HEADER))
        return tagging.untag(self._load(kind, data, own=own), self._find)

    def _tag(self, value: Any, what: str) -> Any:
        try:
            return self._tagger.tag(value)
        except RecursionError:
            raise StepwiseError(f"The {what} cannot be stored: it nests too deeply, or holds itself.") from None

    def _dump(self, tree: Any, what: str) -> tuple[str, bytes]:
        try:
            kind, data = (self.own or default_serde()).dumps_typed(tree)
        except (TypeError, ValueError) as error:
            verb = "checkpointed" if what == "state" else "stored"
            raise StepwiseError(f"The {what} cannot be {verb}: {error}. Keep only data in it.") from None
        return kind, bytes(data)

    def _load(self, kind: str, data: bytes, *, own: bool) -> Any:
        if not own:
            return default_serde().loads_typed((kind, data))
        if self.own is None:
            raise Unreadable("It was stored by a serialiser that the graph's checkpointer no longer has. Restore that.")
        try:
            return self.own.loads_typed((kind, data))
        except Exception as error:
            raise Unreadable(
                f"The graph's serialiser cannot read what it stored ({type(error).__name__}). "
                "Give it the key that it had then."
            ) from error


def is_sealed(stored: Any) -> bool:
    return type(stored) is dict and stored.get(TAG) == _SEALED


def needs_the_graph(stored: Any) -> bool:
    return is_sealed(stored) and bool(stored["own"])


def class_or_warning(module: str, name: str) -> type | None:
    if (cls := tagging.loaded_class(module, name)) is None:
        advice = "Define it at the top of a module, and import that first."
        warn_once(f"job class {name}", f"A job's {module}.{name} comes back as its fields. {advice}")
    return cls


class _DataClasses:
    """The allowlist for msgpack: loaded classes that hold data. By default a checkpoint may name any function."""

    def __contains__(self, key: tuple[str, str]) -> bool:
        return tagging.loaded_class(*key) is not None


@cache
def default_serde() -> Any:
    from langgraph.checkpoint.serde import jsonplus

    hook = jsonplus._create_msgpack_ext_hook(_DataClasses())  # type: ignore[arg-type]
    return jsonplus.JsonPlusSerializer(__unpack_ext_hook__=hook)


def _is_stock(serde: Any) -> bool:
    return type(serde) is type(default_serde())


def _can_store(value: Any) -> bool:
    try:
        default_serde().dumps_typed(value)
    except TypeError:
        return False
    return True


def _is_json(tree: Any) -> bool:
    if type(tree) in (list, dict):
        return all(map(_is_json, tree.values() if type(tree) is dict else tree))
    return tree is None or type(tree) in (str, int, float, bool)
