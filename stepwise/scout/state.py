"""The evaluator's mutable state, as a few records that are grouped by how long their fields live.

    Budget        CPU time and fuel, for one pass
    PassResults   what the pass has found; it only grows, until the pass is rewound
    Position      what lies between the real run and the code being evaluated; saved and restored whole
    Location      where that code is
    EvaluationMode  what encloses that code; a task is evaluated again under a copy of this and of `Location`
    ControlFlow   the undecided branches and the `try` blocks that are open
    StepLocals    bookkeeping within one step
    StepContext   what LangGraph and other libraries would give that code; immutable

An evaluator and its records belong to the one thread that runs its pass, so nothing here is locked.
"""

from __future__ import annotations

import copy
import gc
import math
import time
from collections import Counter
from collections.abc import Callable, Hashable
from contextvars import Context
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any, Concatenate, NamedTuple, ParamSpec, Self, TypeVar

from stepwise.calls.table import Entry
from stepwise.scout.exits import Exit
from stepwise.scout.findings import Earlier, Hold, Limit, Obstacle, PredictedCall, Site, StepAnalysis
from stepwise.scout.frames import Frame, Live
from stepwise.scout.heap import Snapshot
from stepwise.scout.values import Needs
from stepwise.settings.scopes import UNSET, Scope

P = ParamSpec("P")
T = TypeVar("T")


class Override:
    """Sets some attributes of an object for the length of a `with` block."""

    __slots__ = ("target", "values")

    def __init__(self, target: object, values: dict[str, Any]) -> None:
        self.target, self.values = target, values

    def __enter__(self) -> None:
        target, values = self.target, self.values
        for name, value in values.items():
            values[name] = getattr(target, name)
            setattr(target, name, value)

    def __exit__(self, *details: object) -> None:
        for name, value in self.values.items():
            setattr(self.target, name, value)


def overriding(cls: Callable[[], Callable[P, T]]) -> Callable[Concatenate[T, P], Override]:
    """Make a record's `using` method. It takes the parameters of the record's constructor, so mypy checks them.

    `with record.using(field=value):` sets those fields for a block, and leaves changes to the others in place.
    """

    def using(record: T, /, *positional: P.args, **values: P.kwargs) -> Override:
        return Override(record, values)

    return using


class StateRecord:
    """The base of the mutable records, which are dataclasses with slots and a default for every field."""

    __slots__: tuple[str, ...] = ()

    def __copy__(self) -> Self:
        return type(self)(*map(getattr, repeat(self), self.__slots__))

    def restore(self, saved: Self) -> None:
        """Take every field from a copy. It is done in place, since open `using` blocks refer to this record."""
        for name in self.__slots__:
            setattr(self, name, getattr(saved, name))

    def using_all(self, saved: Self) -> Override:
        """Take every field from a copy, for a block."""
        return Override(self, {name: getattr(saved, name) for name in self.__slots__})


def full_collections() -> int:
    """How many full garbage collections there have been. One that starts on the scout's thread is not its cost."""
    count: int = gc.get_stats()[2]["collections"]
    return count


@dataclass(eq=False, slots=True)
class Budget(StateRecord):
    """What a pass may spend. One unit of fuel is one statement or call evaluated."""

    deadline: float = math.inf  # by `time.thread_time`
    earliest_deadline: float = math.inf  # by `time.perf_counter`, which is cheaper to ask
    renewal_s: float = 0.0  # granted once more if a full garbage collection used the time up
    collections: int = 0  # `full_collections()` when the pass began
    uncharged_s: float = 0.0  # spent on work that is cached for the whole process
    fuel: int = 0  # used so far
    fuel_limit: float = math.inf
    in_doubt: int = 0  # the part of that fuel which went on undecided branches of the current step
    next_check: int = 0  # the fuel at which the limits are checked again

    using = overriding(lambda: Budget)

    @classmethod
    def of(cls, seconds: float) -> Budget:
        return cls(time.thread_time() + seconds, time.perf_counter() + seconds, seconds, full_collections())


@dataclass(eq=False, slots=True)
class Position(StateRecord):
    """What lies between the real run and the code being evaluated.

    Rewinding restores a shallow copy of it, so a field's value must be replaced, never changed in place.
    """

    hold: Hold = Hold()  # noqa: RUF009  # the obstacles that keep a call here from starting early
    blocks: int = 0  # how many hard obstacles
    effects: int = 0  # how many effects
    busy: bool = False  # there is a call or an effect, counting from the start of the run
    behind: bool = False  # the real run has something to wait for before it gets here
    behind_beside: bool = False  # it will have, once it waits for its concurrent work
    unstarted: int = 0  # how many calls could start and have not
    untaken: int = 0  # how many early calls have ended, and the real run has not taken
    earlier: Earlier = field(default_factory=dict)  # the calls that a call here may have to wait for
    stored: object = None  # stands for the last store into shared objects; compared by identity
    live: dict[tuple[str, int], Live] = field(default_factory=dict)  # the real step's frames, by file and first line

    using = overriding(lambda: Position)


class ResultsMark(NamedTuple):
    """How far `PassResults` had grown."""

    calls: int
    obstacles: int
    waits: int
    claimed: frozenset[Entry]


