"""Evaluating expressions."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from stepwise.scout import aliases, attributes, calling, containers, iteration, objects, operators, statements
from stepwise.scout.findings import Condition, Site
from stepwise.scout.frames import Frame
from stepwise.scout.kinds import DICTS
from stepwise.scout.source import Function
from stepwise.scout.values import MAX_TEXT, MISSING, Closure, Lazy, NotUnderstood, Super, Unknown, check_size

_UNARY = {ast.USub: operator.neg, ast.UAdd: operator.pos, ast.Invert: operator.invert}
_CONVERSIONS = {ord("s"): str, ord("r"): repr, ord("a"): ascii}
Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp


def value_of(f: Frame, node: Any) -> Any:
    cls = type(node)
    if cls is ast.Name:
        return f.load(node.id)
    if cls is ast.Constant:
        return node.value
    try:
        if tape := f.evaluator.tape:
            return tape.expression(f, node, partial(_EXPRESSIONS[cls], f, node))
        return _EXPRESSIONS[cls](f, node)
    except NotUnderstood as problem:
        locate(f, node)
        if isinstance(node, ast.Call | Comprehension):  # part of it may not have been evaluated
            aliases.hand_over(f.evaluator, *aliases.exposed(f, node))
        return calling.not_understood(f.evaluator, None, str(problem))


def locate(f: Frame, node: ast.expr | ast.stmt) -> None:
    if f.users and not f.file.startswith("<sqlalchemy generated"):  # a model's `__init__`, which has no line to show
        f.evaluator.location.site = Site(f.file, node.lineno, node.end_lineno or node.lineno)


def decide(f: Frame, node: ast.expr, value: Any) -> bool | Unknown:
    """Which way a condition goes: known, or guessed from history, or else unknown."""
    r = f.evaluator
    known, place = operators.truth(r, value), r.place(f, node)
    if r.tape and isinstance(known, Unknown):
        known = r.tape.condition(value, known)
    undecided = isinstance(known, Unknown)
    if undecided:
        locate(f, node)
    if f.users:
        r.found.trail.append(Condition(place, None if undecided else bool(known), r.location.site))
    if not undecided:
        r.decided(place, known)
        return known
    likely = r.likely(place)
    return likely if type(likely) is bool else known


def branch(f: Frame, node: ast.expr, value: Any, yes: Callable[[], Any], no: Callable[[], Any]) -> Any:
    known = decide(f, node, value)
    if isinstance(known, Unknown):
        return f.evaluator.fork(known, [yes, no])
    return yes() if known else no()


def _call(f: Frame, node: ast.Call) -> Any:
    r = f.evaluator
    callee, live = value_of(f, node.func), f.live
    if callee is super and not node.args:
        return Super(f.load("__class__"), f.first_argument)
    if callee is locals and not f.parent:
        return r.heap.new(dict(r.heap.read(f.variables)))
    starred = ast.Starred in map(type, node.args)
    args = r.heap.read(_list(f, node.args)) if starred else [value_of(f, argument) for argument in node.args]
    kwargs = _keywords(f, node.keywords) if node.keywords else {}
    if live is not f.live and _is_path(node.func):
        callee = value_of(f, node.func)  # in `answers.append(ask())`, the real run's variables were just taken over
    locate(f, node)
    f.calling = node
    if type(args) is Unknown or type(kwargs) is Unknown:
        return _call_with_unknown_shape(f, callee, args, kwargs)
    return calling.call(r, callee, list(args), dict(kwargs))


def _is_path(node: ast.expr) -> bool:
    """Whether it only names something, so that it can be evaluated again."""
    return not any(isinstance(part, ast.Call | ast.NamedExpr | ast.Await) for part in ast.walk(node))


def _call_with_unknown_shape(f: Frame, callee: Any, args: Any, kwargs: Any) -> Any:
    """As in `gather(*pending)` and `Schema(**pending)`: one argument stands for them all."""
    r, name = f.evaluator, calling.qualified(callee) or ""
    why = Unknown(None, r.derive(args, kwargs), plain=r.heap.is_plain(args) and r.heap.is_plain(kwargs))
    if name.startswith("builtins.str."):
        return operators.derived(r, str, why)
    if type(args) is Unknown and type(kwargs) is not Unknown and name.startswith(("asyncio.", "builtins.")):
        results = r.heap.new([])

        def one() -> None:
            result = calling.call(r, callee, [containers.element_of(r, args)], kwargs)
            containers.extend(r, results, calling.awaited(r, result) if name.endswith(".gather") else ())

        with r.flow.using(gathering=(*r.flow.gathering, id(results))):
            r.repeat(why, one)
        return r.heap.blurred(r.heap.read(results), why.needs) if name.endswith(".gather") else why
    if isinstance(callee, type) and why.plain and (pending := objects.pending(callee, why.needs)) is not None:
        r.risks += 1
        return pending
    raise NotUnderstood("a call whose arguments are not known yet")


def _keywords(f: Frame, keywords: list[ast.keyword]) -> Any:
    if all(keyword.arg for keyword in keywords):
        return {keyword.arg: value_of(f, keyword.value) for keyword in keywords}
    keys = [None if keyword.arg is None else ast.Constant(keyword.arg) for keyword in keywords]
    return f.evaluator.heap.read(_dict(f, ast.Dict(list(keys), [keyword.value for keyword in keywords])))


def _list(f: Frame, nodes: list[ast.expr]) -> Any:
    r = f.evaluator
    if not any(type(node) is ast.Starred for node in nodes):
        return r.heap.new([value_of(f, node) for node in nodes])
    made = r.heap.new([])
    for node in nodes:
        containers.extend(r, made, value_of(f, node.value) if isinstance(node, ast.Starred) else (value_of(f, node),))
    return made


def _tuple(f: Frame, node: ast.Tuple) -> Any:
    if any(type(element) is ast.Starred for element in node.elts):
        return containers.build(f.evaluator, tuple, _list(f, node.elts))
    return tuple([value_of(f, element) for element in node.elts])


def _dict(f: Frame, node: ast.Dict) -> Any:
    r = f.evaluator
    if all(type(key) is ast.Constant and type(key.value) is str for key in node.keys):
        return r.heap.new(
            {value_of(f, key): value_of(f, value) for key, value in zip(node.keys, node.values, strict=True)}
        )
    made = r.heap.new({})
    for key, value in zip(node.keys, node.values, strict=True):
        if key is None:
            containers.update(r, made, value_of(f, value))
        else:
            containers.set_item(r, made, value_of(f, key), value_of(f, value))
    return made


def _boolean(f: Frame, node: ast.BoolOp, index: int = 0) -> Any:
    value = value_of(f, node.values[index])
    if index == len(node.values) - 1:
        return value
    stop_on = isinstance(node.op, ast.Or)
    # A bool that stops the chain is known, which lets `pending and False` be decided.
    stopped = stop_on if type(value) is Unknown and value.kind is bool else value
    sides: list[Callable[[], Any]] = [lambda: stopped, partial(_boolean, f, node, index + 1)]
    return branch(f, _Operand(node.values[index]), value, *(sides if stop_on else sides[::-1]))


class _Operand(ast.expr):
    """The position of an operand's end, since its start is also that of the whole condition."""

    def __init__(self, node: ast.expr) -> None:
        self.lineno = self.end_lineno = node.end_lineno or node.lineno
        self.col_offset = node.end_col_offset or 0


