"""`raise`, `try` and `with`.

A pending call may fail, and so may parsing its answer. A handler that could catch that is one side of an undecided
branch, and the calls that the failure would skip are held.
"""

from __future__ import annotations

import ast
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

from stepwise.scout import aliases, attributes, calling, expressions, operators, statements
from stepwise.scout.evaluator import Evaluator
from stepwise.scout.exits import Jump
from stepwise.scout.frames import Frame
from stepwise.scout.heap import Snapshot
from stepwise.scout.kinds import is_hand_written, is_instance, lookup
from stepwise.scout.source import is_framework, returns_nothing
from stepwise.scout.values import HARMLESS, MISSING, Facade, Lazy, NotUnderstood, Raised, Unknown
from stepwise.trace.decisions import scout as reasons

_by_node = lru_cache(maxsize=1024)
_RAISED_BY_NO_CALL = {
    "AttributeError", "CancelledError", "GraphBubbleUp", "GraphInterrupt", "ImportError", "IndexError",
    "JSONDecodeError", "KeyError", "KeyboardInterrupt", "ModuleNotFoundError", "StopIteration", "TypeError",
    "ZeroDivisionError",
}  # fmt: skip


class Managed(Facade):
    """What a `@contextmanager` function gives. The block runs where the generator yields."""

    def __init__(self, generator: Any) -> None:
        self.generator = generator


def raise_(f: Frame, node: ast.Raise) -> None:
    r = f.evaluator
    if node.exc is None:
        raise Raised(r.flow.handling[-1] if r.flow.handling else RuntimeError("No active exception to reraise"))
    error = expressions.value_of(f, node.exc)
    if is_instance(error, type):
        error = calling.call(r, error, [], {})
    expressions.locate(f, node)
    if (kind := operators.kind_of(r, error)) and any(base.__name__ == "GraphBubbleUp" for base in kind.__mro__):
        r.block(reasons.PAUSES)
    raise Raised(error, deliberate=not r.mode.on_error_path)


def protect(r: Evaluator, body: Callable[[], Any], cleanup: Callable[[], Any]) -> Any:
    """`try: body() finally: cleanup()`."""
    r.flow.cleanups.append(cleanup)
    try:
        end = r.end_of(body)
    finally:
        r.flow.cleanups.pop()
    cleanup()
    if type(end) in (Jump, Raised):
        raise end
    return end


def try_(f: Frame, node: ast.Try) -> None:
    if node.finalbody:
        protect(f.evaluator, partial(_try_except, f, node), partial(statements.run_block, f, node.finalbody))
    else:
        _try_except(f, node)


def _try_except(f: Frame, node: ast.Try) -> None:
    r = f.evaluator
    check, going_on = r.position.hold.check, [handler for handler in node.handlers if not _always_raises(handler)]
    with (
        r.catching_calls(not is_framework(f.module) and any(map(_may_catch_a_call, going_on))),
        r.mode.using(guarded=r.risks if r.mode.guarded is None and node.handlers and f.users else r.mode.guarded),
    ):
        attempt = _GuardedBlock(r, partial(statements.run_block, f, node.body), caught=bool(node.handlers))
    end = attempt.end
    if attempt.may_fail and _swallows_everything(node):
        r.position.hold = r.position.hold._replace(check=check)
    if not attempt.may_fail:
        return _finish(f, node, end)
    retry = bool(f.loops and attempt.needs) and type(end) is Jump and end.exit is not f.loops[-1][1]
    ends = [(r.end_of(partial(_finish, f, node, end)), r.heap.snapshot())]
    for handler in node.handlers:
        handled = attempt.failing(partial(_handle, f, handler, Unknown(Exception, attempt.needs)))
        # A retry loop is evaluated as its first attempt.
        if not (retry and (type(handled) is not Jump or handled.exit is f.loops[-1][1])):
            ends.append((handled, r.heap.snapshot()))
    r.converge(ends, attempt.doubt)
    return None


@_by_node
def _names(handler: ast.ExceptHandler) -> set[str]:
    kinds = handler.type.elts if isinstance(handler.type, ast.Tuple) else [handler.type]
    return {ast.unparse(kind).rpartition(".")[2] if kind else "BaseException" for kind in kinds}


def _may_catch_a_call(handler: ast.ExceptHandler) -> bool:
    return not _names(handler) <= _RAISED_BY_NO_CALL


@_by_node
def _always_raises(handler: ast.ExceptHandler) -> bool:
    jumps = any(isinstance(node, ast.Return | ast.Break | ast.Continue) for node in ast.walk(handler))
    return isinstance(handler.body[-1], ast.Raise) and not jumps


@_by_node
def _swallows_everything(node: ast.Try) -> bool:
    raises = any(isinstance(inner, ast.Raise) for handler in node.handlers for inner in ast.walk(handler))
    return not raises and any(_names(handler) & {"Exception", "BaseException"} for handler in node.handlers)