@dataclass(eq=False, slots=True)
class PassResults(StateRecord):
    """What a pass has found in all the steps evaluated so far."""

    calls: list[PredictedCall] = field(default_factory=list)
    obstacles: list[Obstacle] = field(default_factory=list)
    waits: list[Needs] = field(default_factory=list)  # sets of answers; any one set makes another pass worth while
    claimed: set[Entry] = field(default_factory=set)  # the table's entries that belong to `calls`
    # The rest stays true of the pass when it is rewound.
    tasks: set[Hashable] = field(default_factory=set)  # the uids of the steps that were evaluated
    supersteps: int = 0  # how many were evaluated, in subgraphs too
    max_concurrency: int | None = None  # the smallest that was met
    fresh: bool = False  # some step was evaluated, as opposed to being found in the cache
    wants_guesses: bool = False  # a pass that guesses could see further

    def mark(self) -> ResultsMark:
        return ResultsMark(len(self.calls), len(self.obstacles), len(self.waits), frozenset(self.claimed))

    def truncate(self, mark: ResultsMark) -> None:
        del self.calls[mark.calls :], self.obstacles[mark.obstacles :], self.waits[mark.waits :]
        self.claimed = set(mark.claimed)


@dataclass(eq=False, slots=True)
class Location(StateRecord):
    """Where the code being evaluated is."""

    step: str = ""
    site: Site | None = None  # the innermost line of the app's own code
    path: tuple[int, ...] = ()  # the lines of the calls that lead here
    frames: list[Frame] = field(default_factory=list)  # the call stack, innermost last

    using = overriding(lambda: Location)

    def detached(self) -> Location:
        """A copy with a stack of its own."""
        twin = copy.copy(self)
        twin.frames = list(self.frames)
        return twin


@dataclass(eq=False, slots=True)
class EvaluationMode(StateRecord):
    """What encloses the code being evaluated."""

    trusted: bool = False  # a function that the user declared free of effects
    only_reads: bool = True  # with `trusted`: it is also declared to leave its arguments as they are
    muted: bool = False  # a trial: calls are noted, but not matched with the table
    concurrent: bool = False  # a task, or a job in a thread pool
    limits: tuple[Limit, ...] = ()  # the semaphores and pools that bound calls in flight
    own_loop: bool = False  # `asyncio.run`
    catching: bool = False  # a handler that would catch a call's error and let the run go on
    guarded: int | None = None  # a `try`: the evaluator's `risks` when the outermost began
    on_error_path: bool = False  # a handler that runs only if something pending fails

    using = overriding(lambda: EvaluationMode)


@dataclass(eq=False, slots=True)
class OpenLoop:
    """A `for` or `while` loop that is being evaluated, and its first sleep on an undecided branch. See `retries`."""

    found: StepAnalysis
    doubts: int  # how many there were at its start
    first_call: int  # an index into `found.calls`
    pause: Obstacle | None = None
    calls_before_pause: int = 0  # in `found`
    pass_calls_before_pause: int = 0  # in `PassResults`, which has those of subgraphs too


@dataclass(eq=False, slots=True)
class ControlFlow(StateRecord):
    """The undecided branches, loops and `try` blocks that are open. `branching` explains parking."""

    doubts: list[Obstacle] = field(default_factory=list)  # each is a reason why the real run may not get here
    parked: list[Exit] = field(default_factory=list)  # where each path that may have jumped will land
    cleanups: list[Callable[[], Any]] = field(default_factory=list)  # `finally` blocks and context managers' exits
    failures: list[tuple[int, Snapshot]] | None = None  # inside a `try`: each risk's number, and the heap there
    handling: list[Any] = field(default_factory=list)  # the exceptions being handled
    gathering: tuple[int, ...] = ()  # the ids of lists that loops fill, and nothing uses until they end
    loop: OpenLoop | None = None  # the innermost

    using = overriding(lambda: ControlFlow)


@dataclass(eq=False, slots=True)
class StepLocals(StateRecord):
    """Bookkeeping within the step being evaluated."""

    visits: Counter[str] = field(default_factory=Counter)  # how often each branch was reached
    package: str | None = None  # the step's own, which counts as the app's even if it is installed
    opaque_packages: set[str] = field(default_factory=set)  # others, where something was not understood
    patience: int = 0  # how many more things may be not understood before a library call is given up
    past: bool = False  # the real run has already run the current statement
    handed_over: int = 0  # how often objects that the step made were given to code that is not evaluated
    handler_reads: set[Any] = field(default_factory=set)  # the keys looked up in what callback handlers record
    stubs: dict[Any, Any] = field(default_factory=dict)  # the functions that the step defines, by their stubs
    tasks: list[Any] = field(default_factory=list)  # its `Future`s that may still be running
    around_tasks: tuple[Any, Any] = ({}, None)  # the heap's `racing` and `stored_at` while there are none

    using = overriding(lambda: StepLocals)


class StepContext(NamedTuple):
    """What the code being evaluated would get from LangGraph, its libraries and the run."""

    config: dict[str, Any] | None = None  # LangChain's, without LangGraph's own entries; None outside a runnable
    runtime: Any = None  # LangGraph's
    state: dict[str, Any] | None = None  # the graph's state, which tools may have injected
    variables: Context | None = None  # the context variables; None until they are first needed
    loop: Any = None  # the real run's event loop
    scope: Scope = UNSET
    tenant: str | None = None
    rescoped: bool = False  # a subgraph was given a scope of its own through its config
    resuming: bool = False  # the run is in its first superstep after an interrupt
    warms: bool = False  # the gateway can warm a prompt's prefix, so partly known prompts are worth building
    read_only: bool = False  # inside code that is declared `read_only`
    retrieving: Any = None  # the `Retrieval` of the enclosing retriever
    writing: Hashable = None  # the step and iteration whose writes the reducers are applying
    handler_verdicts: dict[int, Any] | None = None  # what each callback handler could do, by its id; kept for the run
