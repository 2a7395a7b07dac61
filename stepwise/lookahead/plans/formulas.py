"""Formulas: how a value that was unknown to a plan is computed once a run has its inputs and answers.

A formula is a small piece of the scout's own work, such as evaluating one expression on known variables. So it runs
none of the app's code and changes none of its objects.
"""

from __future__ import annotations

import ast
import copy
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

from stepwise.calls.keys import is_flat
from stepwise.calls.spec import CallSpec
from stepwise.lookahead.plans.compiled import PlainOperations, compiled
from stepwise.lookahead.simulate.cache import PassCache
from stepwise.lookahead.simulate.evaluator import RunEvaluator
from stepwise.lookahead.simulate.walk import Superstep
from stepwise.lookahead.tracking import Tracker
from stepwise.scout import calling, expressions, statements
from stepwise.scout.concrete import Settle
from stepwise.scout.evaluator import Evaluator
from stepwise.scout.findings import Site, StepAnalysis
from stepwise.scout.frames import Frame
from stepwise.scout.heap import Heap
from stepwise.scout.kinds import SCALARS
from stepwise.scout.state import EvaluationMode, StepContext
from stepwise.scout.values import MISSING, Needs, NotUnderstood, OverBudget, Raised, Unknown

MAX_FUEL = 600  # some 20 ms. A formula may be computed on the run's event loop


class Departure(Exception):
    """The run does something that its plan does not cover."""


class PlanInput(NamedTuple):
    """A value that a run brings: a key of the state, of the config or of the runtime, or a `Send`'s argument."""

    source: str
    name: Hashable


class FormulaEvaluator(RunEvaluator):
    """Evaluates one formula. It may meet one call, if that is what the formula is for."""

    def __init__(self, values: PlanValues) -> None:
        super().__init__(
            values.tracker, values.cache, values.start.settings, math.inf, guessing=False, previewing=False
        )
        self.values = values
        self.copies: dict[Hashable, Any] = {}  # what templates have made for this formula
        self.answer: Callable[[CallSpec, Callable[[Needs], Any]], Any] | None = None
        self.rest: tuple[Callable[[Any, Any], Any], Any] | None = None  # see `after_call`, and what that gave

    def clear(self) -> None:
        """Get ready for another formula's templates. The last one ended with nothing held, stored or in doubt."""
        self.heap, self.copies = Heap(), {}
        self.budget.fuel_limit = self.budget.fuel + MAX_FUEL

    def go_to(self, place: Place) -> None:
        """Get ready to evaluate code."""
        self.found, self.answer, self.rest, self.mode = StepAnalysis(), None, None, place.mode.__copy__()
        self.location.site, self.location.frames, self.locals.package = place.site, [], place.package
        self.context = self.values.context_at(place.surroundings, self)

    def pause(self) -> None:
        """A formula is too short to give way."""

    def real(self, value: Any, *, carry: bool = False) -> Any:
        """Most formulas store nothing, and nobody asks what they looked at, so built-in data needs no walk."""
        return value if not self.heap.overlay and _is_built_in(value) else super().real(value, carry=carry)

    def likely(self, place: str) -> Any:
        return MISSING

    def predict(self, request: CallSpec, needs: Needs, pending: Callable[[Needs], Any]) -> Any:
        if self.mode.muted:
            return super().predict(request, needs, pending)
        answer, self.answer = self.answer, None
        if answer is None or self.flow.doubts or any(self.position.hold):
            raise Departure
        return answer(request, pending)

    def after_call(self, finish: Callable[[Any, Any], Any], answer: Any) -> Any:
        self.rest = finish, finish(self, answer)
        return self.rest[1]

    def outcome(self, work: Callable[[], Any]) -> Any:
        """Raises `Departure` unless the work only computes."""
        try:
            result = work()
        except (NotUnderstood, OverBudget, RecursionError) as problem:
            raise Departure from problem
        heap = self.heap
        stored = heap.overlay and any(at not in heap.born and at not in heap.watched for at in heap.overlay)
        if stored or self.found.obstacles or any(self.position.hold):
            raise Departure
        self.location.frames = []
        return result

    def settled(self, work: Callable[[], Any]) -> Any:
        return self.outcome(lambda: made if type(made := work()) is str else Settle(self.heap).visit(made, 0))

    def apart(self, place: Place, work: Callable[[Evaluator], Any]) -> Any:
        """Do one part of a compiled expression. On a new heap, a store into what another part made is refused too."""
        self.heap, self.copies = Heap(), {}
        self.go_to(place)
        return self.settled(partial(work, self))

    def __enter__(self) -> FormulaEvaluator:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if kind is None:
            self.values.idle.append(self)


