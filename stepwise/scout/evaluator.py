"""The evaluator: how it records obstacles and effects, keeps to its budget, and calls real code."""

from __future__ import annotations

import ast
import copy
import inspect
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import Context, copy_context
from typing import Any, TypedDict, TypeVar, Unpack

from stepwise.calls.context import ScoutReachedTap, scout
from stepwise.calls.spec import CallSpec, Effect
from stepwise.scout.branching import Branching
from stepwise.scout.concrete import LendingWalk, NeedsWalk, Walk
from stepwise.scout.findings import Crossing, Hold, Limit, Obstacle, Site, StepAnalysis
from stepwise.scout.footprints import EVERYTHING
from stepwise.scout.frames import Frame
from stepwise.scout.isolation import quietly, scratch_context
from stepwise.scout.kinds import SCALARS
from stepwise.scout.source import is_framework
from stepwise.scout.state import (
    Budget,
    EvaluationMode,
    Override,
    PassResults,
    StepContext,
    StepLocals,
    full_collections,
)
from stepwise.scout.tape import Tape
from stepwise.scout.values import MISSING, NOTHING, Needs, NotUnderstood, OverBudget, Raised, Unknown
from stepwise.trace.decisions import scout as reasons
from stepwise.trace.decisions.codes import Message

FUEL_BETWEEN_CHECKS = 20
_NO_CONTEXT = StepContext()
T = TypeVar("T")


class _Swappable(TypedDict, total=False):
    found: StepAnalysis
    context: StepContext
    settings: Any


