"""Running statements."""

from __future__ import annotations

import ast
import importlib.util
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from stepwise.scout import (
    aliases,
    attributes,
    calling,
    classes,
    containers,
    exceptions,
    expressions,
    iteration,
    matching,
    operators,
    retries,
)
from stepwise.scout.concrete import NeedsWalk
from stepwise.scout.evaluator import Evaluator
from stepwise.scout.exits import Exit, Jump
from stepwise.scout.frames import Frame
from stepwise.scout.kinds import SCALARS
from stepwise.scout.values import MISSING, NOTHING, NotUnderstood, Raised, Unknown


def run_block(f: Frame, body: list[ast.stmt]) -> None:
    r = f.evaluator
    for node in body:
        r.spend()
        f.statement = node
        if f.live and (node.end_lineno or 0) < f.live.line:
            _run_behind(f, node)
        elif r.tape:
            r.tape.statement(f, node, partial(_run, f, node))
        else:
            _run(f, node)


def _run(f: Frame, node: ast.stmt) -> None:
    try:
        _STATEMENTS.get(type(node), _unsupported)(f, node)
    except NotUnderstood as problem:
        expressions.locate(f, node)
        for skipped in node.targets if isinstance(node, ast.Assign) else [node]:
            aliases.hand_over(f.evaluator, *aliases.exposed(f, skipped))
        calling.not_understood(f.evaluator, None, str(problem))
        _forget_targets(f, node)


def _run_behind(f: Frame, node: ast.stmt) -> None:
    """Evaluate a statement that the real run has passed, and take real values for what it leaves unknown."""
    r, handed, past = f.evaluator, f.evaluator.locals.handed_over, f.evaluator.locals.past
    r.locals.past = True
    try:
        _run(f, node)
    finally:
        r.locals.past = past and f.live is not None
    for name, value in list(r.heap.read(f.variables, MISSING).items()) if r.locals.handed_over != handed else ():
        if f.live and name in f.live.variables and _never_known(r, value):
            f.store(name, f.live.variables[name])
            r.found.borrowed = True


