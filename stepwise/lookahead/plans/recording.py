"""The evaluator of a plan's pass. It notes a formula for each unknown value, and a recipe for each call.

    answer = (await model.ainvoke(f"Sum up {state['text']}")).content
                                  └─ a formula of an input ─┘
                    └─ a recipe, whose result is a formula of its answer ─┘
             └─ a formula of that result ──────────────────────────────────────┘

A value with no formula stays unknown in every run, and the scout takes over where a call needs it.
"""

from __future__ import annotations

import ast
import copy
from collections.abc import Callable, Container, Hashable
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, NamedTuple

from stepwise.calls.spec import CallSpec, Effect
from stepwise.lookahead.governor import GOVERNOR
from stepwise.lookahead.plans.formulas import (
    CallRecipe,
    CodeFragment,
    Departure,
    Formula,
    Operation,
    Place,
    PlanValues,
    Surroundings,
    Template,
)
from stepwise.lookahead.plans.guards import Assumptions, WatchedHeap
from stepwise.lookahead.plans.templates import Derivation, Templates
from stepwise.lookahead.simulate.cache import PassCache
from stepwise.lookahead.simulate.evaluator import RunEvaluator
from stepwise.lookahead.tracking import Tracker
from stepwise.scout import operators
from stepwise.scout.evaluator import Evaluator
from stepwise.scout.findings import Obstacle, PredictedCall, StepAnalysis
from stepwise.scout.frames import Frame
from stepwise.scout.kinds import CONTAINERS, SCALARS
from stepwise.scout.values import HARMLESS, MADE_UP, MISSING, NOTHING, Awaitable, Needs, Raised, Unknown
from stepwise.settings.options import Settings

# Statements that can be evaluated apart from their function, unless they hold one of the next.
_DETACHABLE = (ast.For, ast.While, ast.If, ast.AugAssign, ast.Assign, ast.Assert, ast.Expr, ast.Try, ast.Match)
_TIED = (ast.Return, ast.Yield, ast.YieldFrom, ast.Global, ast.Nonlocal, ast.FunctionDef, ast.ClassDef, ast.NamedExpr)


class Unplannable(BaseException):
    """The pass depends on something that no guard can watch."""


class _CallingPart(NamedTuple):
    """A part of an expression or a statement that made calls."""

    node: ast.AST
    result: Template
    calls: int
    checked: bool  # a check that is in no formula came before its end


@dataclass(eq=False)
class _LibraryCall:
    function: Any
    args: list[Any]
    kwargs: dict[str, Any]
    made: list[tuple[CallRecipe, Any]] = field(default_factory=list)  # each call that it made, and the pending answer