class Evaluator(Branching):
    """Evaluates code for one pass, on the one thread that runs the pass. It is `r` in every signature.

    On its own it evaluates pure code. `RunEvaluator` adds a run's calls, history and declarations.

    Fields:
        heap: the app's objects, under an overlay that takes every store.
        found: what the current step, router or reducer does.
        settings: those of the graph being evaluated.
        tape: records the work, if this pass builds a plan.
        guessing: this pass guesses at undecided branches.
        budget, results, position, location, mode, flow, locals, context: see `scout.state`.
    """

    def __init__(self, seconds: float = 1.0, settings: Any = None) -> None:
        super().__init__()
        self.settings = settings
        self.guessing = False
        self.tape: Tape | None = None
        self.budget = Budget.of(seconds)
        self.results = PassResults()
        self.mode = EvaluationMode()
        self.locals = StepLocals()
        self.context = _NO_CONTEXT
        self._lending: LendingWalk | None = None  # the copies lent to the library call in progress
        self._scratch: tuple[Context | None, Context] | None = None  # `context.variables`, and a context made from it

    def using(self, **values: Unpack[_Swappable]) -> Override:
        """Set these fields for the length of a `with` block. Each record has a `using` for its own fields."""
        return Override(self, dict(values))

    # What the graph supplies

    def predict(self, request: CallSpec, needs: Needs, pending: Callable[[Needs], Any]) -> Any:
        """Note a call, and give its answer if it has one. `pending` makes the stand-in for one that has not."""
        self.position.busy = True
        return pending(needs)

    def declared(self, function: Any, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """The result of a call that the user declared read-only or harmless; MISSING for any other."""
        return MISSING

    def no_source(self, function: Any) -> Unknown:
        name = ".".join(filter(None, (function.__module__, function.__qualname__)))  # `eval` gives it no module
        return self.effect(reasons.NO_SOURCE.filled(function=name))

    def undeclared_get(self, url: Any) -> None:
        """Called at a GET that is no known read. Only `explain` wants its URL, which no trace may hold."""

    def remembered(self, key: Hashable, compute: Callable[[], T]) -> T:
        """`compute()`, or its result for this key in an earlier pass of the run, if there has been no effect since."""
        return compute()

    def pause(self) -> None:
        """Called every so often, to let other threads run."""

    def consider_leaving(self) -> None:
        """Called for each unit of work on an undecided branch, which may not be worth finishing."""

    def likely(self, place: str) -> Any:
        """The usual outcome of the branch here, or MISSING."""
        return MISSING

    def aside(self) -> Evaluator:
        """A separate evaluator with an empty heap, for examining code whose calls are never started early."""
        twin = copy.copy(self)
        Evaluator.__init__(twin, self.budget.deadline - time.thread_time(), self.settings)
        twin.mode.muted = True
        return twin

    def site_of(self, function: Any) -> Site | None:
        code = getattr(inspect.unwrap(getattr(function, "__func__", function)), "__code__", None) if function else None
        return code and Site(code.co_filename, code.co_firstlineno, code.co_firstlineno)

    def is_users(self, module: str, file: str) -> bool:
        """Whether this is the app's own code, which may itself be an installed package."""
        if is_framework(module):
            return False
        package = module.partition(".")[0]
        self.locals.package = self.locals.package or package
        return package == self.locals.package or "-packages" not in file

    def users_function(self) -> str | None:
        """The innermost function of the app's own, which a declaration could name."""
        return next(
            (frame.function for frame in reversed(self.location.frames) if frame.users and frame.function), None
        )

    # Findings

    def block(self, message: Message, *, needs: Needs = NOTHING) -> Obstacle:
        """Hold every later call until the real run is past this point."""
        obstacle = Obstacle.of(message, self.location.step, self.location.site, needs)
        self.found.obstacles.append(obstacle)
        self.position.hold = self.position.hold.plus(Hold(hard=obstacle))
        self.position.blocks += 1
        return obstacle

    def effect(self, message: Message) -> Unknown:
        """Record a side effect, which holds later calls, and return an unknown for its result."""
        self.risks += 1
        if not self.mode.trusted:
            if (
                self.location.frames
                and not self.location.frames[-1].users
                and not is_framework(self.location.frames[-1].module)
            ):
                self.locals.opaque_packages.add(self.location.frames[-1].module.partition(".")[0])
            obstacle = Obstacle.of(message, self.location.step, self.location.site, self.doubted())
            doubts = (*self.flow.doubts, *filter(None, [self.position.hold.check]))
            self.found.trail.append(Crossing(message.code, tuple(doubt.site for doubt in doubts)))
            # What is done with the result of something not understood is no news.
            if not any(
                other.site == obstacle.site and other.code == obstacle.code for other in self.found.obstacles[-4:]
            ):
                self.found.obstacles.append(obstacle)
            self.position.hold = self.position.hold.plus(Hold(effect=obstacle))
            self.count(Effect.WORLD)
            self.position.effects += 1
            self.position.busy = True
        return Unknown(plain=self.mode.trusted)

    def changes_process(self, message: Message) -> Unknown:
        """Record a change to the process's state. It may alter what the scout computes, so not even a guess passes."""
        self.effect(message)
        self.block(message)
        return Unknown(plain=False)

    def looks_outside(self, look: Callable[[], list[Any]] | None = None) -> None:
        """The code uses something that no object in the heap holds. `look` sees the same until that may change."""
        if self.tape:
            self.tape.assume(look)
        if self.heap.footprint:
            self.heap.footprint.outside = True

    def asks_its_thread(self) -> None:
        """Note that the code uses something that differs by thread or task, so it cannot run on another."""
        self.found.shows = self.found.personal = True
        self.looks_outside()

    def guesses_success(self) -> bool:
        """Whether a pending call or check is taken to succeed. Only a guessing pass does; others ask for one."""
        self.results.wants_guesses = self.found.guessable = True
        return self.guessing

    def check(self, needs: Needs, message: Message) -> None:
        """Record code that may raise on these pending answers, which holds every later call."""
        self.found.forked = True
        if not self.guesses_success():
            self.risks += 1
            self.position.hold = self.position.hold.plus(Hold(check=self.doubt(Unknown(None, needs), message)))

    def call_may_fail(self, needs: Needs) -> None:
        """Hold the calls after a pending one if its error would be caught, since the run could then skip them."""
        if self.mode.catching and not self.guesses_success():
            if self.mode.guarded == self.risks:  # that count is for errors in handling an answer
                self.mode.guarded += 1
            self.risks += 1
            self.position.hold = self.position.hold.plus(
                Hold(caught=self.doubt(Unknown(None, needs), reasons.HANDLER_MAY_SKIP))
            )

    @contextmanager
    def catching_calls(self, catches: bool = True) -> Iterator[None]:
        """Around code whose calls' errors are caught. What follows it runs either way."""
        outer, before = self.mode.catching, self.position.hold.caught
        try:
            with self.mode.using(catching=outer or catches):
                yield
        finally:
            if catches and not outer:
                self.position.hold = self.position.hold._replace(caught=before)

    def count(self, effect: Effect) -> None:
        """Add an effect to the current step's analysis."""
        self.found.gap = max(self.found.gap, effect)
        if self.mode.concurrent:
            self.found.loose = max(self.found.loose, effect)

    def store(self, container: Any, key: Any = EVERYTHING) -> Any:
        """The content of a container, for the code being evaluated to change at `key`."""
        heap = self.heap
        container = heap.actual(container)
        if id(container) not in heap.born:
            self.found.stores = True
            self.touch_memory()
        content = heap.write(container, key)
        if key is EVERYTHING and id(container) in heap.many:  # only one of the many changes
            return heap.replace(container, heap.blurred(content, NOTHING))
        return content

    @contextmanager
    def once(self) -> Iterator[None]:
        """A block whose result is cached for the whole process, and so is not charged to this run."""
        began = time.thread_time()
        try:
            yield
        finally:
            self.budget.deadline += (spent := time.thread_time() - began)
            self.budget.uncharged_s += spent

    def touch_memory(self) -> None:
        """Record a store into an object that the step did not make, which holds reads made in this process."""
        if not self.mode.trusted:
            self.count(Effect.MEMORY)
            if not self.position.hold.memory:
                self.position.hold = self.position.hold._replace(
                    memory=Obstacle.of(reasons.STORES, self.location.step, self.location.site)
                )

    # Values

    def spend(self, fuel: int = 1) -> None:
        """Use fuel. Raises `OverBudget` once the fuel or the CPU time is gone."""
        self.budget.fuel += fuel
        if self.flow.doubts:
            self.budget.in_doubt += fuel
            self.consider_leaving()
        if self.budget.fuel >= self.budget.next_check:
            self.budget.next_check = self.budget.fuel + FUEL_BETWEEN_CHECKS
            self.pause()
            if self.budget.fuel > self.budget.fuel_limit:
                raise OverBudget(reasons.OUT_OF_FUEL)
            # Asking for the CPU time is a system call, and it cannot have passed faster than the clock.
            if time.perf_counter() > self.budget.earliest_deadline and time.thread_time() > self.budget.deadline:
                if self.budget.renewal_s <= 0 or self.budget.collections == full_collections():
                    raise OverBudget(reasons.OUT_OF_TIME)
                self.budget.deadline, self.budget.renewal_s = time.thread_time() + self.budget.renewal_s, 0

    def variables(self) -> Context:
        """The context variables that the code being evaluated would see."""
        if (variables := self.context.variables) is None:
            self.context = self.context._replace(variables=(variables := copy_context()))
        return variables

    def computed(self, function: Callable[..., Any], *operands: Any, always: bool = False) -> Any:
        """`function(self, *operands)`, which a plan can compute again if the result is unknown, or `always`.

        A rule uses this for its own work on values. What the code's expressions do is recorded without it.
        """
        return self.tape.operation(function, operands, always=always) if self.tape else function(self, *operands)

    def after_call(self, finish: Callable[[Any, Any], Any], answer: Any) -> Any:
        """`finish(self, answer)`, as the last thing that a rule does. A plan repeats only this on the answer."""
        return finish(self, answer)

    def real(self, value: Any, *, carry: bool = False) -> Any:
        """The real value behind one of the scout's. Raises `Pending` or `NotUnderstood` if there is none yet.

        With `carry`, objects with behaviour of their own pass as they are, for a callee that only holds on to them.
        """
        return Walk(self.heap, carry=carry).whole(value)

    def adopt(self, value: Any) -> Any:
        """Take a value that real code made as the step's own."""
        return Walk(self.heap).adopt(value)

    def adopt_lent(self, value: Any) -> Any:
        """What library code gives to a callback, in the midst of a call that was lent copies."""
        return self._lending.adopt(value) if self._lending else value

    def use(self, *values: Any) -> None:
        """Count every key of a state among these values as used, since code that is not evaluated gets them."""
        self.needs(*values)

    def needs(self, *values: Any) -> Needs:
        """The answers that these values wait for."""
        walk = NeedsWalk(self.heap, carry=True)
        walk.each(values, 0)
        return walk.needs or NOTHING

    def derive(self, *values: Any) -> Needs:
        """The needs of an unknown that is made from these values, and so may be or hold any object in them."""
        needs = self.needs(*values)
        self.heap.escape(values, needs)
        return needs

    def native(
        self,
        function: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        kind: type | None = None,
        *,
        carry: bool = False,
    ) -> Any:
        """Really call a pure function, on copies, or give an unknown `kind` if its arguments are not all known."""
        walk, given = LendingWalk(self.heap, carry=carry), [*args, *kwargs.values()]
        lent = walk.each(given, 0) or given
        if walk.needs is not None:
            self.risks += kind is not str
            if kind not in SCALARS:  # a prompt or a parser is not part of what it makes
                self.heap.escape([value for value in given if not hasattr(type(value), "invoke")], walk.needs)
            return Unknown(kind, walk.needs)
        self.budget.fuel += walk.size // 8
        outer, self._lending = self._lending, walk
        try:
            named = dict(zip(kwargs, lent[len(args) :], strict=True))
            return walk.adopt(self.attempt(function, *lent[: len(args)], **named))
        finally:
            self._lending = outer
            for container, content in walk.changes():
                unsure = type(self.store(container)) is Unknown
                self.heap.replace(container, self.heap.blurred(content, NOTHING, Unknown()) if unsure else content)

    def attempt(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call real code, whose exceptions are those of the code being evaluated."""
        variables = self.context.variables
        if self._scratch is None or self._scratch[0] is not variables:
            self._scratch = variables, scratch_context(copy_context() if variables is None else variables)
        before, scout.executing = scout.executing, True
        try:
            return self._scratch[1].copy().run(quietly, function, *args, **kwargs)
        except ScoutReachedTap:
            raise NotUnderstood("a library function that makes a call of its own") from None
        except (RecursionError, MemoryError) as error:
            raise OverBudget(reasons.VALUE_TOO_COMPLEX) from error
        except Exception as error:
            raise Raised(error.with_traceback(None)) from None
        finally:
            scout.executing = before

    @contextmanager
    def beside(self, owner: Hashable = None, calls: int | None = None) -> Iterator[None]:
        """A block for work that the real run does concurrently, with at most `calls` at a time."""
        limits = (*self.mode.limits, Limit(owner, calls)) if calls else self.mode.limits
        with self.mode.using(concurrent=True, limits=limits), self.position.using(behind=self.position.behind):
            try:
                yield
            finally:
                self.position.behind_beside |= self.position.behind

    # History

    def place(self, frame: Frame, node: ast.AST) -> str:
        """The key of this visit to a branch, in the history of branches."""
        place = f"{frame.module}:{getattr(node, 'lineno', 0)}:{getattr(node, 'col_offset', 0)}"
        # A recursion that may not happen must not change the numbers of the visits after it.
        recursing = self.flow.doubts and any(
            f.node is frame.node and f.doubts < frame.doubts for f in self.location.frames
        )
        self.locals.visits[place] += not recursing
        return f"{place}#{min(self.locals.visits[place], 16)}"

    def decided(self, place: str, outcome: Any) -> None:
        if not self.flow.doubts:
            self.found.outcomes.append((place, outcome))
