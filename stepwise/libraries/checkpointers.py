"""Times a run's checkpointer: when it was loading or saving, and nothing of what it stored.

LangGraph calls a checkpointer outside any step, often on another thread, so the taps find the run by the checkpointer
and the thread id that they are given.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from time import perf_counter
from types import FunctionType
from typing import Any
from weakref import WeakValueDictionary

from stepwise.libraries import patching
from stepwise.runtime.patches import Purpose

MAX_INTERVALS = 10_000
_SYNC_METHODS = ("get_tuple", "put", "put_writes")
_METHODS = (*_SYNC_METHODS, "aget_tuple", "aput", "aput_writes")

_timers: WeakValueDictionary[tuple[int, str], CheckpointTimer] = WeakValueDictionary()


class CheckpointTimer:
    """Times one checkpointer's work for one thread id, for as long as it is referred to. Any thread adds to it."""

    def __init__(self, checkpointer: object, config: Any) -> None:
        self.began = perf_counter()
        self.intervals: list[tuple[float, float]] = []  # by `perf_counter`
        _timers[_key(checkpointer, config)] = self

    def busy_ms(self) -> list[tuple[float, float]]:
        """When the checkpointer was at work, in milliseconds since the timer began, with no overlaps."""
        merged: list[list[float]] = []
        for start, end in sorted(self.intervals):
            if not merged or start > merged[-1][1]:
                merged.append([start, end])
            elif end > merged[-1][1]:
                merged[-1][1] = end
        began = self.began
        return [(round((start - began) * 1000, 3), round((end - began) * 1000, 3)) for start, end in merged]


def install() -> None:
    from langgraph.checkpoint.base import BaseCheckpointSaver

    patching.for_subclasses(BaseCheckpointSaver, _tap)


def _tap(cls: type) -> None:
    """The async methods of LangGraph's in-memory saver only call its sync ones, which are timed."""
    in_memory = cls.__module__ == "langgraph.checkpoint.memory"
    for name in _SYNC_METHODS if in_memory else _METHODS:
        if type(original := vars(cls).get(name)) is FunctionType:
            timed = _timed_async if inspect.iscoroutinefunction(original) else _timed
            patching.replace(cls, name, timed(original), Purpose.SUBCLASSES)


def _key(checkpointer: object, config: Any) -> tuple[int, str]:
    try:
        return id(checkpointer), str(config["configurable"].get("thread_id"))
    except (LookupError, TypeError, AttributeError):
        return id(checkpointer), ""


def _note(checkpointer: object, config: Any, began: float) -> None:
    timer = _timers.get(_key(checkpointer, config))
    if timer and timer.began <= began and len(timer.intervals) < MAX_INTERVALS:
        timer.intervals.append((began, perf_counter()))


def _timed(original: Callable[..., Any]) -> Callable[..., Any]:
    def timed(self: object, /, *args: Any, **kwargs: Any) -> Any:
        began = perf_counter()
        try:
            return original(self, *args, **kwargs)
        finally:
            _note(self, args[0] if args else kwargs.get("config"), began)

    return timed


def _timed_async(original: Callable[..., Any]) -> Callable[..., Any]:
    async def timed(self: object, /, *args: Any, **kwargs: Any) -> Any:
        began = perf_counter()
        try:
            return await original(self, *args, **kwargs)
        finally:
            _note(self, args[0] if args else kwargs.get("config"), began)

    return timed