def _compare(f: Frame, node: ast.Compare, left: Any = MISSING, index: int = 0) -> Any:
    left = value_of(f, node.left) if left is MISSING else left
    right = value_of(f, node.comparators[index])
    result = operators.compare(f.evaluator, node.ops[index], left, right)
    if index == len(node.ops) - 1:
        return result
    onward = partial(_compare, f, node, right, index + 1)
    return branch(f, node.comparators[index], result, onward, lambda: False)


def _unary(f: Frame, node: ast.UnaryOp) -> Any:
    operand = value_of(f, node.operand)
    if isinstance(node.op, ast.Not):
        return operators.negate(f.evaluator, operand)
    return f.evaluator.native(_UNARY[type(node.op)], [operand], {})


def _joined(f: Frame, node: ast.JoinedStr) -> Any:
    parts = [value_of(f, part) for part in node.values]
    if any(type(part) is Unknown for part in parts):
        return Unknown(str, f.evaluator.needs(*parts))
    check_size(sum(map(len, parts)), MAX_TEXT)
    return "".join(parts)


def _formatted(f: Frame, node: ast.FormattedValue) -> Any:
    value = value_of(f, node.value)
    if type(value) in (str, int) and node.conversion == -1 and not node.format_spec:
        return value if type(value) is str else f.evaluator.attempt(str, value)
    if node.conversion in _CONVERSIONS:
        value = operators.text(f.evaluator, value, _CONVERSIONS[node.conversion])
    return operators.text(f.evaluator, value, format, value_of(f, node.format_spec) if node.format_spec else "")


def _slice(f: Frame, node: ast.Slice) -> Any:
    parts = [part and value_of(f, part) for part in (node.lower, node.upper, node.step)]
    return f.evaluator.native(slice, parts, {}, slice)


def closure(f: Frame, node: Function) -> Closure:
    frame: Frame | None = f
    while frame:
        frame.captured, frame = True, frame.parent
    spec = node.args
    keywords = {a.arg: value_of(f, d) for a, d in zip(spec.kwonlyargs, spec.kw_defaults, strict=True) if d}
    return Closure(node, f, tuple(value_of(f, default) for default in spec.defaults), keywords)