class RecordingEvaluator(RunEvaluator):
    """It is its own `Tape`. The thread that builds the plan owns it.

    Fields:
        recipes: by the uid of the call.
        checks: code that may raise on an input or an answer, such as `raise_for_status()`, in order.
        checks_before: how many of those must pass before each call.
        steps: the analysis of each step that is sure to run, and that no obstacle comes before.
        example: a run's inputs. If it is set, a branch on the inputs alone goes the way that these lead.
        branches: each such condition, and which way it went.
        built: what the pass built clients of. It is None if it built none.
    """

    def __init__(self, tracker: Tracker, settings: Settings, seconds: float, reads: Container[Any]) -> None:
        super().__init__(tracker, PassCache(), settings, seconds, guessing=False, previewing=False)
        self.assumptions = Assumptions()
        self.heap: WatchedHeap = WatchedHeap(self.assumptions)
        self.tape = self
        self.templates = Templates(self.heap)
        self.recipes: dict[Hashable, CallRecipe] = {}
        self.checks: list[Derivation] = []
        self.checks_before: dict[Hashable, int] = {}
        self.steps: dict[Hashable, list[StepAnalysis]] = {}
        self.branches: list[tuple[Formula, bool]] = []
        self.example: PlanValues | None = None
        self.built: list[Any] | None = None
        self._reads, self._unproven = reads, False  # the step and site of each known read of the last run
        self._calling: list[_LibraryCall] = []
        self._surroundings: dict[Hashable, tuple[Surroundings, Any]] = {}  # each with the context that it is of
        self._identity_tests = 0  # of unknown values, which formulas cannot repeat on their copies
        self._parts: list[_CallingPart] = []

    def pause(self) -> None:
        GOVERNOR.give_way()

    def aside(self) -> Evaluator:
        raise Unplannable  # it has a heap of its own

    def count(self, effect: Effect) -> None:
        if self.context.writing is not None:
            raise Unplannable  # a reducer has an effect, which is counted between steps
        super().count(effect)

    def predict(self, request: CallSpec, needs: Needs, pending: Callable[[Needs], Any]) -> Any:
        answer = super().predict(request, needs, pending)
        if not self.mode.muted:
            if not self._calling:
                raise Unplannable  # a whole step
            call: PredictedCall = self.results.calls[-1]
            maker, templates = self._calling[-1], self.templates
            function, args, kwargs = (
                templates.of(maker.function),
                templates.each(maker.args),
                templates.mapping(maker.kwargs),
            )
            recipe = CallRecipe(call.uid, self._place(), lambda r: (function(r), args(r), kwargs(r)))
            self.checks_before[call.uid] = len(self.checks)
            if call.certain and not maker.made:
                self.recipes[call.uid] = recipe
            if self._unproven:
                self.checks.append(Derivation(recipe.request, call.needs | recipe.place.surroundings.needs, None))
                self._unproven = False
            maker.made.append((recipe, answer))
        return answer

    # As a `Tape`

    def condition(self, value: Any, truth: Unknown) -> bool | Unknown:
        if not (self.example and truth.needs and self.example.has(truth.needs)) or self.flow.doubts:
            return truth
        formula = Operation(operators.truth, self._place(), self.templates.each([value]))
        try:
            outcome = self.example.of(formula)
        except (Departure, Raised):
            return truth
        self.branches += [(formula, outcome)] * (type(outcome) is bool)
        return outcome if type(outcome) is bool else truth

    def touch(self, value: Any) -> None:
        self.assumptions.touch(value)

    def assume(self, look: Callable[[], list[Any]] | None) -> None:
        if look is None:
            raise Unplannable
        self.assumptions.add(look, look)

    def expects_a_read(self) -> bool:
        sure = not (self.flow.doubts or self.mode.muted or any(self.position.hold))
        self._unproven = sure and (self.task.uid, str(self.location.site)) in self._reads
        return self._unproven

    def built_from(self, values: tuple[Any, ...]) -> None:
        self.built = [*(self.built or ()), *values]

    def step(self, uid: Hashable, found: list[StepAnalysis]) -> None:
        self.steps[uid] = found

    def call(self, function: Any, args: list[Any], kwargs: dict[str, Any], evaluate: Callable[[], Any]) -> Any:
        for value in (function, *args, *kwargs.values()):
            self.touch(value)
        self._calling.append(maker := _LibraryCall(function, list(args), dict(kwargs)))
        try:
            result = evaluate()
        finally:
            self._calling.pop()
        if type(result) is Awaitable:
            return Awaitable(partial(self.call, function, args, kwargs, result.run))
        if len(maker.made) != 1 or type(result) in SCALARS:
            return result
        recipe, answer = maker.made[0]
        if result is answer:
            self.templates.derive(result, recipe.answer, frozenset({recipe.uid}))
            return result
        result = result.like() if type(result) is Unknown else result
        self.templates.derive(result, recipe.result, frozenset({recipe.uid}))
        return result

    def operation(self, function: Callable[..., Any], operands: tuple[Any, ...], *, always: bool) -> Any:
        before, formula = self._mark(), Operation(function, self._place(), self.templates.each(operands))
        result = function(self, *operands)
        if always:
            self.templates.derive(result, formula, self.needs(*operands))
        elif (before.calls, before.aliasing) == (len(self.results.calls), self._aliasing()):
            return self._derived(result, formula)
        return result

    def expression(self, frame: Frame, node: ast.expr, evaluate: Callable[[], Any]) -> Any:
        before, variables = self._mark(), self._variables(frame, node)
        value = evaluate()
        self._identity_tests += type(value) is Unknown and _tests_identity(node)
        if fragment := self._fragment(frame, node, variables, before):
            return self._derived(value, fragment)
        if made := self._calls_of_its_own(node, before):
            part = _CallingPart(node, self.templates.of(value), made, bool(self.position.hold.check))
            self._parts[before.parts :] = [part]
        return value

    def statement(self, frame: Frame, node: ast.stmt, evaluate: Callable[[], None]) -> None:
        if not isinstance(node, _DETACHABLE) or frame.outer or _leaves_its_loop(node):
            return evaluate()
        before, variables = self._mark(), self._variables(frame, node)
        evaluate()
        if not (fragment := self._fragment(frame, node, variables, before)):
            return None
        names = _syntax_of(node).names
        plain = isinstance(node, ast.Assign) and all(type(target) is ast.Name for target in node.targets)
        rebound = set() if plain else {name.id for name in names if type(name.ctx) is ast.Store}
        for name in {name.id for name in names} & self.heap.read(frame.variables, MISSING).keys():
            value = self.heap.read(frame.variables, MISSING)[name]
            content = self.heap.read(value, MISSING) if type(value) in CONTAINERS else value
            if name in rebound or (content is not value and id(content) not in self.templates.derivations):
                self.heap.write(frame.variables, name)[name] = self._derived(value, partial(_variable, fragment, name))
        return None

    # Formulas

    def _place(self) -> Place:
        context, of = self.context, self.templates.of
        parts = context.config and (*context.config, *map(id, context.config.values()))  # each runnable has a copy
        key = parts or id(context.config), id(context.retrieving), context.read_only, context.writing
        if key not in self._surroundings:
            config = of(None) if context.config is None else self.templates.mapping(context.config)
            derived = self.templates.derivations.get(id(context.retrieving))
            needs = derived.needs if derived else NOTHING
            around = Surroundings(config, of(context.retrieving), needs, context.read_only, context.writing)
            self._surroundings[key] = around, context
        mode = copy.copy(self.mode)
        mode.catching, mode.guarded = False, None  # what they hold back is in the plan already
        return Place(mode, self.location.site, self.locals.package, self._surroundings[key][0])

    def _mark(self) -> _Mark:
        return _Mark(len(self.results.calls), len(self._parts), self.position.hold.check, self._aliasing())

    def _aliasing(self) -> int:
        """Grows with each piece of work that depends on which objects are the same."""
        return self._identity_tests + self.heap.aliased_stores

    def _variables(self, frame: Frame, node: ast.AST) -> dict[str, Template]:
        """The local and enclosed variables that some code names, as they are before it runs."""
        variables = {}
        for name in {part.id for part in _syntax_of(node).names}:
            if frame.is_local(name):
                try:
                    variables[name] = self.templates.of(frame.load(name))
                except Raised:
                    continue
        return variables

    def _inside(self, node: ast.AST, before: _Mark) -> list[_CallingPart]:
        return [part for part in self._parts[before.parts :] if part.node in _syntax_of(node).nodes]

    def _calls_of_its_own(self, node: ast.AST, before: _Mark) -> int:
        """How many calls the code made, if not all were made by its parts."""
        made = len(self.results.calls) - before.calls
        return made if made > sum(part.calls for part in self._inside(node, before)) else 0

    def _fragment(self, frame: Frame, node: Any, variables: dict[str, Template], before: _Mark) -> CodeFragment | None:
        """The formula for code that has just been evaluated. If that code may raise, it becomes a check."""
        parts = self._inside(node, before)
        calls = {part.node: part.result for part in parts}
        if self._calls_of_its_own(node, before) or len(calls) < len(parts):
            return None
        if before.aliasing != self._aliasing() or _syntax_of(node).is_tied:
            return None
        fragment = CodeFragment(node, self._place(), frame.namespace, frame.file, frame.owner, variables, calls)
        hold = self.position.hold
        surely_runs = not (self.flow.doubts or self.mode.catching or self.mode.guarded is not None or self.mode.muted)
        its_own = not (before.check or any(part.checked for part in parts))  # else the formula leaves the check out
        if hold.check and its_own and surely_runs:
            self.checks.append(Derivation(fragment, hold.check.needs, None))
            self.position.hold = hold._replace(check=None)
        return fragment

    def _derived(self, value: Any, formula: Formula) -> Any:
        """The value, with this formula if it is unknown. It is a new object, since a rule may return its operand."""
        content = self.heap.read(value, MISSING) if type(value) in CONTAINERS else value
        if type(content) is not Unknown or not content.needs or content.fields is HARMLESS or MADE_UP in content.fields:
            return value
        self.templates.derive_computed(twin := content.like(), formula)
        if content is value:
            return twin
        self.heap.replace(value, twin)
        return value


