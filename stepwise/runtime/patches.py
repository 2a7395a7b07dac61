"""The registry of every attribute that stepwise replaces on code that is not its own.

`install` is the only way to patch, so that `stepwise doctor` can list all patches and a test can check the manual
against them. Patches last for the life of the process, unless they are `temporary`.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from typing import Any, NamedTuple


class Purpose(StrEnum):
    """Why a patch is there. Each value is a heading of docs/patches.md."""

    RUNS = "Following runs and steps"
    CALLS = "Seeing calls"
    SUBCLASSES = "Tapping new subclasses"
    CONTEXT = "Carrying a run into threads, tasks and queues"
    SPEED = "Saving time"
    DECLARED = "Seeing declared functions"
    QUIET = "Keeping the scout quiet"
    COMMANDS = "Commands"


class Patch(NamedTuple):
    owner: str  # the qualified name of a class or a module
    attribute: str
    purpose: Purpose


_installed: set[Patch] = set()  # names only, so that a class which the app drops can be freed


def install(owner: Any, attribute: str, replacement: Any, purpose: Purpose) -> None:
    """Replace an attribute of a class or a module, and record that."""
    _set(owner, attribute, replacement)
    _installed.add(Patch(name_of(owner), attribute, purpose))


def install_beneath(proxy: Any, owner: Any, attribute: str, replacement: Any, purpose: Purpose) -> None:
    """Replace the function inside another tool's wrapt proxy, which stays the attribute of `owner`."""
    proxy.__wrapped__ = replacement
    _installed.add(Patch(name_of(owner), attribute, purpose))


@contextmanager
def temporary(owner: Any, attribute: str, replacement: Any, purpose: Purpose) -> Iterator[None]:
    """Replace an attribute that `owner` itself defines, until the block ends."""
    original = vars(owner)[attribute]
    install(owner, attribute, replacement, purpose)
    try:
        yield
    finally:
        _set(owner, attribute, original)
        _installed.discard(Patch(name_of(owner), attribute, purpose))


def installed() -> list[Patch]:
    """The patches that this process has now."""
    return sorted(_installed.copy())


def name_of(owner: Any) -> str:
    return f"{owner.__module__}.{owner.__qualname__}" if isinstance(owner, type) else getattr(owner, "__name__", "?")


def _set(owner: Any, attribute: str, value: Any) -> None:
    if isinstance(owner, type):
        type.__setattr__(owner, attribute, value)  # a metaclass may take an assignment for a new field
    else:
        setattr(owner, attribute, value)