def _comprehend(f: Frame, node: Comprehension, first: Any, emit: Callable[[Frame], None]) -> None:
    inner = f.child(f.evaluator)
    inner.comprehension = True
    _clause(inner, node.generators, first, emit)
    if not inner.captured:
        f.evaluator.heap.overlay.pop(id(inner.variables), None)


def _clause(f: Frame, clauses: list[ast.comprehension], iterable: Any, emit: Callable[[Frame], None]) -> None:
    """One `for` of a comprehension, with those after it."""

    def iterate(element: Any) -> None:
        statements.assign(f, clauses[0].target, element)
        _filter(f, clauses[0].ifs, clauses[1:], emit)

    locate(f, clauses[0].iter)
    iteration.for_each(f.evaluator, iterable, iterate, f.evaluator.place(f, clauses[0].target))


def _filter(f: Frame, tests: list[ast.expr], later: list[ast.comprehension], emit: Callable[[Frame], None]) -> None:
    if tests:
        branch(f, tests[0], value_of(f, tests[0]), partial(_filter, f, tests[1:], later, emit), lambda: None)
    elif later:
        _clause(f, later, value_of(f, later[0].iter), emit)
    else:
        emit(f)


def _collect(f: Frame, node: ast.ListComp | ast.SetComp | ast.DictComp) -> Any:
    r = f.evaluator
    made = r.heap.new({} if isinstance(node, ast.DictComp) else [])

    def emit(inner: Frame) -> None:
        if isinstance(node, ast.DictComp):
            containers.set_item(r, made, value_of(inner, node.key), value_of(inner, node.value))
        else:
            containers.append(r, made, value_of(inner, node.elt))

    with r.flow.using(gathering=(*r.flow.gathering, id(made))):
        _comprehend(f, node, value_of(f, node.generators[0].iter), emit)
    return containers.build(r, set, made) if isinstance(node, ast.SetComp) else made


def _generator(f: Frame, node: ast.GeneratorExp) -> Any:
    first = value_of(f, node.generators[0].iter)
    f.captured = True

    def push(consume: Callable[[Any], None]) -> None:
        _comprehend(f, node, first, lambda inner: consume(value_of(inner, node.elt)))

    return iteration.new_lazy(f.evaluator, push)


def _named(f: Frame, node: ast.NamedExpr) -> Any:
    value, owner = value_of(f, node.value), f
    while owner.comprehension and owner.parent:
        owner = owner.parent
    owner.store(node.target.id, value)
    return value


def _await(f: Frame, node: ast.Await) -> Any:
    f.awaited = node.value
    return calling.awaited(f.evaluator, value_of(f, node.value))


def _yield(f: Frame, node: ast.Yield | ast.YieldFrom) -> Any:
    assert f.on_yield
    value = value_of(f, node.value) if node.value else None
    if isinstance(node, ast.Yield):
        return f.on_yield(value)
    iteration.for_each(f.evaluator, value, f.on_yield)
    return Unknown(plain=False) if type(value) is Lazy else None  # what the inner generator returned


def _subscript(f: Frame, node: ast.Subscript) -> Any:
    container, key = value_of(f, node.value), value_of(f, node.slice)
    if type(container) not in DICTS:
        locate(f, node)
    return aliases.operate(f.evaluator, containers.get_item, container, key)


def _if(f: Frame, node: ast.IfExp) -> Any:
    sides = partial(value_of, f, node.body), partial(value_of, f, node.orelse)
    return branch(f, node.test, value_of(f, node.test), *sides)


def _unsupported(f: Frame, node: ast.AST) -> Any:
    raise NotUnderstood(f"the syntax {type(node).__name__}")


_EXPRESSIONS: dict[type, Callable[[Frame, Any], Any]] = dict.fromkeys(ast.expr.__subclasses__(), _unsupported) | {
    ast.Call: _call,
    ast.Attribute: lambda f, n: aliases.operate(f.evaluator, attributes.get, value_of(f, n.value), f.mangled(n.attr)),
    ast.Subscript: _subscript,
    ast.Slice: _slice,
    ast.List: lambda f, n: _list(f, n.elts),
    ast.Tuple: _tuple,
    ast.Set: lambda f, n: containers.build(f.evaluator, set, _list(f, n.elts)),
    ast.Dict: _dict,
    ast.BinOp: lambda f, n: aliases.operate(
        f.evaluator, operators.binary, operators.BINARY[type(n.op)], value_of(f, n.left), value_of(f, n.right)
    ),
    ast.BoolOp: _boolean,
    ast.UnaryOp: _unary,
    ast.Compare: _compare,
    ast.IfExp: _if,
    ast.JoinedStr: _joined,
    ast.FormattedValue: _formatted,
    ast.Lambda: closure,
    ast.ListComp: _collect,
    ast.SetComp: _collect,
    ast.DictComp: _collect,
    ast.GeneratorExp: _generator,
    ast.NamedExpr: _named,
    ast.Await: _await,
    ast.Yield: _yield,
    ast.YieldFrom: _yield,
}
