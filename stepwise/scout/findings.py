"""What an evaluation finds: the calls to come, and what stands before them."""

from __future__ import annotations

from collections.abc import Hashable
from contextvars import Context
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

from stepwise.calls.spec import CallSpec, Effect
from stepwise.calls.table import Entry
from stepwise.scout.values import NOTHING, Needs
from stepwise.settings.scopes import UNSET, Scope
from stepwise.trace.decisions.codes import Code, Message


class Site(NamedTuple):
    file: str
    line: int
    end_line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    def covers(self, place: tuple[str, int] | None) -> bool:
        return place is not None and place[0] == self.file and self.line <= place[1] <= self.end_line


class Obstacle(NamedTuple):
    """Code that keeps later calls from starting early. `needs` are the answers that may remove it."""

    code: Code
    reason: str
    step: str = ""
    site: Site | None = None
    fix: str | None = None
    needs: Needs = NOTHING

    @classmethod
    def of(cls, message: Message, step: str, site: Site | None, needs: Needs = NOTHING) -> Obstacle:
        return cls(message.code, message.reason, step, site, message.fix, needs)

    @property
    def message(self) -> Message:
        return Message(self.code, self.reason, self.fix)


class Hold(NamedTuple):
    """The first obstacle of each sort between the real run and the point being evaluated."""

    hard: Obstacle | None = None  # stops everything
    effect: Obstacle | None = None  # stops everything but model calls under `speculate`
    memory: Obstacle | None = None  # stops reads made in this process
    check: Obstacle | None = None  # a pending answer may raise here. It stops everything, unless it is caught
    caught: Obstacle | None = None  # a pending call may fail, and its error be caught further on

    @property
    def stop(self) -> Obstacle | None:
        """What stops every sort of call."""
        return self.hard or self.check or self.caught

    def plus(self, other: Hold) -> Hold:
        return Hold(*(own or theirs for own, theirs in zip(self, other, strict=True))) if any(other) else self

    def against(self, request: CallSpec, *, guessing: bool) -> Obstacle | None:
        effect = None if guessing and request.invalidated_by == Effect.NONE else self.effect
        return self.stop or effect or (self.memory if request.invalidated_by == Effect.MEMORY else None)


class Limit(NamedTuple):
    """A bound that the user's code puts on calls in flight."""

    owner: Hashable
    calls: int


@dataclass(eq=False, slots=True)
class PredictedCall:
    """A call that the real run is going to make, or may."""

    uid: tuple[Hashable, ...]  # the same in every pass over a run: (task, call path, occurrence)
    request: CallSpec
    step: str
    site: Site | None
    needs: Needs  # the answers that its arguments, or the branches before it, wait for
    held: Obstacle | None  # what keeps it from starting early
    hold: Hold  # all the obstacles before it, whether or not they apply to its kind
    gap: Effect  # the step's effects since its previous call
    limits: tuple[Limit, ...]
    concurrent: bool
    certain: bool  # no undecided branch encloses it
    settings: Any
    graph: str
    superstep: int
    behind: bool = False  # the real run has something to wait for before it gets here
    is_step: bool = False  # it is a whole step that may run early
    noted: bool = False  # it is in the run's dependencies
    obstacles: tuple[int, int] = (0, 0)  # how many hard ones, and how many effects, lie before it
    entry: Entry | None = None
    answer: Any = None  # the entry's outcome as this pass saw it
    made: bool = False  # the real run has already asked for it
    variables: Context | None = None  # the context variables that it would be made under
    scope: Scope = UNSET
    after: Earlier = field(default_factory=dict)
    checks: Needs = frozenset()  # in a plan, those of its `needs` that only a check before it waits for
    has_recipe: bool = False  # in a plan, which builds its request in each run

    @property
    def varies(self) -> bool:
        """Whether its request is not known, although it waits for no answer."""
        return not (self.request.key or self.needs or self.has_recipe)

    def __copy__(self) -> PredictedCall:
        """Each run copies its plan's, and `copy` is slow on slots."""
        return PredictedCall(*_CALL_FIELDS(self))


# The calls that the real run makes before some point, and that a call there may have to wait for: the last of each
# sort, or all where they run side by side. It is never changed in place.
Earlier = dict[tuple[str, Hashable], tuple[PredictedCall, ...]]


class Condition(NamedTuple):
    """One visit to a branch in the app's own code."""

    place: str
    outcome: bool | None  # None if it was undecided
    site: Site | None


class Crossing(NamedTuple):
    """One visit to an effect, or to code that is not understood."""

    code: Code
    doubts: tuple[Site | None, ...]  # the undecided branches that it is inside, or that may raise before it


@dataclass(eq=False, slots=True)
class StepAnalysis:
    """What one step, router or reducer does."""

    calls: list[PredictedCall] = field(default_factory=list)
    obstacles: list[Obstacle] = field(default_factory=list)
    outcomes: list[tuple[str, Any]] = field(default_factory=list)  # which way each branch went
    trail: list[Condition | Crossing] = field(default_factory=list)  # in order, for the learner
    gap: Effect = Effect.NONE  # effects since the last call
    loose: Effect = Effect.NONE  # effects that run beside the calls, in no fixed order
    stores: bool = False  # it changes objects that it did not make
    sleeps: bool = False
    slow: bool = False  # it skips `harmless` code, which may take any time
    shows: bool = False  # it prints, logs, or uses the clock or the run's config
    nested: bool = False  # it runs a graph
    subgraphs: list[Any] = field(default_factory=list)  # the real run's, that it was matched with
    peeks: bool = False  # it looks at what a handler records, which changes at every event
    guessable: bool = False  # history says which way one of its undecided branches goes
    uses_ids: bool = False  # it looks at the id or metadata of something in its state, or hands that on
    unsure: bool = False  # history cannot say which way one of its undecided branches goes
    personal: bool = False  # it prints, or uses the config or a context variable, so no other call can stand in for it
    forked: bool = False  # one of its branches was undecided
    borrowed: bool = False  # it took a value from the real run's variables, perhaps a later iteration's
    reads: set[Any] | None = None  # the keys of the state that it looks up, if it was evaluated to its end
    emits: int = 0  # how many things it runs that report to callbacks, itself included if it is a step

    def __copy__(self) -> StepAnalysis:
        return StepAnalysis(*_ANALYSIS_FIELDS(self))


_CALL_FIELDS, _ANALYSIS_FIELDS = (attrgetter(*cls.__dataclass_fields__) for cls in (PredictedCall, StepAnalysis))