def _forget_targets(f: Frame, node: ast.stmt) -> None:
    """Make unknown every name that a statement which was not understood may have bound."""
    for child in ast.walk(node):
        if isinstance(child, ast.Name) and isinstance(child.ctx, ast.Store):
            f.store(child.id, Unknown(plain=False))
        elif isinstance(child, ast.alias | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            f.store((getattr(child, "asname", None) or child.name).partition(".")[0], Unknown(plain=False))
        elif isinstance(child, ast.pattern | ast.ExceptHandler):
            for name in filter(None, (getattr(child, "name", None), getattr(child, "rest", None))):
                f.store(name, Unknown(plain=False))
        elif isinstance(child, ast.Return) and f.returns:
            f.evaluator.fork(Unknown(), [partial(_jump, f.returns, Unknown(plain=False)), lambda: None])


def _jump(exit: Exit | None, value: Any = None) -> None:
    assert exit
    raise Jump(exit, value)


def assign(f: Frame, target: ast.expr, value: Any) -> None:
    r = f.evaluator
    if isinstance(target, ast.Tuple | ast.List):
        star = next((i for i, part in enumerate(target.elts) if isinstance(part, ast.Starred)), None)
        for part, element in zip(target.elts, iteration.unpack(r, value, len(target.elts), star), strict=True):
            assign(f, part.value if isinstance(part, ast.Starred) else part, element)
        return
    if f.live and target.lineno < f.live.line and _never_known(r, value):
        value, r.found.borrowed = _real_value(f, target, value), True
    if isinstance(target, ast.Name):
        f.store(target.id, value)
    else:
        _place(f, target)[1](value)


def _never_known(r: Evaluator, value: Any) -> bool:
    """Whether it has unknown parts, and no answer will fill them in."""
    walk = NeedsWalk(r.heap, carry=True)
    walk.visit(value, 0)
    return walk.needs == NOTHING


def _real_value(f: Frame, target: ast.expr, unknown: Any) -> Any:
    """What the real run, which is already past this assignment, has there now."""
    assert f.live
    probe = Frame(Evaluator(0.01), f.namespace, f.file, f.cells)
    probe.variables.update(f.live.variables)
    try:
        value = expressions.value_of(probe, target)
    except Raised:
        return unknown
    return unknown if type(value) is Unknown else value


def _place(f: Frame, target: Any) -> tuple[Callable[[], Any], Callable[[Any], None]]:
    """How to get and set a target, with its parts evaluated once."""
    r = f.evaluator
    if isinstance(target, ast.Name):
        return partial(f.load, target.id), partial(f.store, target.id)
    owner = expressions.value_of(f, target.value)
    expressions.locate(f, target)
    if isinstance(target, ast.Attribute):
        name = f.mangled(target.attr)
        return partial(aliases.operate, r, attributes.get, owner, name), partial(attributes.set_, r, owner, name)
    key = expressions.value_of(f, target.slice)
    return partial(aliases.operate, r, containers.get_item, owner, key), partial(containers.set_item, r, owner, key)


def _assign(f: Frame, node: ast.Assign | ast.AnnAssign) -> None:
    if node.value:
        value = expressions.value_of(f, node.value)
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            assign(f, target, value)


def _augment(f: Frame, node: ast.AugAssign) -> None:
    get, put = _place(f, node.target)
    try:
        left = get()
    except NotUnderstood as problem:
        left = calling.not_understood(f.evaluator, None, str(problem))
    right = expressions.value_of(f, node.value)
    try:
        result = operators.in_place(f.evaluator, operators.BINARY[type(node.op)], left, right)
    except NotUnderstood as problem:
        aliases.hand_over(f.evaluator, left)
        result = calling.not_understood(f.evaluator, None, str(problem))
    put(result)


def _delete(f: Frame, node: ast.Delete) -> None:
    for target in node.targets:
        if isinstance(target, ast.Name):
            f.delete(target.id)
        elif isinstance(target, ast.Subscript):
            _place(f, target)[1](MISSING)
        else:
            raise NotUnderstood("this del statement")


def _if(f: Frame, node: ast.If) -> None:
    test = expressions.value_of(f, node.test)
    if f.live and type(test) is Unknown and node.body[0].lineno <= f.live.line <= (node.end_lineno or 0):
        test = f.live.line <= (node.body[-1].end_lineno or 0)  # the real run is inside one side
    expressions.branch(f, node.test, test, partial(run_block, f, node.body), partial(run_block, f, node.orelse))


def _iterate(f: Frame, body: list[ast.stmt], leave: Exit) -> None:
    again = f.evaluator.new_exit()
    f.loops.append((leave, again))
    try:
        f.evaluator.land(again, run_block, f, body)
    finally:
        f.loops.pop()


def _for(f: Frame, node: ast.For | ast.AsyncFor) -> None:
    r, iterable = f.evaluator, expressions.value_of(f, node.iter)
    leave = r.new_exit()

    def iterate(element: Any) -> None:
        live, f.live = f.live, None  # the real run's value is that of a later iteration
        assign(f, node.target, element)
        f.live = live
        another_iteration = live and _is_another_iteration(f, node.target)
        _iterate(f, node.body, leave)
        if another_iteration and f.live is None and r.found.borrowed:  # it took over here, so the next items are wrong
            calling.not_understood(r, None, "a loop whose earlier iterations depended on values that are gone")

    def loop() -> None:
        expressions.locate(f, node.iter)
        with retries.watching(r):
            iteration.for_each(r, iterable, iterate, r.place(f, node.target))
        run_block(f, node.orelse)

    r.land(leave, loop)


def _is_another_iteration(f: Frame, target: ast.expr) -> bool:
    """Whether a `for` loop's variables show that the real run is at another item."""
    assert f.live
    names = [node.id for node in ast.walk(target) if isinstance(node, ast.Name) and node.id in f.live.variables]
    pairs = [(f.load(name), f.live.variables[name]) for name in names]
    return any(type(own) in SCALARS and type(real) in SCALARS and own != real for own, real in pairs)


def _while(f: Frame, node: ast.While) -> None:
    r = f.evaluator
    leave, finished = r.new_exit(), r.new_exit()
    doubts = len(r.flow.doubts)

    def iterate() -> None:
        test = expressions.value_of(f, node.test)
        expressions.branch(f, node.test, test, partial(_iterate, f, node.body, leave), partial(_jump, finished))

    def iterations() -> None:
        endless, blocks = isinstance(node.test, ast.Constant) and node.test.value, r.position.blocks
        # A background task that ticks for ever would use up the budget, and all after its first sleep is held anyway.
        while len(r.flow.doubts) <= doubts and not (endless and r.mode.concurrent and r.position.blocks > blocks):
            iterate()
        # Some path has left the loop, so nobody knows how many iterations remain.
        r.repeat(Unknown(None, r.flow.doubts[-1].needs if len(r.flow.doubts) > doubts else NOTHING), iterate)
        if endless:
            raise Raised(None)  # `while True` ends only by the jumps, which are parked

    def loop() -> None:
        with retries.watching(r):
            r.land(finished, iterations)
        run_block(f, node.orelse)

    r.land(leave, loop)


def _assert(f: Frame, node: ast.Assert) -> None:
    def fail() -> None:
        raise Raised(AssertionError(*([expressions.value_of(f, node.msg)] if node.msg else [])), deliberate=True)

    expressions.branch(f, node.test, expressions.value_of(f, node.test), lambda: None, fail)


def _define(f: Frame, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) -> None:
    decorators = [expressions.value_of(f, decorator) for decorator in node.decorator_list]
    value = classes.define(f, node) if isinstance(node, ast.ClassDef) else expressions.closure(f, node)
    for decorator in reversed(decorators):
        value = calling.call(f.evaluator, decorator, [value], {})
    f.store(node.name, value)


def loaded(name: str) -> Any:
    """The module, if it is already imported. Importing it would run its code."""
    if sys.modules.get(name) is None:
        raise NotUnderstood(f"the first import of {name}")
    return sys.modules[name]


def _import(f: Frame, node: ast.Import) -> None:
    for alias in node.names:
        module, top = loaded(alias.name), alias.name.partition(".")[0]
        f.store(alias.asname or top, module if alias.asname else loaded(top))


def _import_from(f: Frame, node: ast.ImportFrom) -> None:
    name = f.evaluator.attempt(
        importlib.util.resolve_name, "." * node.level + (node.module or ""), f.namespace.get("__package__")
    )
    for alias in node.names:
        value = attributes.find(f.evaluator, loaded(name), alias.name)
        f.store(alias.asname or alias.name, loaded(f"{name}.{alias.name}") if value is MISSING else value)


def _unsupported(f: Frame, node: ast.stmt) -> None:
    raise NotUnderstood(f"the statement {type(node).__name__}")


_STATEMENTS: dict[type, Callable[[Frame, Any], Any]] = {
    ast.Expr: lambda f, n: expressions.value_of(f, n.value),
    ast.Assign: _assign,
    ast.AnnAssign: _assign,
    ast.AugAssign: _augment,
    ast.Delete: _delete,
    ast.Return: lambda f, n: _jump(f.returns, n.value and expressions.value_of(f, n.value)),
    ast.Break: lambda f, n: _jump(f.loops[-1][0]),
    ast.Continue: lambda f, n: _jump(f.loops[-1][1]),
    ast.Pass: lambda f, n: None,
    ast.If: _if,
    ast.For: _for,
    ast.AsyncFor: _for,
    ast.While: _while,
    ast.Assert: _assert,
    ast.Raise: lambda f, n: exceptions.raise_(f, n),
    ast.Try: lambda f, n: exceptions.try_(f, n),
    ast.With: lambda f, n: exceptions.with_(f, n),
    ast.AsyncWith: lambda f, n: exceptions.with_(f, n),
    ast.Match: lambda f, n: matching.match(f, n),
    ast.FunctionDef: _define,
    ast.AsyncFunctionDef: _define,
    ast.ClassDef: _define,
    ast.Import: _import,
    ast.ImportFrom: _import_from,
    ast.Global: lambda f, n: f.outer.update(dict.fromkeys(n.names, "global")),
    ast.Nonlocal: lambda f, n: f.outer.update(dict.fromkeys(n.names, "nonlocal")),
}