def _is_built_in(value: Any) -> bool:
    cls = type(value)
    if cls is dict:
        value = [*value, *value.values()]
    elif cls is not list and cls is not tuple:
        return cls in SCALARS
    return is_flat(value) or all(map(_is_built_in, value))


Template = Callable[[FormulaEvaluator], Any]  # makes a value of the plan's pass anew, with one run's values in it
Formula = Callable[["PlanValues"], Any]


class PlanValues:
    """One run's values of a plan's formulas. Its follower's lock guards it.

    Fields:
        known: the inputs, and the answers that have arrived, by `PlanInput` or by the uid of the call.
        twins: the objects that take the place of the plan's own, by id, as in a graph that is built for each request.
    """

    def __init__(self, tracker: Tracker, start: Superstep, inputs: dict[Any, Any], twins: dict[int, Any]) -> None:
        self.tracker, self.start, self.twins = tracker, start, twins
        self.known: dict[Hashable, Any] = dict(inputs)
        self.cache = PassCache()
        self.rests: dict[CallRecipe, Callable[[Any, Any], Any]] = {}
        self.idle: list[FormulaEvaluator] = []  # making one costs more than most formulas do
        self._computed: dict[Formula, Any] = {}
        self._context = start.context(StepContext(handler_verdicts=self.cache.handler_verdicts, loop=tracker.run.loop))

    def has(self, needs: Needs) -> bool:
        return self.known.keys() >= needs

    def of(self, formula: Formula) -> Any:
        if formula not in self._computed:
            self._computed[formula] = formula(self)
        return self._computed[formula]

    def or_unknown(self, formula: Formula, needs: Needs, unknown: Any) -> Any:
        """A formula that raises may be for a branch that the run does not take, so its value stays unknown."""
        if formula in self._computed:
            return self._computed[formula]
        try:
            return self.of(formula) if self.known.keys() >= needs else unknown
        except Raised:
            return self._computed.setdefault(formula, unknown)

    def evaluator(self, place: Place | None = None) -> FormulaEvaluator:
        """One to use in a `with` block. With no place it can only fill in templates."""
        r = self.idle.pop() if self.idle else FormulaEvaluator(self)
        r.clear()
        if place:
            r.go_to(place)
        return r

    def context_at(self, around: Surroundings, r: FormulaEvaluator) -> StepContext:
        retrieving = around.retrieving(r) if self.has(around.needs) else None
        if type(retrieving) is Unknown:
            raise Departure
        return self._context._replace(
            config=around.config(r), retrieving=retrieving, read_only=around.read_only, writing=around.writing
        )


@dataclass(eq=False)
class Surroundings:
    """The template of a `StepContext`. Many formulas share one."""

    config: Template
    retrieving: Template
    needs: Needs  # of `retrieving`. Only a call has to wait for them
    read_only: bool
    writing: Hashable


class Place(NamedTuple):
    """Where a piece of work was in the plan's pass."""

    mode: EvaluationMode
    site: Site | None
    package: str | None
    surroundings: Surroundings


