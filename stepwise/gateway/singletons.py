"""State that every run in the process shares, made on first use."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from stepwise.runtime import forks

T = TypeVar("T")

_lock = threading.RLock()
_shared: dict[Hashable, Any] = {}


def shared(make: Callable[..., T], *arguments: Hashable) -> T:
    """The process's one `make(*arguments)`. A forked child makes its own, since it has none of the parent's threads."""
    made: T | None = _shared.get((make, arguments))
    if made is None:
        with _lock:
            if (make, arguments) not in _shared:
                _shared[make, arguments] = make(*arguments)
            made = _shared[make, arguments]
    return made


@forks.in_child
def _forget() -> None:
    """The child keeps its parent's objects unused, and never finalises them, not even when it exits.

    Closing an inherited connection would end its TLS session, and take it out of the epoll set that the two processes
    share, so that the parent would wait for its next reply for ever.
    """
    global _lock, _shared
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(_shared))
    _lock, _shared = threading.RLock(), {}
