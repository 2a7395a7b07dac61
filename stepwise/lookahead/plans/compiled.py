"""Compiles a formula's expression, so that the scout need not interpret it on every run.

    hits[0].text.strip() + "?"   ──▶   ops.add(ops.method(ops.attribute(ops.item(hits, 0), "text"), "strip"), "?")

Each operation first checks that its operands are plain data, so none of the app's code can run and nothing is changed.
A call that is not listed here goes to the scout. At anything else the whole expression does.
"""

from __future__ import annotations

import ast
import operator
import types
from collections.abc import Callable, Iterable
from typing import Any

from langchain_core.documents import Document
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage

from stepwise.calls.keys import is_flat
from stepwise.scout import attributes, calling
from stepwise.scout.containers import UNSEEN_KEYS
from stepwise.scout.evaluator import Evaluator
from stepwise.scout.isolation import quietly
from stepwise.scout.kinds import attributes_of, is_data, lookup
from stepwise.scout.values import MAX_TEXT, MISSING, StandIn, Unknown

MAX_ELEMENTS = 2000  # that one expression's loops go through
_OPS = "<ops>"
_NUMBERS = frozenset({int, float})
_SIMPLE = _NUMBERS | {str, bool, type(None)}
_SEQUENCES = frozenset({str, list, tuple})
_DATA_CLASS_IDS = frozenset(map(id, (Document, AIMessage, HumanMessage, SystemMessage)))
_TEXT_METHODS = frozenset(
    """capitalize casefold count endswith find lower lstrip partition removeprefix removesuffix rpartition rsplit rstrip
    split splitlines startswith strip title upper""".split()  # noqa: SIM905
)
_COMPARISONS = {ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"}
_NEED_A_FRAME = ("super", "locals", "vars", "globals", "dir", "eval", "exec")


class NotPlain(Exception):
    """Only the scout can evaluate this."""


class PlainOperations:
    """The operations of one evaluation of a compiled expression. `by_scout` does a piece of work that they cannot."""

    def __init__(self, by_scout: Callable[[Callable[[Evaluator], Any]], Any]) -> None:
        self._by_scout, self._elements = by_scout, 0

    def _delegated(self, work: Callable[[Evaluator], Any]) -> Any:
        result = self._by_scout(work)
        if type(result) is Unknown or type(result) is set:  # it may be lazy, or in an order that is not the real one
            raise NotPlain
        return result

    def item(self, container: Any, key: Any) -> Any:
        if type(container) is dict and type(key) in _SIMPLE:
            return _known(container[key])
        if type(container) in _SEQUENCES and type(key) is int:
            return _known(container[key])
        raise NotPlain

    def slice(self, sequence: Any, *bounds: Any) -> Any:
        if type(sequence) in _SEQUENCES and is_flat(bounds):
            return sequence[slice(*bounds)]
        raise NotPlain

    def attribute(self, obj: Any, name: str) -> Any:
        cls = type(obj)
        # An id may be one that the scout made up, and so may some metadata.
        is_field = name not in attributes.MAY_HOLD_IDS and is_data(cls) and lookup(cls, name) is MISSING
        if is_field and name in (fields := attributes_of(obj) or {}):
            return _known(fields[name])
        return self._delegated(lambda r: attributes.get(r, obj, name))

    def add(self, left: Any, right: Any) -> Any:
        if type(left) is type(right) and type(left) in _SEQUENCES and len(left) + len(right) <= MAX_TEXT:
            return left + right
        return self.arithmetic("add", left, right)

    def arithmetic(self, name: str, left: Any, right: Any) -> Any:
        if type(left) in _NUMBERS and type(right) in _NUMBERS:
            return getattr(operator, name)(left, right)
        raise NotPlain

    def compare(self, name: str, left: Any, right: Any) -> Any:
        return getattr(operator, name)(self.simple(left), self.simple(right))

    def contains(self, part: Any, whole: Any) -> bool:
        if type(whole) is dict:
            self._check_key(whole, part)
        if type(self.sized(whole)) is str or is_flat(whole):
            return self.simple(part) in whole
        raise NotPlain

    def _check_key(self, mapping: dict[Any, Any], key: Any) -> None:
        """Whether the real run's dict has the key must be sure. Its config has keys that the scout's lacks."""
        if self.simple(key) not in mapping and (key in UNSEEN_KEYS or Unknown in map(type, mapping.values())):
            raise NotPlain

    def is_none(self, value: Any) -> bool:
        return _known(value) is None

    def simple(self, value: Any) -> Any:
        if type(value) in _SIMPLE:
            return value
        raise NotPlain

    def sized(self, value: Any) -> Any:
        """A value whose length is sure. An unknown in a dict may stand for a key that is not there."""
        if type(value) in _SEQUENCES or (type(value) is dict and Unknown not in map(type, value.values())):
            return value
        raise NotPlain

    def tested(self, value: Any) -> Any:
        """A value whose truth Python may be left to decide."""
        return value if type(value) in _SIMPLE else self.sized(value)

    def elements(self, iterable: Any) -> tuple[Any, ...]:
        self._elements += len(self.sized(iterable))
        if self._elements > MAX_ELEMENTS:
            raise NotPlain
        return tuple(iterable)

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if function is len and len(args) == 1 and not kwargs:
            return len(self.sized(args[0]))
        if id(function) in _DATA_CLASS_IDS and is_flat(args) and is_flat(kwargs.values()):
            return quietly(function, *args, **kwargs)
        return self._delegated(lambda r: calling.call(r, function, list(args), kwargs))

    def method(self, obj: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if type(obj) is str and not kwargs:
            if name in _TEXT_METHODS and is_flat(args):
                return getattr(obj, name)(*args)
            if name == "join" and len(args) == 1 and type(args[0]) is list and is_flat(args[0]):
                return obj.join(self.elements(args[0]))
        if type(obj) is dict and name == "get" and args and not kwargs:
            self._check_key(obj, args[0])
            return _known(obj.get(*args))
        return self._delegated(lambda r: calling.method(r, obj, name, *args, **kwargs))


def _known(value: Any) -> Any:
    if type(value) is Unknown or issubclass(type(value), StandIn):
        raise NotPlain
    return value


def compiled(node: ast.AST, names: Iterable[str], namespace: dict[str, Any]) -> Callable[..., Any] | None:
    """A function of `PlainOperations` and these variables. None if the code has syntax that is left to the scout."""
    try:
        body = _checked(node)
    except NotPlain:
        return None
    parameters = ast.arguments([], [ast.arg(name) for name in (_OPS, *names)], None, [], [], None, [])
    code = compile(ast.fix_missing_locations(ast.Expression(ast.Lambda(parameters, body))), "<formula>", "eval")
    return types.FunctionType(next(each for each in code.co_consts if type(each) is types.CodeType), namespace)


def _op(name: str, *operands: Any, keywords: Iterable[ast.keyword] = ()) -> ast.expr:
    args = [_checked(each) if isinstance(each, ast.AST) else ast.Constant(each) for each in operands]
    named = [ast.keyword(keyword.arg, _checked(keyword.value)) for keyword in keywords]
    return ast.Call(ast.Attribute(ast.Name(_OPS, ast.Load()), name, ast.Load()), args, named)


def _checked(node: ast.AST) -> ast.expr:
    """New code, with each operation made through `PlainOperations`."""
    match node:
        case ast.Constant(value):
            return ast.Constant(value)
        case ast.UnaryOp(ast.USub(), ast.Constant(int(value))):
            return ast.Constant(-value)
        case ast.Name(name) if name not in _NEED_A_FRAME and not name.startswith("__"):
            return ast.Name(name, ast.Load())
        case ast.List(elements):
            return ast.List([*map(_checked, elements)], ast.Load())
        case ast.Tuple(elements):
            return ast.Tuple([*map(_checked, elements)], ast.Load())
        case ast.Dict(keys, values) if all(type(key) is ast.Constant for key in keys):
            return ast.Dict([key and _checked(key) for key in keys], [*map(_checked, values)])
        case ast.JoinedStr(parts):
            return ast.JoinedStr([*map(_checked, parts)])
        case ast.FormattedValue(inner, conversion, None):
            return ast.FormattedValue(_op("simple", inner), conversion, None)
        case ast.Subscript(container, ast.Slice(lower, upper, step)):
            return _op("slice", container, lower, upper, step)
        case ast.Subscript(container, key):
            return _op("item", container, key)
        case ast.Attribute(obj, name) if not name.startswith("__"):
            return _op("attribute", obj, name)
        case ast.BinOp(left, ast.Add(), right):
            return _op("add", left, right)
        case ast.BinOp(left, ast.Sub(), right):
            return _op("arithmetic", "sub", left, right)
        case ast.Compare(left, [test], [right]):
            return _comparison(left, test, right)
        case ast.UnaryOp(ast.Not(), operand):
            return ast.UnaryOp(ast.Not(), _op("tested", operand))
        case ast.BoolOp(joiner, [*firsts, last]):
            return ast.BoolOp(joiner, [*(_op("tested", each) for each in firsts), _checked(last)])
        case ast.IfExp(condition, yes, no):
            return ast.IfExp(_op("tested", condition), _checked(yes), _checked(no))
        case ast.ListComp(element, clauses):
            return ast.ListComp(_checked(element), [*map(_clause, clauses)])
        case ast.Call(ast.Attribute(ast.Constant(str()) as text, "join"), [ast.GeneratorExp(element, clauses)], []):
            return _op("method", text, "join", ast.ListComp(element, clauses))
        case ast.Call(function, args, keywords) if all(keyword.arg for keyword in keywords):
            if isinstance(function, ast.Attribute) and not function.attr.startswith("__"):
                return _op("method", function.value, function.attr, *args, keywords=keywords)
            return _op("call", function, *args, keywords=keywords)
    raise NotPlain


def _comparison(left: ast.expr, test: ast.cmpop, right: ast.expr) -> ast.expr:
    if type(test) in _COMPARISONS:
        return _op("compare", _COMPARISONS[type(test)], left, right)
    if isinstance(test, ast.In | ast.NotIn):
        holds = _op("contains", left, right)
    elif isinstance(right, ast.Constant) and right.value is None:
        holds = _op("is_none", left)
    else:
        raise NotPlain
    return ast.UnaryOp(ast.Not(), holds) if isinstance(test, ast.NotIn | ast.IsNot) else holds


def _clause(clause: ast.comprehension) -> ast.comprehension:
    if clause.is_async or not isinstance(clause.target, ast.Name):
        raise NotPlain
    tests = [_op("tested", test) for test in clause.ifs]
    return ast.comprehension(ast.Name(clause.target.id, ast.Store()), _op("elements", clause.iter), tests, 0)
