"""The keys that a graph's input may have, to read a CSV file's cells and to catch a misspelt key."""

from __future__ import annotations

import difflib
import types
from collections import Counter
from typing import Any, Union, get_args, get_origin, get_type_hints

from stepwise.report.text import counted

MAX_UNKNOWN = 10


class InputKeys:
    """Counts the inputs' keys that the graph does not have. LangGraph would drop them silently."""

    def __init__(self, graph: Any) -> None:
        builder = getattr(graph, "builder", None)
        self._schema = builder.input_schema if builder else None
        self._channels = builder.schemas[self._schema] if builder else {"__root__": None}
        self._unknown = Counter[str]()

    @property
    def not_text(self) -> set[str]:
        """The keys that are declared as numbers, booleans, lists or dicts. Messages may be given as text."""
        return {key for key, kind in self._types().items() if key != "messages" and _is_json(kind)}

    @property
    def integers(self) -> set[str]:
        return {key for key, kind in self._types().items() if kind in (int, int | None)}

    def _types(self) -> dict[str, Any]:
        return {} if "__root__" in self._channels else get_type_hints(self._schema)

    def note(self, value: Any) -> None:
        if isinstance(value, dict) and "__root__" not in self._channels:
            for key in value:
                if key not in self._channels and (key in self._unknown or len(self._unknown) < MAX_UNKNOWN):
                    self._unknown[key] += 1

    def warnings(self) -> list[str]:
        return [
            f"The graph has no input {key!r:.60}, so that is ignored in {counted(count, 'input')}.{self._hint(key)}"
            for key, count in self._unknown.items()
        ]

    def _hint(self, key: str) -> str:
        near = difflib.get_close_matches(key.lower(), self._channels, n=1)
        return f" Did you mean {near[0]!r}?" if near else ""


def _is_json(kind: Any) -> bool:
    origin = get_origin(kind) or kind
    if origin in (Union, types.UnionType):
        return all(_is_json(each) for each in get_args(kind) if each is not types.NoneType)
    return isinstance(origin, type) and issubclass(origin, int | float | list | dict | tuple)
