"""When each host or store was last written to, by any code in this process.

A read that went early, or is shared, is made again if its resource (a host or a store) was
written to after it began (safety rule 4). Taps report here outside wrapped runs too, since
a caller's loop over a stream may save what the next step reads.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

MAX_RESOURCES = 10_000
NO_WRITE = nullcontext()

now = itertools.count(1).__next__  # a logical clock
latest = 0  # when any resource was last written to
_last_write: dict[Hashable, int] = {}
_forgotten_at = 0  # any resource may have been written to until then


def note(resource: Hashable) -> None:
    global _forgotten_at, latest
    if len(_last_write) >= MAX_RESOURCES:
        _forgotten_at = now()
        _last_write.clear()
    _last_write[resource] = latest = now()


def to(resource: Hashable | None) -> AbstractContextManager[None]:
    """Note a write at both ends, since a read that began at any time during it may have missed it."""
    return NO_WRITE if resource is None else _writing(resource)


@contextmanager
def _writing(resource: Hashable) -> Iterator[None]:
    note(resource)
    try:
        yield
    finally:
        note(resource)


def since(moment: int, resources: Iterable[Hashable]) -> bool:
    """Whether any of these resources was written to after `moment`."""
    for resource in resources:  # noqa: SIM110 - a generator costs several times as much
        if _last_write.get(resource, _forgotten_at) > moment:
            return True
    return False
