"""Adds to a trace what only an audit needs: where things are in the user's code, what repeats, what is unread."""

from __future__ import annotations

import sys
from collections.abc import Hashable
from contextvars import ContextVar
from dis import opmap
from functools import partial
from operator import itemgetter
from types import FrameType, FunctionType, MethodType
from typing import TYPE_CHECKING, Any

from langgraph.constants import START

from stepwise.calls.keys import sketch
from stepwise.calls.spec import CallSpec
from stepwise.run import state_reads
from stepwise.run.channels import BRANCH, JOIN, fixed_writes, state_keys
from stepwise.run.compat import ChannelWrite
from stepwise.scout.source import is_framework
from stepwise.settings.options import names_step
from stepwise.trace.model import Span

if TYPE_CHECKING:
    from stepwise.run.state import Invocation, Step

MAX_DRAWN = 1_000
_STEP_RUNNERS = frozenset({"run_with_retry", "_run_once"})  # the bottom of a sync step's stack, and of a task's
_NAME = itemgetter(0)  # of a write
_RAISE = opmap["RAISE_VARARGS"]

# Set by a durable job, which must be able to look at its run's steps when one raises.
watched: ContextVar[list[Invocation] | None] = ContextVar("stepwise_watched", default=None)


class Annotations:
    """Adds source locations, outlines and repeat markers to one run's trace. The real run's threads call it."""

    def __init__(self) -> None:
        self._reads: dict[Hashable, int] = {}  # the first span of each read, by what it asked and got
        self._paths: set[str] = set()  # of the graph and the subgraphs whose steps are in the trace

    def invocation(self, invocation: Invocation) -> None:
        trace, path = invocation.run.recorder.trace, _path(invocation)
        if invocation.parent is None and (levels := watched.get()) is not None:
            levels.append(invocation)
        if invocation.parent is None:
            within_s, within = invocation.scope.within_s, invocation.settings.class_of(invocation.scope).within
            within_s = within.seconds if within_s is None and within else within_s
            trace.within_ms = None if within_s is None else within_s * 1000
        if path not in self._paths and len(trace.drawn) < MAX_DRAWN:
            self._paths.add(path)
            names = (name for name in invocation.nodes if name != START and not name.startswith("__error_handler"))
            trace.drawn = trace.drawn | {path + name: _defined_at(invocation.nodes[name].bound) for name in names}

    def call(self, step: Step, request: CallSpec, span: Span, value: Any) -> None:
        span.site = span.site or _called_at()
        if request.kind in ("model", "embedding"):
            step.asked_a_model |= request.kind == "model"
            scope = step.scope
            span.latency = None if scope.latency == step.run.recorder.trace.latency else scope.latency
            span.regions = [] if scope.local_only else None if scope.regions is None else sorted(scope.regions)
        if step.traces_briefly:
            return
        request.adapter.annotate(span, value, step.run.recorder)
        if request.key_omitted and request.position is not None:
            return  # a retriever's request, whose reply we have not read. The retriever's own span shows a repeat
        if request.kind != "model" and span.status == "ok" and (asked := request.likeness or request.key):
            first = self._reads.setdefault((asked, hash(sketch(value, _gist))), span.id)
            span.repeats = None if first == span.id else first

    def step(self, step: Step, span: Span) -> None:
        """Note a step that asked a model and handed nothing of the answer to the caller."""
        node = step.invocation.nodes.get(step.name)
        gates = step.invocation.settings.gates
        span.guard = bool(gates) and names_step(gates, step.name)
        written, outputs = set(map(_NAME, step.task.writes)), step.invocation.outputs
        if step.invocation.parent is None and not written.isdisjoint(
            [outputs] if isinstance(outputs, str) else outputs
        ):
            return
        if node is None or getattr(node, "ends", None) or not all(type(each) is ChannelWrite for each in node.writers):
            return  # the answer may choose the next step
        written -= {"__no_writes__", *(name for name in fixed_writes(node) if name.startswith((BRANCH, JOIN)))}
        if not written:
            span.gave = "nothing"
            span.guard = span.guard or _can_stop(_function(node.bound))
        elif step.invocation.parent is None and written <= state_keys(step.invocation.loop.specs).keys():
            span.gave = "state" if _may_be_read(step.invocation, written) else "unread"
            span.guard = span.guard or (span.gave == "unread" and _can_stop(_function(node.bound)))


def _may_be_read(invocation: Invocation, written: set[str]) -> bool:
    """Whether any step or router of the graph may use one of these keys."""
    keys = state_keys(invocation.loop.specs)
    for name, node in invocation.nodes.items():
        own = frozenset[str]() if name == START else state_reads.of_step(node, keys)
        if any(used is None or used & written for used in (own, state_reads.of_routers(node, keys))):
            return True
    return False


def _path(invocation: Invocation) -> str:
    return f"{_path(invocation.parent.invocation)}{invocation.parent.name}/" if invocation.parent else ""


def _gist(value: Any) -> Any:
    """Tells one document or reply from another without running any of its code."""
    if type(value) in (list, tuple, dict):
        return len(value)
    fields = getattr(value, "__dict__", {})
    for text in map(fields.get, ("page_content", "content", "body")):
        if type(text) in (str, bytes):
            return text
    return type(value)


def _defined_at(bound: Any) -> str | None:
    function = _function(bound)
    return function and f"{function.__code__.co_filename}:{function.__code__.co_firstlineno}"


def _can_stop(function: FunctionType | None, depth: int = 2) -> bool:
    """Whether it, or a function of the user's that it names, holds a `raise`, an `assert` or an interrupt."""
    if function is None or is_framework(function.__module__ or ""):
        return False
    code = function.__code__
    if _RAISE in code.co_code[::2] or "interrupt" in code.co_names:
        return True
    named = map(function.__globals__.get, code.co_names if depth else ())
    return any(_can_stop(each, depth - 1) for each in named if isinstance(each, FunctionType))


def _function(bound: Any) -> FunctionType | None:
    """The user's function behind a node."""
    fields = getattr(bound, "__dict__", {})
    function = fields.get("func") or fields.get("afunc")
    for _ in range(8):
        if isinstance(function, partial):
            function = function.func
        elif isinstance(function, MethodType):
            function = function.__func__
        elif not isinstance(function, FunctionType):
            return None
        elif "__wrapped__" in vars(function):
            function = vars(function)["__wrapped__"]
        else:
            return None if is_framework(function.__module__ or "") else function
    return None


def _called_at() -> str | None:
    """The innermost line of the user's code in this step."""
    frame: FrameType | None = sys._getframe(2)
    while frame and frame.f_code.co_name not in _STEP_RUNNERS:
        if not is_framework(frame.f_globals.get("__name__", "")):
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return None
