"""Passes a stream of items from one thread to readers on any thread or event loop."""

from __future__ import annotations

from collections import deque
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Generic, TypeVar

T = TypeVar("T")


class StreamBuffer(Generic[T]):
    """One writer appends to `items` and never waits. Each reader keeps its own position, so it may start late.

    It needs no lock: a reader registers before it looks, and the writer appends before it wakes.
    """

    __slots__ = ("_waiters", "closed", "items")

    def __init__(self) -> None:
        self.items: list[T] = []
        self.closed = False
        self._waiters: deque[Future[None]] = deque()

    def push(self, item: T) -> None:
        self.items.append(item)
        self._wake()

    def close(self) -> None:
        self.closed = True
        if self._waiters:
            self._wake()

    def is_ready(self, position: int) -> bool:
        """Whether the item at this position has come, or never will."""
        return self.closed or position < len(self.items)

    def changed(self, position: int) -> Future[None]:
        """A future that is done at once if `is_ready(position)`, and otherwise at the next change.

        Check `is_ready` again after it. Cancelling it affects no other reader.
        """
        waiter: Future[None] = Future()
        self._waiters.append(waiter)
        if self.is_ready(position):
            self._wake()
        return waiter

    def _wake(self) -> None:
        for _ in range(len(self._waiters)):
            with suppress(IndexError, InvalidStateError):  # another thread woke it, or its reader gave up
                self._waiters.popleft().set_result(None)
