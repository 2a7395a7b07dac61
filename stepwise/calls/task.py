"""One invocation, as serving sees it."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass(eq=False)
class Task:
    """Deadlines count from `began`, in seconds since the epoch. It ends when the run returns, pauses or fails."""

    began: float = field(default_factory=time.time)
    thread: str | None = None  # a digest of the checkpointer's thread id
    ended: bool = False
    _endings: list[Callable[[], object]] = field(default_factory=list)

    def at_end(self, action: Callable[[], object]) -> None:
        """`action` must be quick, and harmless if it runs twice."""
        self._endings.append(action)
        if self.ended:
            action()

    def end(self) -> None:
        self.ended = True
        while self._endings:
            self._endings.pop()()
