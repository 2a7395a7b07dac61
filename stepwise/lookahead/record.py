"""What is remembered of a graph from one run to the next, in this process.

A record is keyed by the graph's code, not its object, so an app that builds its graph for each request has one too.
"""

from __future__ import annotations

import types
from collections import Counter
from collections.abc import Hashable
from functools import partial
from typing import Any

from stepwise.calls.keys import sketch
from stepwise.lookahead.governor import Costs
from stepwise.lookahead.resting import Rest
from stepwise.settings.options import Settings

FEWEST_RUNS_BETWEEN_LOOKS = 20
LOOKING_SHARE = 0.02  # of a graph's own CPU time, for looking again where calling ahead has not paid
RESTING_SHARE = 0.005  # and where the scout found nothing at all. See `resting` for what else ends a rest
OBSERVED_AT_FIRST = 3  # in `observe` mode these runs are all analysed, and later ones are sampled
OBSERVING_SHARE = 0.1
REHEARSED_AT_FIRST = 4  # runs that may be rehearsed; after them, one in `RUNS_BETWEEN_REHEARSALS`
RUNS_BETWEEN_REHEARSALS = 500
CHEAP_TO_OBSERVE_S = 0.005
RELEARN_EVERY = 8  # runs
# The sizes of steps, in the statements and calls that the scout evaluates.
SHORT_STEP = 60  # some 3 ms
LONG_STEP = 200
LONGEST_WAIT = 1500  # the real run never waits for more than this
MAX_FUEL = 20_000  # and the scout never evaluates more of one step
MAX_STEPS = 2048
MAX_GRAPHS = 256
MAX_VARIANTS = 8


class GraphRecord:
    """Runs on any thread update it with no lock. It holds only estimates, so a lost update costs nothing but speed."""

    def __init__(self) -> None:
        self.costs = Costs()
        self.runs = 0  # that have begun
        self.last_look = 0  # the number of the last that the scout was given
        self.planned = False  # that one followed a plan to its end
        self.rest = Rest()
        self.last_rehearsal = 0  # the number of the last run that was considered for a rehearsal
        self.last_miss = -RELEARN_EVERY  # the number of the last run that wasted a guess
        self.calls: Counter[str] = Counter()  # the most calls that each step has made
        self.tails: tuple[frozenset[str], ...] = ()  # of the last runs; see `tail`
        self.busy_tools = False  # of a prebuilt agent: one of its tools has made several calls, or run a graph
        # Steps, by `code_of` their runnable.
        self.fuel: dict[Hashable, int] = {}  # how much there is to evaluate in each
        self.guessable: set[Hashable] = set()
        self.storing: set[Hashable] = set()  # those that change shared objects in place

    def look_is_due(self) -> bool:
        """Whether a resting scout should look again, in case the app or its inputs have changed."""
        share = RESTING_SHARE if self.rest.fruitless >= self.rest.patience else LOOKING_SHARE
        return self.runs - self.last_look >= max(FEWEST_RUNS_BETWEEN_LOOKS, self._runs_to_pay(share))

    def relearning_is_due(self) -> bool:
        """Whether to see which way even the usually certain branches go: now and then, and after a wrong guess."""
        return self.runs % RELEARN_EVERY == 0 or self.runs - self.last_miss <= RELEARN_EVERY

    def rehearsal_is_due(self) -> bool:
        due = self.runs <= REHEARSED_AT_FIRST or self.runs - self.last_rehearsal >= RUNS_BETWEEN_REHEARSALS
        self.last_rehearsal = self.runs if due else self.last_rehearsal
        return due

    def sample_is_due(self) -> bool:
        measured = self.costs.samples > OBSERVED_AT_FIRST  # the first runs share work that is not charged to them
        if self.runs <= OBSERVED_AT_FIRST or (measured and 0 < self.costs.spent_s <= CHEAP_TO_OBSERVE_S):
            return True
        return self.runs - self.last_look >= max(FEWEST_RUNS_BETWEEN_LOOKS, self._runs_to_pay(OBSERVING_SHARE))

    def _runs_to_pay(self, share: float) -> float:
        return self.costs.spent_s / (share * self.costs.plain_cpu_s) if self.costs.plain_cpu_s else 0.0

    def note(self, calls: dict[str, int]) -> None:
        """Remember a run that the scout was in, by the number of calls that each step made."""
        if len(self.fuel) > MAX_STEPS:
            self.fuel, self.storing, self.guessable = {}, set(), set()
        self.calls.update(
            {step: count - self.calls[step] for step, count in calls.items() if count >= self.calls[step]}
        )


_records: dict[Hashable, dict[Hashable, GraphRecord]] = {}


def record_for(nodes: dict[str, Any], settings: Settings) -> GraphRecord:
    """Graphs of the same code have a record each if their closures differ, up to a number. Past that they share one."""
    steps = tuple((name, code_of(node.bound), tuple(node.triggers)) for name, node in nodes.items())
    options = settings.mode, settings.speculate, settings.learn, settings.home, settings.declarations
    if (variants := _records.get(key := (steps, options))) is None:
        if len(_records) >= MAX_GRAPHS:
            _records.pop(next(iter(_records)), None)
        variants = _records.setdefault(key, {})
    variant = hash(tuple(_bound_values(_function_of(node.bound)) for node in nodes.values()))
    return variants.setdefault(variant if variant in variants or len(variants) < MAX_VARIANTS else None, GraphRecord())


def code_of(runnable: Any) -> Hashable:
    """What a step runs, the same for each graph that is built from the same source."""
    function = _function_of(runnable)
    while isinstance(function, partial):
        function = function.func
    return getattr(function, "__code__", None) or id(type(function))


def _function_of(runnable: Any) -> Any:
    fields = getattr(runnable, "__dict__", {})
    return fields.get("func") or fields.get("afunc") or runnable


def _bound_values(function: Any, depth: int = 2) -> Hashable:
    """The constants that a function was made with. Any other object counts by its class."""
    if isinstance(function, partial):
        values = [function.func, *function.args, *function.keywords.values()]
    elif isinstance(function, types.FunctionType):
        values = [*(function.__defaults__ or ()), *map(_content, function.__closure__ or ())]
    else:
        return id(type(function))
    inner = partial(_bound_values, depth=depth - 1) if depth else type
    return getattr(function, "__code__", None), tuple(sketch(value, inner, 1) for value in values)


def _content(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None