class _GuardedBlock:
    """A block that has been evaluated as if it did not fail, though an operation on an unknown value in it may."""

    def __init__(self, r: Evaluator, block: Callable[[], Any], *, caught: bool) -> None:
        self.r, risks, calls = r, r.risks, len(r.found.calls)
        self.failures: list[tuple[int, Snapshot]] = []
        with r.flow.using(failures=self.failures if caught else r.flow.failures):
            self.end = r.end_of(block)
        for number, state in self.failures if r.flow.failures is not None else ():
            r.may_fail(number, state)  # it may be an exception that is not caught here
        self.may_fail = bool(self.failures) and r.risks != risks
        self.needs = frozenset(call.uid for call in r.found.calls[calls:])
        self.doubt = r.doubt(Unknown(None, self.needs), reasons.HANDLER_MAY_RUN)

    def failing(self, handle: Callable[[], Any]) -> Any:
        """Evaluate what follows a failure, from the heap as it is at any of the points where one may come."""
        r = self.r
        r.heap.merge([(None, state) for _, state in self.failures], self.needs)
        with r.doubting(self.doubt), r.mode.using(on_error_path=True):
            return r.end_of(handle)


def _finish(f: Frame, node: ast.Try, end: Any) -> None:
    if type(end) is Raised and end.error is not None:
        kind = operators.kind_of(f.evaluator, end.error)
        for handler in node.handlers:
            caught = expressions.value_of(f, handler.type) if handler.type else BaseException
            if kind is None or f.evaluator.needs(caught) or type(caught) is Unknown:
                raise NotUnderstood("which handler takes this exception")
            if issubclass(kind, caught):
                return _handle(f, handler, end.error)
    if type(end) in (Jump, Raised):
        raise end
    return statements.run_block(f, node.orelse)


def _handle(f: Frame, handler: ast.ExceptHandler, error: Any) -> None:
    if handler.name:
        f.store(handler.name, error)
    with f.evaluator.flow.using(handling=[*f.evaluator.flow.handling, error]):
        statements.run_block(f, handler.body)


def with_(f: Frame, node: ast.With | ast.AsyncWith, index: int = 0) -> None:
    if index == len(node.items):
        return statements.run_block(f, node.body)
    item = node.items[index]
    manager = expressions.value_of(f, item.context_expr)
    expressions.locate(f, item.context_expr)

    def block(value: Any) -> None:
        if item.optional_vars:
            statements.assign(f, item.optional_vars, value)
        with_(f, node, index + 1)

    return _manage(f.evaluator, manager, block, isinstance(node, ast.AsyncWith))


def _manage(r: Evaluator, manager: Any, block: Callable[[Any], None], is_async: bool) -> None:
    if type(manager) is Unknown and manager.options:
        r.each(manager, lambda option: _manage(r, option, block, is_async))
    elif type(manager) is Managed and type(manager.generator) is Lazy:
        _around_yield(r, manager.generator, block)
    elif type(manager) is Unknown and manager.fields is HARMLESS:
        block(manager)
    elif type(manager) in (Unknown, Managed):
        aliases.hand_over(r, manager)
        block(calling.not_understood(r, None, "this context manager"))
    else:
        _enter_and_exit(r, manager, block, "a" * is_async)


def _around_yield(r: Evaluator, generator: Lazy, block: Callable[[Any], None]) -> None:
    jumps: list[Jump] = []

    def inside(value: Any) -> None:
        try:
            block(value)
        except Jump as jump:  # the generator still runs to its end
            jumps.append(jump)

    generator.push(inside)
    if jumps:
        raise jumps[-1]


def _enter_and_exit(r: Evaluator, manager: Any, block: Callable[[Any], None], prefix: str) -> None:
    def send(name: str, *args: Any) -> Any:
        if (method := attributes.find(r, manager, f"__{prefix}{name}__")) is MISSING:
            raise operators.type_error("not a context manager")
        result = calling.call(r, method, list(args), {})
        return calling.awaited(r, result) if prefix else result

    limits = r.mode.limits
    value = send("enter")
    r.flow.cleanups.append(partial(send, "exit", None, None, None))
    swallows = _may_swallow(manager, f"__{prefix}exit__")
    try:
        with (
            r.catching_calls(swallows),
            r.mode.using(guarded=r.risks if r.mode.guarded is None and swallows else r.mode.guarded),
        ):
            attempt = _GuardedBlock(r, partial(block, value), caught=swallows)
    finally:
        r.flow.cleanups.pop()
        r.mode.limits = limits  # entering a lock or a semaphore adds one

    def leave(end: Any, kind: Any = None) -> None:
        failed = type(end) is Raised and end.error is not None
        kind = operators.kind_of(r, end.error) if failed and kind is None else kind
        swallowed = send("exit", *((kind, end.error, Unknown(plain=False)) if failed else (None,) * 3))
        known = operators.truth(r, swallowed) if failed else False
        if isinstance(known, Unknown):
            r.fork(known, [lambda: None, partial(_leave_by, end)])
        elif not known and type(end) in (Jump, Raised):
            raise end

    if not attempt.may_fail:
        return leave(attempt.end)
    ends = [(r.end_of(partial(leave, attempt.end)), r.heap.snapshot())]
    failure = Raised(Unknown(Exception, attempt.needs))
    ends.append((attempt.failing(partial(leave, failure, Unknown(type, attempt.needs))), r.heap.snapshot()))
    r.converge(ends, attempt.doubt)
    return None


def _leave_by(end: BaseException) -> None:
    raise end


def _may_swallow(manager: Any, name: str) -> bool:
    method = lookup(type(manager), name)
    return type(manager).__name__ == "suppress" or (is_hand_written(method) and not returns_nothing(method))