@dataclass(eq=False)
class CodeFragment:
    """An expression, whose value this formula is, or a statement, for which it is the variables afterwards.

    `calls` holds the parts of it that made calls, each with the result that stands in for it.
    """

    node: ast.expr | ast.stmt
    place: Place
    namespace: dict[str, Any]
    file: str
    owner: str | None
    variables: dict[str, Template]
    calls: dict[ast.AST, Template]

    @cached_property
    def _code(self) -> Any:
        return _with_names(self.node, {node: f"<{index}>" for index, node in enumerate(self.calls)})

    @cached_property
    def _templates(self) -> list[tuple[str, Template]]:
        return [*self.variables.items(), *((f"<{index}>", one) for index, one in enumerate(self.calls.values()))]

    @cached_property
    def _compiled(self) -> Callable[..., Any] | None:
        return compiled(self._code, [name for name, _ in self._templates], self.namespace)

    def __call__(self, values: PlanValues) -> Any:
        if function := self._compiled:
            try:
                with values.evaluator() as r:
                    variables = [template(r) for _, template in self._templates]
                    if not r.heap.overlay:  # or some object's content is only in the heap
                        return function(PlainOperations(partial(r.apart, self.place)), *variables)
            except (Exception, Raised):  # the scout will find the same error, if it is the code's own
                pass
            vars(self)["_compiled"] = None
        with values.evaluator(self.place) as r:
            return self._evaluated(r)

    def _evaluated(self, r: FormulaEvaluator) -> Any:
        frame = Frame(r, self.namespace, self.file, {})
        frame.owner = self.owner
        for name, template in self._templates:
            frame.variables[name] = template(r)
        r.location.frames.append(frame)

        def variables_after() -> Any:
            statements.run_block(frame, [self._code])
            return r.heap.new(dict(r.heap.read(frame.variables)))

        is_statement = isinstance(self.node, ast.stmt)
        return r.settled(variables_after if is_statement else lambda: expressions.value_of(frame, self._code))


def _with_names(node: Any, names: dict[ast.AST, str]) -> Any:
    """A copy of some code with a name in place of each of these parts."""
    if type(node) is list:
        return [_with_names(part, names) for part in node]
    if not (names and isinstance(node, ast.AST)):
        return node
    if node in names:
        return ast.copy_location(ast.Name(names[node], ast.Load()), node)
    twin = copy.copy(node)
    vars(twin).update({field: _with_names(part, names) for field, part in ast.iter_fields(node)})
    return twin


@dataclass(eq=False)
class Operation:
    """`function(evaluator, *operands)`, as for one link of a chain or one reducer."""

    function: Callable[..., Any]
    place: Place
    operands: Template

    def __call__(self, values: PlanValues) -> Any:
        with values.evaluator(self.place) as r:
            return r.settled(partial(self.function, r, *self.operands(r)))


@dataclass(eq=False)
class CallRecipe:
    """The library function that makes a call, with its arguments. The library's rule builds the request anew in each
    run, so a model's parameters and credentials are never taken from a plan."""

    uid: Hashable
    place: Place
    arguments: Template  # the function, its arguments and its keyword arguments

    def request(self, values: PlanValues) -> CallSpec:
        requests: list[CallSpec] = []

        def note(request: CallSpec, pending: Callable[[Needs], Any]) -> Any:
            requests.append(request)
            return pending(frozenset({self.uid}))

        with values.evaluator(self.place) as r:
            result = self._call(r, note)
            if r.rest and r.rest[1] is result:
                values.rests[self] = r.rest[0]
        if not requests:
            raise Departure
        return requests[0]

    def answer(self, values: PlanValues) -> Any:
        return values.known[self.uid]

    def result(self, values: PlanValues) -> Any:
        """What the function returns, where that is not the answer itself."""
        with values.evaluator(self.place) as r:
            if rest := values.rests.pop(self, None):
                return r.outcome(partial(rest, r, self.answer(values)))
            result = self._call(r, lambda request, pending: self.answer(values))
            return Settle(r.heap).visit(result, 0) if r.heap.is_plain(result) else result

    def _call(self, r: FormulaEvaluator, answer: Any) -> Any:
        function, args, kwargs = self.arguments(r)
        r.answer = answer
        return r.outcome(lambda: calling.finished(r, calling.call(r, function, list(args), dict(kwargs))))
