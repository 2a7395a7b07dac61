"""The parts of LangGraph's objects that a run keeps, so that the rest is freed when it would be in a plain run."""

from __future__ import annotations

from itertools import repeat
from typing import Any, NamedTuple


class LoopState(NamedTuple):
    """What we keep of LangGraph's loop. LangGraph frees the loop by counting references, so we hold none to it."""

    nodes: dict[str, Any]
    specs: dict[str, Any]
    channels: dict[str, Any]
    config: dict[str, Any]
    cache: Any
    interrupt_before: Any
    interrupt_after: Any
    step: int
    stop: int
    control: Any

    @classmethod
    def of(cls, loop: Any) -> LoopState:
        return cls._make(map(getattr, repeat(loop), cls._fields, repeat(None)))


class EndedTask(NamedTuple):
    """What we keep of a task after its superstep. Its config holds some sixty objects for the collector to walk."""

    id: str
    path: tuple[Any, ...]
    triggers: Any
    input: Any
    writes: Any

    @classmethod
    def of(cls, task: Any) -> EndedTask:
        return cls(task.id, task.path, task.triggers, task.input, task.writes)