class _Mark(NamedTuple):
    calls: int
    parts: int
    check: Obstacle | None
    aliasing: int


class _Syntax(NamedTuple):
    nodes: frozenset[ast.AST]
    names: list[ast.Name]
    is_tied: bool  # to its function; see `_TIED`


@lru_cache(maxsize=4096)
def _syntax_of(code: ast.AST) -> _Syntax:
    """What a piece of code holds. A loop's body is asked about again and again."""
    nodes = frozenset(ast.walk(code))
    return _Syntax(nodes, [n for n in nodes if type(n) is ast.Name], any(isinstance(n, _TIED) for n in nodes))


def _variable(statement: CodeFragment, name: str, values: PlanValues) -> Any:
    return values.of(statement).get(name, Unknown(plain=False))


def _tests_identity(node: ast.expr) -> bool:
    pairs = zip(node.ops, node.comparators, strict=True) if isinstance(node, ast.Compare) else ()
    return any(isinstance(test, ast.Is | ast.IsNot) and type(other) is not ast.Constant for test, other in pairs)


@lru_cache(maxsize=4096)
def _leaves_its_loop(node: ast.AST) -> bool:
    if isinstance(node, ast.For | ast.While):
        return any(map(_leaves_its_loop, node.orelse))
    return isinstance(node, ast.Break | ast.Continue) or any(map(_leaves_its_loop, ast.iter_child_nodes(node)))
