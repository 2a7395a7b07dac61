"""The scout: a partial evaluator that reads ahead of the real run. It knows Python, and no library.

It executes only what it knows to be pure. An answer that has not arrived is `Unknown`, and so is
all that is computed from it. What it does not understand is an obstacle, with a recorded reason.
"""

from __future__ import annotations

from typing import Any

from stepwise.scout import calling, known
from stepwise.scout.concrete import Settle
from stepwise.scout.reader import Reader
from stepwise.scout.values import OverBudget, Raised, Unknown

__all__ = ["Unknown", "evaluate", "known"]


def evaluate(function: Any, *args: Any) -> Any:
    """What `function(*args)` would give, without running it. Raises what it would raise."""
    reader = Reader()
    try:
        result = calling.call(reader, function, list(args), {})
        reader.heap.born.update(dict.fromkeys(reader.heap.overlay, 0))
        return Unknown() if reader.hold.effect else Settle(reader.heap).visit(result, 0)
    except Raised as raised:
        if reader.hold.effect or reader.found.forked or not isinstance(raised.error, BaseException):
            return Unknown()
        raise raised.error from None
    except OverBudget:
        return Unknown()
